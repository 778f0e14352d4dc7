"""`gru-research VERB --flag=value ...`"""

import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from absl import flags as absl_flags
from absl import logging as absl_logging

from gru_research.cli import repeats
from gru_research.core import runtime
from gru_research.core.errors import UserError, unknown

VERBS = {
    "train": "Train a model, or resume its training",
    "translate": "Translate with one trained model or an ensemble",
    "evaluate": "Score a trained model on its test set, a file or another length",
    "predict": "Print a trained model's label or values for each example",
    "generate": "Sample text from a language model",
    "score": "Score translations against references",
    "judge": "Make a blind A/B sheet for people, or read one back",
    "align": "Find which sentence translates which",
    "probe": "Measure gradient flow and gates in a trained model",
    "sweep": "Train every point of an experiment file",
    "tune": "Check and time the kernels on this GPU, so that they are used",
    "report": "Write an HTML page about a run or a sweep",
}
HELP = {"--help", "-h", "-help", "help"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one verb, and returns the exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    # Importing and tracing make millions of lasting objects, which frequent collections would walk in vain.
    gc.set_threshold(100_000)
    _log_to_stderr()
    try:
        if not argv or argv[0] in HELP:
            verbs = "\n".join(f"  {verb:10} {summary}" for verb, summary in VERBS.items())
            print(
                f"Usage: gru-research VERB [--flag=value ...]\n\n{verbs}\n\ngru-research VERB --help lists its flags."
            )
            return 0
        status = _run(argv[0], argv[1:])
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, absl_flags.Error, OSError) as error:
        print(f"gru-research: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar puts a stream of its own in place.
        print(record.getMessage(), file=sys.stderr)


def _log_to_stderr() -> None:
    logger = logging.getLogger("gru_research")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO)
    # When a checkpoint fails, Orbax raises, but each of its pending reads and writes also prints a traceback.
    for noisy in (absl_logging.get_absl_logger(), logging.getLogger("asyncio")):
        noisy.setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_abandoned


def _unless_abandoned(failure: "sys.UnraisableHookArgs") -> None:
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def _run(name: str, argv: list[str]) -> int:
    if name not in VERBS:
        raise unknown("verb", name, VERBS)
    verb = importlib.import_module(f"gru_research.cli.{name}")
    flags = absl_flags.FlagValues()
    verb.define(flags)
    if HELP.intersection(argv) - {"help"}:
        print(f"{verb.__doc__}\n\n{flags.get_help(include_special_flags=False).strip().partition(chr(10))[2]}")
        return 0
    # Only verbs that say so take positional arguments or `--config.KEY=VALUE`.
    arguments = repeats.parse(flags, [name, *argv])
    for argument in arguments:
        if not getattr(verb, "accepts", lambda _: False)(argument):
            if argument.startswith("-"):
                raise unknown("flag", argument.partition("=")[0], (f"--{flag}" for flag in flags))
            raise UserError(f"Unexpected argument {argument!r}. See gru-research {name} --help.")
    # A verb that can do without JAX says so, and is spared the import.
    if getattr(verb, "uses_jax", lambda _: True)(flags):
        runtime.prepare_process()
    return verb.run(flags, arguments) or 0
