"""A corpus gives the same pairs however it was published, or else a message that shows its first row."""

import bz2
import csv
import errno
import gzip
import io
import itertools
import json
import lzma
import random
from xml.sax.saxutils import escape

import pyarrow
import pytest
from pyarrow import parquet

from gru_research.core.errors import UserError
from gru_research.data import cache
from gru_research.data.config import DataConfig
from gru_research.data.corpus import load_corpus
from gru_research.data.sources import find_sources

PAIRS = [
    ("Das Café öffnet um sieben.", "The café opens at seven."),
    ('Sie mag keinen "starken" Kaffee, er schon.', 'She dislikes "strong" coffee; he does not.'),
    ("Salz & Pfeffer < 3 Euro", "Salt & pepper < 3 euros"),
    ("Ja", "Yes"),
]
BACKWARDS = [pair[::-1] for pair in PAIRS]
NUMBERED = [(str(n), *pair) for n, pair in enumerate(PAIRS)]
NESTED = [{"id": n, "translation": {"de": de, "en": en}} for n, (de, en) in enumerate(PAIRS)]
FLAT = [{"score": 0.5, "tgt_text": en, "src_lang": "de", "src_text": de} for de, en in PAIRS]
BACKSLASHES = {"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"}


def plain(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def sheet(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def as_parquet(records, schema=None):
    parquet.write_table(pyarrow.Table.from_pylist(records, schema), content := io.BytesIO())
    return content.getvalue()


def tmx(source, *others):
    def unit(*variants):
        return (
            "<tu><note>no</note>" + "".join(f'<tuv xml:lang="{x}"><seg>{t}</seg></tuv>' for x, t in variants) + "</tu>"
        )

    coded = [
        escape(en).replace("café", "<bpt i='1'>&lt;b></bpt><hi>caf</hi><!-- x -->é<ept i='1'>}</ept>")
        for _, en in PAIRS
    ]
    units = [unit(("EN-us", en), ("de-DE", escape(de))) for (de, _), en in zip(PAIRS, coded, strict=True)]
    units += [unit(("de-DE", "Nur hier"), (language, "Seul")) for language in others]
    return f'<!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><header srclang="{source}"/><body>{"".join(units)}</body></tmx>'


def wmt(pairs):
    docs = (
        f'<doc id="{n}"><src lang="de"><p><seg id="1">{escape(de)}</seg></p></src>'
        + (f'<ref lang="en" translator="A"><p><seg id="1">{escape(en)}</seg></p></ref>' if en else "")
        + '<hyp lang="en" system="x"><p><seg id="1">wrong</seg></p></hyp></doc>'
        for n, (de, en) in enumerate(pairs)
    )
    return f"<dataset>{''.join(docs)}</dataset>"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        compress = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress}.get(name.split(".")[-1], bytes)
        (tmp_path / name).write_bytes(compress(content if isinstance(content, bytes) else content.encode()))
        return tmp_path / name

    return write


def read(path, split="train", **settings):
    sources = find_sources(DataConfig(**{"train_file": path, **settings}))
    return list({name: pairs for source in sources for name, pairs in source.read().items()}[split])


FORMS = {
    "plain.tsv.bz2": plain(PAIRS),
    "target_first.tsv": plain([("Target", "source_text"), *BACKWARDS]),
    "languages.tsv": plain([("Deutsch", "English"), *PAIRS]),
    "one_side_named.tsv": plain([("translation", "text"), *BACKWARDS]),
    "provenance.tsv": plain([("source", "de", "en"), *(("the web", *pair) for pair in PAIRS)]),
    "numbered.tsv": plain(NUMBERED),
    "unknown_header.tsv": plain([("Nummer", "Satz", "Wiedergabe"), *NUMBERED]),
    "scored.tsv": plain((f"1,0{n}", de, f"doc-{n}", en) for n, de, en in NUMBERED),
    "labelled.tsv": plain(("news", *pair, "https://a.example/b") for pair in PAIRS),
    "attributed.tsv": plain((*pair, f"By someone, number {n}") for n, *pair in NUMBERED),
    "hosts.tsv": plain(("www.a.example", "b.example", "0.7", *pair) for pair in PAIRS),
    "keys.tsv": plain((f"menu.{key}_label", *pair) for key, pair in zip("abcd", PAIRS, strict=True)),
    "verses.tsv": plain((f"Genesis 1:{n}", *pair) for n, *pair in NUMBERED),
    "subtitles.tsv": plain((f"00:00:0{n},100 --> 00:00:0{n},900", *pair) for n, *pair in NUMBERED),
    "domain.tsv": plain(("User manuals", *pair) for pair in PAIRS),
    "codes_in_each_row.tsv": plain(("deu", "eng", *pair) for pair in PAIRS),
    "source_of_labels.csv": sheet([("text", "translation", "source"), *((*pair, "ted") for pair in PAIRS)]),
    "pandas.csv": sheet([("", 0, 1), *NUMBERED]),
    "counted.tsv": plain([("Column1", "Column2"), *PAIRS]),
    "post_edited.jsonl": "\n".join(
        json.dumps({"is_bad_source": False, "original_target": f"Not {en}", "target": en, "source": de})
        for de, en in PAIRS
    ),
    "excel.tsv": sheet(PAIRS, delimiter="\t"),
    "all_quoted.tsv": sheet(NUMBERED, delimiter="\t", quoting=csv.QUOTE_ALL),
    "mac.tsv": plain(PAIRS).replace("\n", "\r"),
    "stray_return.tsv": plain(PAIRS).replace("um sieben", "um\rsieben"),
    "hunalign.tsv": plain(
        [("<p>", "<p>", "0"), *((de.replace("um ", "um ~~~ "), en, "0.3") for de, en in PAIRS), ("<p>",)]
    ),
    "joined.csv": sheet([("de", "en"), *PAIRS[:2], ("de", "en"), *PAIRS[2:]]),
    "title.csv.gz": sheet([("My corpus",), (), ("", "source", "target"), *NUMBERED, ("", "", "")], delimiter=";"),
    "title.tsv": plain([("My corpus", ""), ("", ""), *PAIRS]),
    "comment.tsv": plain([("# Exported today",), *PAIRS]),
    "groups.csv": sheet([("Sentences", "", "Values"), ("de", "en", "score"), *((*pair, 1) for pair in PAIRS)]),
    "headless.csv": sheet(PAIRS),
    "flat.jsonl.xz": "\n".join(map(json.dumps, FLAT)),
    "nested.jsonl": "\n".join(map(json.dumps, NESTED)),
    "lists.jsonl": "\n".join(map(json.dumps, PAIRS)),
    "nested.json": json.dumps(NESTED, indent=1),
    "flat.parquet": as_parquet(FLAT),
    "nested.parquet.gz": as_parquet(NESTED),
    "memory.tmx.gz": tmx("de-DE"),
    "region_in_the_header.tmx": tmx("de-DE").replace('lang="de-DE"', 'lang="de"'),
    "underscores.tmx": tmx("de").replace("de-DE", "de_DE"),
    "source_in_each_unit.tmx": tmx("*all*").replace("<tu>", '<tu srclang="de-DE">'),
    "bytes.parquet": as_parquet(
        [{"de": de.encode(), "en": en.encode()} for de, en in PAIRS],
        pyarrow.schema({"de": pyarrow.large_binary(), "en": pyarrow.binary()}),
    ),
    "backslashes.tsv": sheet(PAIRS, delimiter="\t", **BACKSLASHES),
    "backslashes.csv": sheet(NUMBERED, **BACKSLASHES),
    "utf16.tmx": ('<?xml version="1.0" encoding="UTF-16"?>' + tmx("de")).encode("utf-16"),
    "test.xml": wmt([*PAIRS, ("Ohne Referenz", "")]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(name, write):
    assert read(write(name, FORMS[name])) == PAIRS


@pytest.mark.parametrize("name", ["languages.tsv", "nested.jsonl", "nested.parquet.gz", "memory.tmx.gz", "test.xml"])
@pytest.mark.parametrize(
    "settings", [{"source_language": "en"}, {"target_language": "deu"}, {"source_language": "English"}]
)
def test_a_language_sets_the_direction(name, settings, write):
    assert read(write(name, FORMS[name]), **settings) == BACKWARDS


def test_the_files_that_were_once_misread(cases):
    english = (cases / "ref2").read_text().splitlines()
    german = [line.split("\t")[1] for line in (cases / "id_first.tsv").read_text().splitlines()[1:]]
    wanted = list(zip(german, english, strict=True))
    assert read(cases / "target_first.tsv") == read(cases / "id_first.tsv") == wanted
    assert read(cases / "languages.tsv", source_language="de") == wanted
    assert read("", train_tsv=cases / "quoted.tsv") == wanted[1::-1]


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello."', '"Hallo."'), ("Go, now.", "Geh jetzt.")],
        [('"Why?""Because."', "Warum?"), ('He said "no".', "Nein.")],
        [('"It begins', "Es beginnt"), ("and goes on", "und geht"), ('and ends"', "und endet")],
        [("English", "Englisch"), ("Source", "Die Quelle")],
        [("It is", "Es ist"), ("w1", "w2")],
        [("s1", "t1"), ("s2", "t2")],
        [("1", "2"), ("a3", "b4"), ("a5", "b6"), ("a7", "b8"), ("a9", "b0")],
        [("12 + 35", "forty seven"), ("1 + 2", "just three")],
    ],
)
def test_text_is_taken_neither_for_quoting_nor_for_a_header(rows, write):
    assert read(write("a.tsv", plain(rows))) == rows


@pytest.mark.parametrize("target", ["咖啡馆开门。", "कैफ़े सात बजे खुलता है।"])
def test_a_pair_in_any_script_may_have_a_note_after_it(target, write):
    pair = ("The café opens at seven.", target)
    assert read(write("a.tsv", plain([(*pair, "Checked by two people.")]))) == [pair]


def test_lists_are_text_in_a_column_that_is_named(write):
    rows = [("Open the door.", '["open", "door"]')]
    assert read(write("a.tsv", plain(rows)), target_column=2) == rows


def test_any_sheet_is_read_as_it_shows(write):
    rng = random.Random(0)
    for _ in range(100):
        cells = ("".join(rng.choices(["ab", " c", '"', ",", ";", "\n", "\\"], k=rng.randrange(5))) for _ in range(6))
        rows = [(f'Some "a" {x}.', f"Then {y}") for x, y in zip(cells, cells, strict=False)]
        shown = [tuple(" ".join(cell.split()) for cell in row) for row in rows]
        assert read(write("a.tsv", sheet(rows, delimiter="\t"))) == shown
        assert read(write("a.csv", sheet([("source", "target"), *rows]))) == shown


def test_other_sets_follow_the_direction_of_the_training_set(write):
    train, turned = write("train.tmx", tmx("de")), write("valid.tsv", plain([("en-GB", "de"), *BACKWARDS]))
    assert read(train, "valid", valid_file=turned) == PAIRS
    with pytest.raises(UserError, match="is the target first"):
        read(write("a.tsv", FORMS["target_first.tsv"]), "valid", valid_file=write("b.tsv", plain(BACKWARDS)))


@pytest.mark.parametrize(
    ("name", "content", "message", "cure"),
    [
        ("a.tsv", plain(row[:2] for row in NUMBERED), "line 1 .*'0'.*data.source_column", None),
        ("a.tsv", plain((*row, "A note.") for row in NUMBERED), "line 1", {"source_column": 2, "target_column": 3}),
        (
            "a.tsv",
            plain((topic, *pair) for topic, pair in zip(["Food", "Drink", "Prices", "Talk"], PAIRS, strict=True)),
            "which columns",
            {"source_column": 2, "target_column": 3},
        ),
        (
            "a.csv",
            sheet([("source", "target", "before", "after"), *(("de", "en", *pair) for pair in PAIRS)]),
            "column 1 does not seem to hold sentences",
            {"source_column": "before", "target_column": "after"},
        ),
        ("a.jsonl", json.dumps({"source": "Ja", "references": ["Yes", "Aye"]}), "column 2 holds lists", None),
        ("a.parquet", as_parquet([{"de": ["Ja", "bitte"], "en": ["Yes"]}]), "column 1 holds lists", None),
        ("a.json", json.dumps(dict(PAIRS)), "which columns", None),
        ("a.tmx", tmx("de", "fr"), "'fr'.*data.source_language", {"target_language": "en"}),
        (
            "a.csv",
            sheet([("fr", "de", "en"), *(("Oui", *x) for x in PAIRS)]),
            "language",
            {"source_language": "de", "target_language": "en"},
        ),
        ("a.csv", "source,target\nJa,Yes\nSo, so,Well\n", "line 3 has 3 columns", None),
        ("a.jsonl", '{"de": "\\ud83d", "en": "x"}', "line 1 is not JSON", None),
        ("a.parquet", "de,en", "not a Parquet", None),
        ("a.tmx", tmx("de")[:-9], "not well-formed", None),
        ("a.tmx.gz", b"", "not well-formed", None),
        ("a.txt", plain(PAIRS), r"\.tsv, \.csv", None),
    ],
)
def test_a_doubt_or_a_mistake_is_named(name, content, message, cure, write):
    with pytest.raises(UserError, match=message):
        read(write(name, content))
    assert cure is None or read(write(name, content), **cure) == PAIRS


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"source_language": "fr"}, "no column is in"), ({"source_language": "en", "source_column": 1}, "is not in")],
)
def test_a_language_is_never_ignored(settings, message, write):
    with pytest.raises(UserError, match=message):
        read(write("a.tsv", FORMS["languages.tsv"]), **settings)


