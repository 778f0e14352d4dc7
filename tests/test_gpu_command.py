"""The queue of `experiments.benchmarks.gpu`, with pieces that stand in for the real ones."""

import os

import pytest

from experiments.benchmarks import gpu, measure
from gru_research.core.workers import Failure
from gru_research.tuning import processes


def test_a_piece_that_fails_or_hangs_stops_no_other_and_a_stopped_one_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "TURN_SECONDS", 3)
    mark = tmp_path / "started"
    second_time = f"import os, time; os.path.exists('{mark}') or (os.mkdir('{mark}'), time.sleep(60))"
    pieces = [
        gpu.Piece("fails", ["-Sc", "raise SystemExit('the cause')"]),
        gpu.Piece("after", ["-Sc", "pass"], needs="fails"),
        gpu.Piece("hangs", ["-Sc", "import time; time.sleep(60)"]),
        gpu.Piece("resumes", ["-Sc", second_time], turns=2),
        gpu.Piece("scores", ["-Sc", "print('BLEU 40')"], needs="resumes", shows=True),
    ]
    short = gpu.Queue(tmp_path, pieces, dict(os.environ))
    short.take_turn(pieces[2], 0.1)
    assert short.status("hangs") == gpu.PAUSED
    gpu.Queue(tmp_path, pieces, dict(os.environ)).run(1000)

    later = gpu.Queue(tmp_path, pieces, {})
    assert [later.status(piece.name) for piece in pieces] == [gpu.FAILED, "not run", gpu.TIMED_OUT, gpu.DONE, gpu.DONE]
    assert not later.waiting() and later.state["resumes"]["turns"] == 2
    assert "the cause" in later.table(pieces) and "BLEU 40" in later.table(pieces)


def test_a_benchmark_measures_only_the_rows_that_it_lacks(tmp_path, monkeypatch):
    measured = []

    def in_process(prepare, cases, *_):
        for case in cases:
            measured.append(case)
            yield Failure("crashed") if measured == [1, 2] else 10 * case

    monkeypatch.setattr(processes, "measure_apart", in_process)
    monkeypatch.setattr(measure, "_KEPT_ROWS", str(tmp_path))
    assert list(measure.apart(None, [1, 2, 3], 1, 1)) == [10, Failure("crashed"), 30]
    assert list(measure.apart(None, [1, 2, 3], 1, 1)) == [10, 20, 30] and measured == [1, 2, 3, 2]


@pytest.mark.parametrize("small", [False, True])
def test_every_piece_names_what_exists(tmp_path, small):
    pieces = gpu.pieces(tmp_path, small)
    for number, piece in enumerate(pieces):
        assert piece.needs in ("", *(earlier.name for earlier in pieces[:number]))
        values = [x.rpartition("=")[2] for x in piece.arguments]
        paths = [x for x in values if x.startswith(("tests/", "experiments/"))]
        paths += [x.replace(".", "/") + ".py" for x in piece.arguments if x.startswith("experiments.")]
        assert all((gpu.ROOT / path).exists() for path in paths)
