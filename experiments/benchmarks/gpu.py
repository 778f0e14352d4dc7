"""Runs all that waits for a GPU, most valuable first, and writes the tables. The same command goes on where it stopped.

    python -m experiments.benchmarks.gpu --small       # first: every piece at a tiny size, on a CPU
    python -m experiments.benchmarks.gpu               # everything
    python -m experiments.benchmarks.gpu --minutes=9   # as much as fits; repeat it while its exit status is 3

Reads GRU_RESEARCH_DATA. A piece runs for under nine minutes at a time, and one that fails or hangs stops no other.
Logs, runs and the cache are kept in --workdir, and `gpu-DEVICE.md` says how each piece ended.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks import measure
from gru_research.core.files import replacing
from gru_research.core.workers import Failure
from gru_research.data import multi30k
from gru_research.tuning import processes

ROOT = Path(__file__).resolve().parents[2]
# A piece is asked to stop after the first, and killed after the second more.
TURN_SECONDS, GRACE_SECONDS = 510, 20
# With less time left, a piece would only start up.
_LEAST_SECONDS = 45
DONE, FAILED, PAUSED, TIMED_OUT = "done", "failed", "paused", "out of time"
UNFINISHED = 3


class Piece(NamedTuple):
    """One command.

    Attributes:
        name: What `--only` and the log call it.
        arguments: Those of Python.
        turns: How many full turns it may take. With more than one it must go on where it was stopped.
        needs: A piece that must be done first.
        shows: Whether the last lines that it prints are its result, and not a table of its own.
    """

    name: str
    arguments: list[str]
    turns: int = 1
    needs: str = ""
    shows: bool = False


def pieces(workdir: Path, small: bool) -> list[Piece]:
    """In order of their value."""

    def benchmark(name: str, *flags: str) -> list[str]:
        return ["-m", f"experiments.benchmarks.{name}", *flags]

    def verb(*arguments: str, tiny: dict[str, Any] | None = None) -> list[str]:
        changes = [f"--config.{key}={value}" for key, value in (tiny or {}).items() if small]
        return ["-m", "gru_research", *arguments, *changes]

    def tests(*selection: str) -> list[str]:
        spread = ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
        return ["-m", "pytest", "-q", *selection, *(["--collect-only"] if small else spread)]

    kernels, translator = "tests/recurrence/kernels/test_gpu.py", measure.SMALL_TRANSLATOR
    single, ensemble, r_drop = (workdir / name for name in ("multi30k", "ensemble", "r_drop"))
    language_model = {"model.hidden_size": 16, "model.embedding_size": 16, "train.epochs": 0, "train.steps": 4}
    return [
        Piece("fused_tests", tests(kernels, "-k", "test_fused"), shows=True),
        Piece("local_tests", tests(kernels, "-k", "test_local"), shows=True),
        Piece("training", benchmark("training"), turns=3),
        Piece("runs", benchmark("runs"), turns=5),
        Piece("tune", verb("tune", *(["--dry_run", "--rows=64", "--widths=64"] if small else [])), 3, shows=True),
        Piece(
            "tune_heads", verb("tune", "--cell=slstm", "--widths=256", *(["--dry_run"] if small else [])), shows=True
        ),
        Piece("layer", benchmark("layer", "--also=scan,fused,local"), turns=4),
        Piece("softmax", benchmark("softmax")),
        Piece("packs", benchmark("sweeps")),
        Piece("multi30k", verb("train", f"--workdir={single}", "--config=multi30k", tiny=translator), 2, shows=True),
        Piece("decoding", benchmark("verbs", f"--multi30k={single}", "--nocommands"), 2, "multi30k"),
        Piece("ensemble", verb("sweep", "experiments/ensemble.py", f"--workdir={ensemble}", tiny=translator), 4),
        Piece("ensemble_bleu", ["-m", "experiments.ensemble", f"--workdir={ensemble}"], needs="ensemble"),
        Piece("r_drop", verb("sweep", "experiments/r_drop.py", f"--workdir={r_drop}", tiny=translator), 4, shows=True),
        Piece("language_model", benchmark("language_model", "--words"), turns=2),
        Piece(
            "penn_treebank",
            verb("train", f"--workdir={workdir / 'ptb'}", "--config=experiments/ptb_h100.py", tiny=language_model),
            turns=4,
            shows=True,
        ),
        Piece("revision", benchmark("revision", "aa5a028")),
        Piece("contract_tests", tests("tests/recurrence/test_contract.py"), shows=True),
        Piece("trainer_tests", tests("tests/training", "tests/tasks"), shows=True),
        Piece("kyoto", ["-m", "experiments.large_vocabulary", f"--workdir={workdir / 'kyoto'}"], turns=20),
    ]


def run_for(command: list[str], seconds: float, log: Path, environment: dict[str, str]) -> int | None:
    """The exit status of a command, or None if it had to be stopped. None of its processes outlives this call."""
    with log.open("a") as file:
        print(f"\n$ {shlex.join(command)}", file=file, flush=True)
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # Training saves a checkpoint when it is asked to stop.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Queue:
    """The pieces, with a file that holds the `status` and `seconds` of each that has had a turn."""

    def __init__(self, workdir: Path, every: list[Piece], environment: dict[str, str]) -> None:
        self.workdir, self.pieces, self.environment = workdir, every, environment
        self.file = workdir / "pieces.json"
        self.state: dict[str, dict[str, Any]] = json.loads(self.file.read_text()) if self.file.exists() else {}

    def status(self, name: str) -> str:
        return self.state.get(name, {}).get("status", "not run")

    def log(self, piece: Piece) -> Path:
        return self.workdir / f"{piece.name}.log"

    def waiting(self) -> list[Piece]:
        """Those that can have a turn now."""
        unfinished = (piece for piece in self.pieces if self.status(piece.name) in ("not run", PAUSED))
        return [piece for piece in unfinished if not piece.needs or self.status(piece.needs) == DONE]

    def take_turn(self, piece: Piece, seconds: float) -> None:
        """Only a full turn counts against a piece."""
        rows, start = self.workdir / "rows" / piece.name, time.monotonic()
        rows.mkdir(parents=True, exist_ok=True)
        environment = self.environment | {"BENCHMARK_ROWS": str(rows)}
        code = run_for([sys.executable, *piece.arguments], seconds, self.log(piece), environment)
        before = self.state.get(piece.name, {"seconds": 0.0, "turns": 0})
        turns = before["turns"] + (seconds >= TURN_SECONDS)
        stopped = PAUSED if turns < piece.turns else TIMED_OUT
        status = stopped if code is None else FAILED if code else DONE
        self.state[piece.name] = {
            "status": status,
            "seconds": before["seconds"] + time.monotonic() - start,
            "turns": turns,
        }
        with replacing(self.file) as temporary:
            temporary.write_text(json.dumps(self.state, indent=1))
        print(f"{piece.name}: {status} after {time.monotonic() - start:.0f} s; see {self.log(piece)}", flush=True)

    def run(self, seconds: float) -> None:
        """Gives turns, to the first piece that waits, for so long."""
        end = time.monotonic() + seconds
        while (waiting := self.waiting()) and (left := end - time.monotonic() - GRACE_SECONDS) >= _LEAST_SECONDS:
            self.take_turn(waiting[0], min(TURN_SECONDS, left))

    def table(self, every: list[Piece]) -> str:
        """How each of `every` piece ended."""

        def row(piece: Piece) -> dict[str, Any]:
            status, said = self.status(piece.name), None
            if status == FAILED or (status == DONE and piece.shows):
                lines = [line for line in self.log(piece).read_text(errors="replace").splitlines() if line.strip()]
                said = "; ".join(lines[-2:]).replace("|", " ").replace(str(self.workdir), "WORKDIR")[-400:]
            seconds = self.state.get(piece.name, {}).get("seconds")
            return {"Piece": piece.name, "Status": status, "Seconds": seconds, "Last lines": said}

        return measure.markdown_table(list(map(row, every)))


def _describe(results: Path) -> Any:
    """In a process of its own, which lets go of the device before the pieces start."""
    import jax

    note = measure.provenance("python -m experiments.benchmarks.gpu")
    return lambda: (jax.default_backend(), note, measure.result_path("gpu", ".md", results))


def main() -> int:
    """The exit status is 0 if all is done, 3 if a piece waits for another turn, and else 1."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="Tiny sizes on a CPU. Tests are only collected.")
    parser.add_argument("--workdir", type=Path, help="By default runs/gpu, or runs/gpu_small.")
    parser.add_argument("--results", type=Path, help="For the tables: docs/results, or with --small the workdir.")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="The time in which this call must end.")
    parser.add_argument("--only", type=lambda text: text.split(","), help="The pieces to run, with commas.")
    parser.add_argument("--retry", action="store_true", help="Give pieces that failed or ran out of time a new start.")
    options, start = parser.parse_args(), time.monotonic()
    workdir = (options.workdir or Path("runs", "gpu_small" if options.small else "gpu")).resolve()
    results = (options.results or (workdir / "results" if options.small else measure.RESULTS)).resolve()
    every = pieces(workdir, options.small)
    if unknown := set(options.only or ()) - {piece.name for piece in every}:
        parser.error(f"there is no piece {min(unknown)}. The pieces are {', '.join(piece.name for piece in every)}.")
    if not multi30k.local_file("tok", "test", "en"):
        parser.error("set GRU_RESEARCH_DATA to a folder that has multi30k/tok, ptb and kyoto.")

    # Every system, and Flax above all, gets XLA's default flags.
    os.environ.pop("XLA_FLAGS", None)
    os.environ["GRU_RESEARCH_DATA"] = os.path.abspath(os.environ["GRU_RESEARCH_DATA"])
    os.environ.update({"GRU_RESEARCH_CACHE": str(workdir / "cache"), "BENCHMARK_RESULTS": str(results)})
    os.environ.update({"BENCHMARK_SMALL": "1", "JAX_PLATFORMS": "cpu"} if options.small else {})
    processes.share_the_gpu()
    (found,) = processes.measure_apart(_describe, [results], 1, 120)
    if isinstance(found, Failure) or (found[0] != "gpu" and not options.small):
        parser.error(f"JAX finds no GPU ({found[0]}). Try --small.")
    _, note, path = found

    workdir.mkdir(parents=True, exist_ok=True)
    queue = Queue(workdir, [piece for piece in every if piece.name in (options.only or [piece.name])], dict(os.environ))
    if options.retry:
        queue.state = {name: x for name, x in queue.state.items() if x["status"] in (DONE, PAUSED)}
    queue.run(60 * options.minutes - (time.monotonic() - start))
    path.write_text(text := f"# All that needs a GPU\n\n{note}\n\n{queue.table(every)}\n")
    print(text)
    return UNFINISHED if queue.waiting() else int(any(queue.status(piece.name) != DONE for piece in queue.pieces))


if __name__ == "__main__":
    # Ending by an exception stops the piece that is running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main())
