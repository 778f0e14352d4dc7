from pathlib import Path
from types import SimpleNamespace

import pytest

import gru_research
from gru_research.cli import align
from gru_research.cli.main import main

SOURCE = ["山上在下雨。", "我们留在小屋里。", "安娜读了一本关于冰川的书。", "=1956年他们登顶了。"]
TRANSLATION = [
    "It rains on the mountain.",
    "We stay in the hut.",
    "Anna read a book about glaciers.",
    "In 1956 they reached the summit.",
]
TARGET = [
    "It is raining on the mountain, so we stay in the hut.",
    "Anna was reading a book on glaciers.",
    TRANSLATION[3],
]
FILES = ["align", "--source=源 文", "--target=target"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"源 文": SOURCE, "translation": TRANSLATION, "target": TARGET})


def write(texts, ending="\n", encoding="utf-8"):
    for name, lines in texts.items():
        Path(name).write_bytes((ending.join(lines) + ending).encode(encoding))


def output(capsys, *flags):
    assert main([*FILES, "--translation=translation", *flags]) == 0
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("scorer", ["likelihood", "bleu"])
def test_beads(capsys, scorer):
    assert output(capsys, "--format=beads", f"--scorer={scorer}") == ["[0, 1]:[0]", "[2]:[1]", "[3]:[2]"]


def test_tsv_holds_text_and_no_formula(capsys):
    rows = [line.split("\t") for line in output(capsys)]
    assert [row[0] for row in rows] == [" ".join(SOURCE[:2]), SOURCE[2], " " + SOURCE[3]]
    assert [row[1] for row in rows] == TARGET
    assert float(rows[0][2]) > 0 and rows[0][3] == "[0, 1]:[0]"


def test_files_as_people_have_them(capsys):
    clean = output(capsys)
    target = [line.replace(" ", space, 1) for line, space in zip(TARGET, "\t\u2028\r", strict=True)]
    write({"源 文": [*SOURCE, "", ""], "translation": TRANSLATION, "target": [*target, ""]}, "\r\n", "utf-16")
    assert output(capsys, "--encoding=utf-16") == clean


def test_unordered(capsys):
    write({"target": [TARGET[2], "Nobody knows.", TARGET[1]]})
    beads = output(capsys, "--mode=unordered", "--format=beads", "--threshold=4")
    assert beads == ["[0]:[]", "[1]:[]", "[2]:[2]", "[3]:[0]", "[]:[1]"]


def test_clean(capsys):
    write(
        {"target": [TRANSLATION[0], "Prices of crude oil fell sharply again last quarter, analysts say.", *TARGET[1:]]}
    )
    assert [row.split("\t")[-1] for row in output(capsys, "--mode=clean")] == ["good", "suspect", "good", "good"]
    assert output(capsys, "--mode=clean", "--keep=suspect", "--format=beads") == ["[1]:[]", "[]:[1]"]


def test_a_model_translates_the_source(capsys, monkeypatch):
    def load(workdirs, cells):
        assert (workdirs, cells) == (["a", "b"], "mine.py")
        return SimpleNamespace(translate=lambda lines, beam_size: [TRANSLATION[SOURCE.index(line)] for line in lines])

    monkeypatch.setitem(vars(gru_research), "load", load)
    assert main([*FILES, "--workdir=a,b", "--cells=mine.py"]) == 0
    assert capsys.readouterr().out.splitlines() == output(capsys)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--translation=", "either --translation"),
        ("--workdir=run", "either --translation"),
        ("--translation=target", "has 4 lines but target has 3"),
        ("--mode=clean", "has 4 lines but target has 3"),
        ("--threshold=3", "--threshold is for"),
        ("--mode=unordered --threshold=nan", "finite"),
        ("--mode=unordered", "4 lines; --mode=unordered takes 3"),
        ("--keep=good", "--keep is for"),
        ("--target=empty", "empty has no text"),
        ("--target=long", "long, line 2 has 20,001 characters"),
        ("--output=target", "also an input"),
    ],
)
def test_mistakes(capsys, monkeypatch, flags, message):
    monkeypatch.setitem(align.MOST_LINES, "unordered", 3)
    write({"empty": [], "long": ["a", "b" * 20_001]})
    by_name = {flag.partition("=")[0]: flag for flag in [*FILES, "--translation=translation", *flags.split()]}
    assert main(list(by_name.values())) == 1
    assert message in capsys.readouterr().err


def test_paragraph_marks_are_boundaries_and_no_sentences(capsys):
    marked = {"源 文": SOURCE, "translation": TRANSLATION, "target": TARGET}
    write({name: ["<p>", *lines[:-1], "<p>", lines[-1]] for name, lines in marked.items()})
    assert main([*FILES, "--translation=translation"]) == 0
    out, err = capsys.readouterr()
    assert [row.split("\t")[3] for row in out.splitlines()] == ["[1, 2]:[1]", "[3]:[2]", "[5]:[4]"]
    assert "0 source and 0 target lines" in err

    write({name: [lines[0], "<p>", *lines[1:]] for name, lines in marked.items() if name != "target"})
    assert main([*FILES, "--translation=translation", "--format=beads"]) == 0
    assert "[0, 2]" not in capsys.readouterr().out
