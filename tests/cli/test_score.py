import json
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import sacrebleu

from gru_research.cli.main import main

REFERENCES = ["The café is open every day.", "A dog runs across the green field.", "We left before the rain began."]
FIRST = ["The café is open each day.", "", "We left before the rain started."]
SECOND = ["A shop is open.", "The dog runs across a field.", "We went before it rained."]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"ref": REFERENCES, "first": FIRST, "second": SECOND}.items():
        Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")


def score(capsys, *flags):
    assert main(["score", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_one_system_and_two_references(capsys):
    result = score(capsys, "--hypotheses=first", "--references=ref,second")
    assert result["bleu"] == pytest.approx(sacrebleu.corpus_bleu(FIRST, [REFERENCES, SECOND]).score)
    assert result["chrf"] == pytest.approx(sacrebleu.corpus_chrf(FIRST, [REFERENCES, SECOND]).score)
    assert result["bleu_signature"].startswith("nrefs:2")


def test_everything_at_once(capsys):
    flags = "--hypotheses=first,second", "--references=ref", "--source=ref", "--sentences", "--retrieval"
    first, second = score(capsys, *flags)["systems"]
    assert first["bleu_p_value"] is None and 0 < second["bleu_p_value"] <= 1
    assert first["sentences"]["bleu"][1] == 0
    assert first["retrieval"]["recall_at_1"] == pytest.approx(2 / 3)
    assert first["by_length"][0]["bleu"] == first["bleu"]
    assert main(["score", *flags, "--output=report"]) == 0
    report = Path("report").read_text(encoding="utf-8")
    for part in f"BLEU {first['bleu']:.2f}", "against first", "brevity penalty", "tok:13a", "recall@1", "\n2\t0.00\t":
        assert part in report


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(REFERENCES),
        "\n".join(REFERENCES) + "\n\n\n",
        unicodedata.normalize("NFD", "\n".join(REFERENCES)),
        *("\n".join(REFERENCES).replace(" ", space) for space in "\r\u2028\x85\f\t\xa0\u3000"),
    ],
)
def test_files_as_people_have_them(capsys, text):
    Path("参考 译文").write_bytes(text.encode())
    assert score(capsys, "--hypotheses=ref", "--references=参考 译文")["bleu"] == pytest.approx(100)


def test_chinese_in_gbk(capsys):
    Path("zh").write_text("我们明天去北京。\n", encoding="gbk")
    assert main(["score", "--hypotheses=zh", "--references=zh"]) == 1
    assert "--encoding" in capsys.readouterr().err
    assert "tok:zh" in score(capsys, "--hypotheses=zh", "--references=zh", "--encoding=gbk")["bleu_signature"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hypotheses=first", "needs --hypotheses"),
        ("--hypotheses=short --references=ref", "ref has 3 lines but short has 1"),
        ("--hypotheses=empty --references=empty", "empty has no text"),
        ("--hypotheses=first, --references=ref", "name is empty"),
        ("--hypotheses=- --references=-", "Only one file"),
        ("--hypotheses=first --references=ref --tokenize=zhh", "Did you mean 'zh'"),
        ("--hypotheses=first --references=ref --output=ref", "also an input"),
    ],
)
def test_mistakes(capsys, flags, message):
    Path("short").write_text("one line\n")
    Path("empty").touch()
    assert main(["score", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_evaluation_verbs_do_not_import_jax():
    program = """
import sys
from gru_research.cli.main import main
assert not main(["align", "--help"]) and "numpy" not in sys.modules
assert not main(["score", "--hypotheses=first", "--references=ref", "--retrieval"])
assert not main(["judge", "--hypotheses=first,second"])
assert not main(["align", "--source=first", "--translation=first", "--target=ref"])
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_the_same_text_scores_alike_in_every_form(cases, capsys):
    def bleu(hypotheses, *references, flags=()):
        return score(capsys, f"--hypotheses={hypotheses}", *(f"--references={x}" for x in references), *flags)["bleu"]

    hyp, ref, ref2 = ((cases / name).read_text().splitlines() for name in ("hyp", "ref", "ref2"))
    one, two = (pytest.approx(sacrebleu.corpus_bleu(hyp, each).score) for each in ([ref], [ref, ref2]))
    assert bleu(cases / "hyp", cases / "ref", cases / "ref2") == two
    assert bleu(cases / "hyp.sgm", cases / "ref.sgm") == bleu(cases / "hyp", cases / "ref.sgm") == one
    assert bleu(cases / "hyp.bpe", cases / "ref.bpe", flags=["--marks=remove"]) == one

    Path("joined").write_text("".join(f"{a}\t{b}\n" for a, b in zip(ref, ref2, strict=True)))
    assert bleu(cases / "hyp", "joined", flags=["--num_refs=2"]) == two
    Path("barred").write_text(Path("joined").read_text().replace("\t", " ||| "))
    assert bleu(cases / "hyp", "barred", flags=["--num_refs=2"]) == two
    Path("padded").write_text("".join(f"<sos> {line} <eos> <pad>\n" for line in hyp))
    tags = ("__de__", "<2de>", ">>deu<<", "deu_Latn")
    Path("tags").write_text("".join(f"{tags[number % 4]} {line}\n" for number, line in enumerate(hyp)))
    for name in ("padded", "tags"):
        assert bleu(name, cases / "ref", flags=["--marks=remove"]) == one
    Path("all.tsv").write_text(
        "".join("\t".join(row) + "\n" for row in [("hyp", "ref1", "ref2"), *zip(hyp, ref, ref2, strict=True)])
    )
    assert bleu("all.tsv", "all.tsv") == two and bleu("all.tsv", "all.tsv#ref1") == one
    for name, lines in (("h", hyp), ("r", ref)):
        Path(name).write_text("\n".join([*lines[:2], "<p>", *lines[2:]]))
    assert bleu("h", "r") == one

    Path("tagged").write_bytes((cases / "ref.sgm").read_bytes())
    Path("lists.jsonl").write_text("".join(json.dumps({"references": [line]}) + "\n" for line in ref))
    Path("objects.txt").write_text("".join(json.dumps({"text": line}) + "\n" for line in hyp))
    for flags, cause in (
        (("objects.txt", cases / "ref"), "ending .jsonl"),
        (("tags", cases / "ref"), "language tag"),
        ((cases / "hyp", "lists.jsonl"), "holds lists"),
        ((cases / "hyp", "barred"), "--num_refs"),
        (("padded", cases / "ref"), "padding symbol"),
        ((cases / "hyp.bpe", cases / "ref.bpe"), "@@"),
        ((cases / "hyp", "joined"), "--num_refs"),
        (("joined", cases / "ref"), "tabs"),
        (("tagged", "tagged"), "markup"),
    ):
        assert main(["score", f"--hypotheses={flags[0]}", f"--references={flags[1]}"]) == 1
        assert cause in capsys.readouterr().err
    assert main(["score", "--hypotheses=all.tsv#1", "--references=all.tsv#2", "--output=all.tsv"]) == 1
    assert "also an input" in capsys.readouterr().err
