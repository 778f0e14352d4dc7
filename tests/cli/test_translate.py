import itertools
import json
import shutil
import subprocess
import sys

import pytest

from gru_research import load
from gru_research.cli.main import main


def test_one_line_out_for_each_line_in(toy_run, tmp_path, capsys):
    (source := tmp_path / "源 text").write_text("s3\u2028s7\ts1\r\n\r\ns5 s6\r\n\r\n", encoding="utf-16", newline="")
    flags = ["translate", f"--workdir={toy_run}", f"--input={source}"]
    assert main([*flags, f"--output={tmp_path / 'out'}"]) == 1
    assert "--encoding" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert main([*flags, f"--output={source}", "--encoding=utf-16"]) == 1

    assert main([*flags, f"--output={tmp_path / 'out'}", "--encoding=utf-16"]) == 0
    assert (tmp_path / "out").read_text() == "t3 t7 t1\n\nt5 t6\n\n"
    assert main([*flags, "--n_best=2", "--encoding=utf-16"]) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == list("00112233") and rows[0][2] == "t3 t7 t1"
    assert float(rows[0][1]) > float(rows[1][1])


def test_a_line_over_the_limit_is_refused_before_any_output(toy_run, tmp_path, capsys):
    (source := tmp_path / "source").write_text("s1\n" * 5000 + "s1 " * 5000)
    assert main(["translate", f"--workdir={toy_run}", f"--input={source}"]) == 1
    out, err = capsys.readouterr()
    assert not out and "Line 5001" in err


def test_a_pipe_is_answered_line_by_line(toy_run):
    argv = [sys.executable, "-m", "gru_research", "translate", f"--workdir={toy_run}"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        for line in ("s3 s7 s1\n", "\n", "s5 s6\n"):
            process.stdin.write(line)
            assert process.stdout.readline() == line.replace("s", "t")
    assert process.returncode == 0


def test_lines_as_people_type_them(toy_run, tmp_path, capsys):
    lines = ["s3 s7 s1", "\u200b\u00ad \u2060", "s5 s\u200b6", "s1 whale s2 shark", "<p>"]
    (tmp_path / "typed").write_text("\n".join(lines))
    assert main(["translate", f"--workdir={toy_run}", f"--input={tmp_path / 'typed'}"]) == 0
    out, err = capsys.readouterr()
    assert [out.splitlines()[i] for i in (0, 1, 2, 4)] == ["t3 t7 t1", "", "t5 t6", "<p>"]
    assert "Unknown source pieces: 2, in 1 line" in err and "line 4: 2 ('whale', 'shark')" in err


def test_each_sentence_of_a_line_is_translated_unless_the_model_knows_paragraphs(toy_run, tmp_path):
    sentences, model = ["s3 s7 s1 .", "s5 s6 ?", "s2 s9 s4 s8 ."], load(toy_run)
    alone, line = model.n_best(sentences, 2), " ".join(sentences)
    assert model.translate([line, " ".join(sentences * 2)]) == [
        " ".join([x[0].text for x in alone] * n) for n in (1, 2)
    ]
    every = sorted((sum(x.score for x in each) / 3 for each in itertools.product(*alone)), reverse=True)
    assert [x.score for x in model.n_best([line], 2)[0]] == pytest.approx(every[:2], abs=1e-4)

    whole = model.translate([line], split_sentences=False)
    assert whole != model.translate([line])
    (shutil.copytree(toy_run, tmp_path / "run") / "source.profile.json").write_text('{"has_paragraphs": true}')
    assert load(tmp_path / "run").translate([line]) == whole
    # A test set is scored a line at a time.
    (tmp_path / "test.jsonl").write_text(json.dumps({"target": whole[0], "source": line}))
    assert model.evaluate(tmp_path / "test.jsonl")["bleu"] == pytest.approx(100)
    assert model.predict(tmp_path / "test.jsonl") == model.translate([line])
