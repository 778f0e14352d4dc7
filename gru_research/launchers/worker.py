"""A child process of a sweep: `python -m gru_research.launchers.worker OPTIONS [FILE.py ...]`.

OPTIONS are those of `run_job`, as JSON. It reads one job a line from standard input, and writes one line to standard
output when that job is over.
"""

import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator, Sequence

from gru_research.core import runtime
from gru_research.core.user_code import run_python
from gru_research.sweeps.points import forcing


def start(files: Sequence[str]) -> None:
    """Makes a fresh process ready for jobs, with the cells that `files` define."""
    runtime.prepare()
    logger = logging.getLogger("gru_research")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    for file in files:
        # Jobs come with their widths, so `matched` need not find any.
        with forcing({"model.hidden_size": 1}):
            defined = run_python(file)
            # These may make cells too, such as the variants of an ablation.
            for name in ("get_config", "get_sweep"):
                if isinstance(made := defined.get(name, list)(), Iterator):
                    list(made)


def _listen(lines: queue.SimpleQueue[str]) -> None:
    with open(os.dup(0)) as jobs:
        for line in jobs:
            lines.put(line)
    # The sweep is over or was killed. A worker that lingered would hold its runs' locks against the next launch.
    os._exit(0)


def main(options: str, *files: str) -> None:
    """Serves until standard input closes."""
    answers = os.dup(1)
    os.dup2(2, 1)  # What users' code prints must not pass for an answer.
    sys.stdout = sys.stderr
    lines = queue.SimpleQueue[str]()
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()
    start(files)
    from gru_research.sweeps.jobs import decode, run_job

    while True:
        run_job(decode(lines.get()), **json.loads(options))
        os.write(answers, b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
