"""Every verb as a user meets it, start-up included, on a small input and on one ten times as large.

    python -m experiments.benchmarks.verbs --multi30k=runs/multi30k

Reads GRU_RESEARCH_DATA, and writes `docs/results/verbs-DEVICE.md`. Two CPU cores take about four minutes.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags, logging

from experiments.benchmarks import measure
from gru_research import load
from gru_research.core import runtime
from gru_research.core.text import read_lines
from gru_research.core.workers import Failure
from gru_research.training.loading import StoredRun
from gru_research.tuning import processes

_FLOOR = "Peak memory is at least that of the benchmark's own process, which each command inherits."

Row = dict[str, Any]


def timed(what: str, *arguments: object, until: str = "") -> Row:
    """Runs a verb to its end, or until a line of its progress starts with `until`."""
    start, argv = time.perf_counter(), [sys.executable, "-m", "gru_research", *map(str, arguments)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        reached = any(until and line.startswith(until) for line in process.stderr)
        seconds = time.perf_counter() - start
        if reached:
            os.kill(process.pid, 9)
        _, status, usage = os.wait4(process.pid, 0)
    if status and not reached:
        raise RuntimeError(f"{argv} failed")
    row = {"What": what, "Seconds": seconds, "Peak MiB": usage.ru_maxrss / 1024}
    print(row, flush=True)
    return row


def commands(folder: Path, data: Path) -> Iterator[Row]:
    """The command line, from an empty cache."""
    run = f"--workdir={folder / 'run'}"
    yield timed("`--help`", "--help")
    yield timed("`train`, default preset", "train", run)
    corpus = StoredRun(folder / "run").task({}).corpus
    assert corpus.test
    for count, calls in ((1, ("first", "second")), (5000, ("first", "second")), (50_000, ("second",))):
        (path := folder / f"{count}.txt").write_text("".join(f"{x}\n" for x in (corpus.test.source * 100)[:count]))
        for call in calls:
            yield timed(f"`translate`, {count:,} line(s), {call} call", "translate", run, f"--input={path}")
    yield timed("`probe`", "probe", run)
    yield timed("`report`", "report", run)
    for times in (1, 10):
        for name in ("hyp.Online-W", "ref.A"):
            (folder / name).write_bytes((data / f"wmt22/zh-en.{name}.en").read_bytes() * times)
        files = f"--hypotheses={folder / 'hyp.Online-W'}", f"--references={folder / 'ref.A'}"
        yield timed(f"`score`, {1875 * times:,} lines", "score", *files)
    for side in ("ja", "en"):
        (folder / side).write_text("".join(f"{line}\n" for line in read_lines(data / f"kyoto/train.{side}.xz")[::10]))
    tenth, whole = (folder / "ja", folder / "en"), (data / "kyoto/train.ja.xz", data / "kyoto/train.en.xz")
    for k, (what, (source, target)) in enumerate(
        (("a tenth of Kyoto", tenth), ("Kyoto", whole), ("Kyoto again", whole))
    ):
        files = f"--config.data.train_source={source}", f"--config.data.train_target={target}"
        options = f"--workdir={folder / str(k)}", "--config.train.log_every=1", *files
        yield timed(f"`train` until its first step is done, {what}", "train", *options, until="step 1/")


def _decoding(workdir: str, case: tuple[int, int, int]) -> Callable[[], Row]:
    runtime.prepare_process()
    members, beam, count = case
    test, translator = StoredRun(workdir).task({}).corpus.test, load([workdir] * members)
    assert test
    translate = measure.Contender(lambda: translator.translate(test.source[:count], beam_size=beam))
    translate.call()
    what = f"Python, warm: {count:,} Multi30k test sentences, beam {beam}, {members} member(s)"
    repeats = 1 if measure.device_name().startswith("CPU") else 5
    return lambda: {
        "What": what,
        "Seconds": statistics.median(measure.seconds_per_call(translate) for _ in range(repeats)),
    }


def decoding(workdir: str) -> Iterator[Row]:
    """The Python interface, warm."""
    cases = [(1, 1, 1000), (1, 5, 1000)]
    cases += [(1, 5, 64), (8, 5, 64)] if measure.device_name().startswith("CPU") else [(8, 5, 1000)]
    cases = [(2, 2, 8)] if measure.SMALL else cases
    for row in measure.apart(functools.partial(_decoding, workdir), cases, processes.default_workers(), 600):
        if isinstance(row, Failure):
            sys.exit(row.reason)
        yield row


def main(_: Sequence[str]) -> None:
    """Times everything once."""
    logging.set_verbosity(logging.WARNING)
    processes.share_the_gpu()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRU_RESEARCH_CACHE"] = f"{folder}/cache"
        rows = list(commands(Path(folder), Path(os.environ["GRU_RESEARCH_DATA"]))) if flags.FLAGS.commands else []
        rows += decoding(flags.FLAGS.multi30k) if flags.FLAGS.multi30k else []
    command = "python -m experiments.benchmarks.verbs --multi30k=runs/multi30k"
    note = measure.provenance(command if flags.FLAGS.commands else f"{command} --nocommands")
    note += f" Each command is run once. {_FLOOR}" if flags.FLAGS.commands else ""
    text = f"# Time of each verb\n\n{note}\n\n{measure.markdown_table(rows)}\n"
    measure.result_path("verbs", ".md").write_text(text)
    print(text)


if __name__ == "__main__":
    flags.DEFINE_string("multi30k", None, "A run of the multi30k preset, to time decoding with.")
    flags.DEFINE_bool("commands", True, "Whether to time the command line.")
    app.run(main)
