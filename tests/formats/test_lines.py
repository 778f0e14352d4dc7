import html
import re
from pathlib import Path

import pytest

from gru_research.core.errors import UserError
from gru_research.core.text import clean, read_lines
from gru_research.formats.headings import parse_heading
from gru_research.formats.lines import line_up, read_text, stream_lines

XML = """<dataset><collection id="news">
<doc id="a"><src lang="de"><p><seg id="1">eins</seg><seg id="2">zwei</seg></p></src>
  <ref lang="en" translator="A"><p><seg id="1">one</seg><seg id="2">two</seg></p></ref>
  <ref lang="en" translator="B"><p><seg id="1">One</seg><seg id="2">Two</seg></p></ref>
  <hyp lang="en" system="gru"><p><seg id="1">on</seg><seg id="2"/></p></hyp>
  <hyp lang="en" system="lstm"><p><seg id="1">won</seg><seg id="2">too</seg></p></hyp></doc>
<doc id="b" testsuite="x"><src lang="de"><p><seg id="1">drei</seg></p></src></doc>
</collection></dataset>"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("test.xml").write_text(XML)


def written(name, text):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize(
    ("name", "side", "versions"),
    [
        ("test.xml", "source", [["eins", "zwei", "drei"]]),
        ("test.xml", "target", [["one", "two", ""], ["One", "Two", ""]]),
        ("test.xml#B", "target", [["One", "Two", ""]]),
        ("test.xml#gru", "hypothesis", [["on", "", ""]]),
        ("test.xml#en", "target", [["one", "two", ""], ["One", "Two", ""]]),
    ],
)
def test_a_test_set_gives_each_side(name, side, versions):
    assert read_text(name, side).versions == versions and list(stream_lines(name, side)) == versions[0]


@pytest.mark.parametrize("translations", ["1\n2\n", "1\n2\n3\n"])
def test_segments_without_a_reference_are_left_out(translations):
    reference = read_text("test.xml", "target")
    ours, theirs = line_up([read_text(written("out", translations), "hypothesis"), reference], reference)
    assert ours.lines == ["1", "2"] and theirs.versions == [["one", "two"], ["One", "Two"]]


def test_sgml_is_no_xml_and_its_documents_may_come_in_any_order():
    first = '<DOC docid="a" sysid="x"><p>\n<seg id="1">R&D &amp; a<b <unk> ?x&copy=1</seg>\n</p></DOC>\n'
    second = '<doc docid=b sysid="x">\n<seg id=1> two\nlines </seg><seg id=2></seg><seg id=3>end</seg></doc>\n'
    reference = read_text(written("ref.sgm", f'<refset trglang="en">{first}{second}</refset>'), "target")
    assert reference.lines == ["R&D & a<b <unk> ?x&copy=1", "two lines", "", "end"]
    system = read_text(written("out.sgm", f"<tstset>{second}{first}</tstset>"), "hypothesis")
    assert line_up([reference, system])[1].lines == reference.lines
    both = f"<refset>{first}{first.replace('x', 'y')}</refset>"
    assert len(read_text(written("two.sgm", both), "target").versions) == 2


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.csv", "Well, no.\nYes.\nSo, so, so.\n", ["Well, no.", "Yes.", "So, so, so."]),
        ("a.csv", 'source\n"Well, no."\n\nYes.\n', ["Well, no.", "", "Yes."]),
        ("a.tsv", "1\tWell, no.\n2\tYes.\n", ["Well, no.", "Yes."]),
        ("a.tsv", "Target\tSource\nNein.\tNo.\n", ["No."]),
        ("a.jsonl", '{"id": 1, "text": "No."}\n', ["No."]),
        ("a.tsv#2", "so\tNo.\n", ["so No."]),
        ("a.tsv", "", []),
    ],
)
def test_the_source_of_a_file(name, text, lines):
    assert list(stream_lines(written(name, text), "source")) == lines


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("test.xml", XML, "which column is the hypothesis.*test.xml#NAME"),
        ("test.xml#gur", XML, "Unknown column 'gur'"),
        ("a.tsv", "Nein.\tNo.\n", r"line 1 \('Nein.', 'No.'\)"),
        ("a.sgm", "plain text\n", "no <seg>"),
        ("a.sgm", "<doc>\n<seg>a\n<seg>b</seg>", "line 2 has a <seg> without"),
        ("a.sgm", "<doc>\n<seg>a</seg>\n<seg>b", "line 3 has a <seg> without"),
    ],
)
def test_mistakes_are_named(name, text, message):
    written(name.partition("#")[0], text)
    with pytest.raises(UserError, match=message):
        read_text(name, "hypothesis")


@pytest.mark.parametrize(
    ("name", "side", "tag"),
    [
        ("German", None, "de"),
        ("français", None, "fr"),
        ("translation.deu_Latn", None, "de-latn"),
        ("Source (pt-BR)", "source", "pt-br"),
        ("targetText", "target", ""),
        ("english_sentence", None, "en"),
        ("中文", None, "zh"),
        ("source_lang", None, ""),
        ("It is", None, ""),
    ],
)
def test_headings(name, side, tag):
    assert (parse_heading(name).side, parse_heading(name).tag) == (side, tag)


def test_wmt_files(shared_data):
    for path in (shared_data / "formats").iterdir():
        text, side = " ".join(read_lines(path)), "target" if "ref" in path.name else "source"
        text = " ".join(re.findall("<ref .*?</ref>", text)) or text
        wanted = [clean(html.unescape(segment)) for segment in re.findall("<seg .*?>(.*?)</seg>", text)]
        found = read_text(path, side)
        assert line_up([found], found)[0].lines == wanted
