"""A table gives the same examples however it was saved, or else a message that shows the row."""

import csv
import gzip
import io
import json
import lzma

import pytest

from gru_research import UserError
from gru_research.data.columns import NUMBERS
from gru_research.data.config import DataConfig
from gru_research.data.labelled import read_labelled, read_texts
from gru_research.formats.tables import read_rows

ROWS = [
    ("a fine film, I think", "Good one"),
    ('"Dull" is the word; sadly', "bad"),
    ("très bien", "Good one"),
    ("not for me", "bad"),
    ("loved it", "Good one"),
    ("a waste of 2 hours", "bad"),
]
TEXTS, LABELS = [text for text, _ in ROWS], {"Good one", "bad"}
HEADED = [("text", "label"), *ROWS]
SWAPPED = [row[::-1] for row in ROWS]


def sheet(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def plain(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def settings(**changes):
    return DataConfig().override({"source_column": "", "target_column": ""} | changes)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        compress = {"gz": gzip.compress, "xz": lzma.compress}.get(name[-2:], bytes)
        (tmp_path / name).write_bytes(compress(text.encode()))
        return tmp_path / name

    return write


def pairs(path, targets=(), **changes):
    examples = read_labelled(path, settings(**changes), targets)
    return [(text, target.item()) for text, target in zip(examples.inputs, examples.targets, strict=True)]


FORMS = {
    "plain.tsv": plain(ROWS),
    "header.tsv.gz": plain(HEADED),
    "label_first.tsv": plain(SWAPPED),
    "quoted.tsv": sheet(ROWS, delimiter="\t"),
    "plain.csv.xz": sheet(ROWS),
    "bom.CSV": "\ufeff" + sheet(HEADED, quoting=csv.QUOTE_ALL),
    "semicolons.csv": sheet(ROWS, delimiter=";"),
    "sep.csv": "sep=;\n" + sheet(HEADED, delimiter=";"),
    "mac.csv": sheet(HEADED, lineterminator="\r"),
    "title.csv": sheet([("Reviews", "of May"), (), (" Label ", "Text"), *SWAPPED, ("", "")]),
    "index.csv": sheet([("", "label", "text"), *((n, *row) for n, row in enumerate(SWAPPED))]),
    "margins.csv": sheet([("", *row, "") for row in ROWS]),
    "joined.csv": sheet([*HEADED[:4], HEADED[0], *HEADED[4:]]),
    "wrapped.csv": sheet([(text.replace(" ", "\n"), label) for text, label in ROWS]),
    "counted.csv": sheet([(0, 1), *ROWS]),
    "numbered.csv": sheet([("Column1", "Column2"), *SWAPPED]),
    "lists.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "lists.json": json.dumps(HEADED, indent=1),
    "objects.jsonl": "".join(json.dumps({"id": 1, "label": label, "text": text}) + "\n" for text, label in ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples_for_training_scoring_and_predicting(name, write):
    path = write(name, FORMS[name])
    assert pairs(path) == pairs(path, LABELS) == ROWS
    assert read_texts(path, settings(), LABELS) == TEXTS


def test_stray_quotation_marks_in_a_tsv_join_no_rows(write):
    rows = [('"so it begins', "a"), ("and goes on", "b"), ('and ends"', "a")]
    assert pairs(write("a.tsv", plain(rows))) == rows


def test_json_keeps_the_spelling_of_numbers_and_names_nested_keys(write):
    path = write("a.jsonl", '{"translation": {"en": "one"}, "n": 1.50}\n\n{"ok": true, "n": null}\n')
    cells = [["translation.en", "n", "ok"], ["one", "1.50", ""], ["", "", ""], ["", "", "true"]]
    assert [row.cells for row in read_rows(path)] == cells


@pytest.mark.parametrize(
    ("name", "text", "message", "cure"),
    [
        ("a.tsv", plain([("Satz", "Urteil"), *ROWS]), "line 1 .*'Urteil'.*data.header=yes", {"header": "yes"}),
        (
            "a.csv",
            sheet((n, *row) for n, row in enumerate(ROWS)),
            "line 1 .*data.source_column",
            {"source_column": 2, "target_column": 3},
        ),
        (
            "a.csv",
            sheet(("review", "topic", "class") if n == 0 else (row[0], "x", row[1]) for n, row in enumerate(HEADED)),
            "data.target_column",
            {"target_column": "Class"},
        ),
    ],
)
def test_a_doubt_shows_the_row_and_names_the_setting_that_ends_it(name, text, message, cure, write):
    path = write(name, text)
    with pytest.raises(UserError, match=message):
        pairs(path)
    assert pairs(path, **cure) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "changes", "message"),
    [
        ("a.tsv", plain(SWAPPED), {"source_column": 1, "target_column": 2}, "column 1.*looks like the labels"),
        ("a.tsv", plain(HEADED), {"target_column": "lable"}, "Did you mean 'label'"),
        ("a.csv", "text,label\nfine,a\nwell, no,b\nso so,a\n", {}, "line 3 .*more columns"),
        ("a.csv", 'text,label\nfine,a\n"open,b\n', {}, "line 3 is not CSV"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text"\n', {}, "line 2 is not JSON"),
        ("a.jsonl", '["a", "b"]\n\n{"text": "a"}\n', {}, "line 3 must be a JSON list"),
        ("a.jsonl", '{"text": ["so", "so"], "label": "a"}\n' * 3, {}, "column 1 holds lists"),
        ("a.jsonl", '{"text": "a", "labels": [1]}\n{"text": "b", "labels": [0, 2]}\n', {}, "column 2 holds lists"),
        ("a.tsv", "only\ntexts\n", {}, "one column"),
        ("a.tsv", "\n\n", {}, "empty"),
        ("a.xlsx", "", {}, r"\.tsv, \.csv"),
    ],
)
def test_mistakes_are_named(name, text, changes, message, write):
    with pytest.raises(UserError, match=message):
        pairs(write(name, text), **changes)


@pytest.mark.parametrize("targets", [(), {"0", "1"}, NUMBERS])
def test_the_header_of_unnamed_columns_is_no_example_even_where_it_could_be_a_target(targets, write):
    path = write("a.csv", sheet([(0, 1), *((text, number % 2) for number, text in enumerate(TEXTS))]))
    assert [text for text, _ in pairs(path, targets)] == TEXTS


def test_a_new_label_in_the_first_row_of_a_test_set_is_an_example(write):
    rows = [("what is this", "new"), *ROWS]
    assert pairs(write("a.tsv", plain(rows)), LABELS) == rows


def test_numbers_are_found_in_either_column_and_a_decimal_comma_is_refused(write):
    assert pairs(write("a.csv", "Preis;Ware\n1e3;a car\n-2.5;a debt\n"), NUMBERS) == [("a car", 1000), ("a debt", -2.5)]
    with pytest.raises(UserError, match=r"line 2 .*'1,5'"):
        pairs(write("b.csv", "text;value\nan egg;1,5\na car;1000\n"), NUMBERS)


def test_texts_to_predict_keep_their_places(write):
    assert read_texts(write("a.txt", "text\n\na, b\n\n"), settings(), LABELS) == ["text", "", "a, b", ""]
    assert read_texts(write("a.csv", 'text\n"a, b"\n\nc\n'), settings(source_column=2), LABELS) == ["a, b", "", "c"]
    assert read_texts(write("b.csv", "7,a b\n8,c\n"), settings(), LABELS) == ["a b", "c"]
    with pytest.raises(UserError, match=r"FILE\.tsv"):
        read_texts(write("b.txt", plain(ROWS)), settings(), LABELS)


def test_likely_slips_are_read_as_they_stand_with_a_warning(write, caplog):
    path = write("a.csv", sheet([*HEADED, ("so so", ""), ("Total", "Bad.")]))
    assert pairs(path) == [*ROWS, ("Total", "Bad.")]
    assert "left out 1 rows" in caplog.text and "sums up" in caplog.text and "'Bad.' and 'bad'" in caplog.text