def test_no_entity_is_read_from_another_file(write):
    other = write("other.txt", "private")
    memory = tmx("de").replace('SYSTEM "tmx14.dtd"', "[DECLARED]").replace(">Ja<", ">&x;<")
    assert read(write("a.tmx", memory.replace("DECLARED", '<!ENTITY x "Ja">'))) == PAIRS
    with pytest.raises(UserError, match="entity from outside"):
        read(write("a.tmx", memory.replace("DECLARED", f'<!ENTITY x SYSTEM "{other}">')))


def test_a_long_cell_is_read_and_the_process_keeps_its_own_limit(write):
    before, rows = csv.field_size_limit(), [("lang " * 40_000 + "Ende", "long")]
    assert read(write("a.csv", sheet(rows))) == rows and csv.field_size_limit() == before == 131_072


def test_line_aligned_files_may_be_tables_or_have_paragraph_marks(write):
    marked = [("<p>", "<p>"), *PAIRS]
    source, target = (write(name, plain([row[i]] for row in marked)) for i, name in enumerate("st"))
    assert read("", train_source=source, train_target=target) == PAIRS
    assert read("", train_source=source, train_target=target, literal=True) == marked
    both = write("a.xml", FORMS["test.xml"])
    assert read("", train_source=both, train_target=both) == PAIRS
    assert read("", train_source=f"{both}#A", train_target=f"{both}#de") == BACKWARDS


def test_a_gap_in_the_first_record_turns_no_pair_round(write):
    records = [{"translation": {"en": "Alone", "remarks": "none"}}, *NESTED, {"translation": {"de": "Allein"}}]
    assert read(write("a.jsonl", "\n".join(map(json.dumps, records)))) == [("", "Alone"), *PAIRS, ("Allein", "")]


def test_a_language_that_a_table_cannot_confirm_is_pointed_out(write, caplog):
    assert read(write("a.tsv", plain(PAIRS)), source_language="de") == PAIRS
    assert "names no languages" in caplog.text


def test_no_pair_is_lost_when_the_cache_fills_up_halfway(write, monkeypatch):
    append, calls = cache.append, itertools.count()

    def failing_once(*arguments):
        if not next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")
        return append(*arguments)

    monkeypatch.setattr(cache, "append", failing_once)
    assert len(load_corpus(DataConfig(train_file=write("a.tsv", plain(PAIRS)))).train) == len(PAIRS)
