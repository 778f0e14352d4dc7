import json
import logging
import os
import platform
import subprocess
import sys

import pytest
from absl import logging as absl_logging

from gru_research.core.logs import keeping_root_logger

PROGRAM = """
import jax
from gru_research.core.runtime import prepare_process
prepare_process()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: x + 1)(1))
"""


def test_a_damaged_compiled_program_is_reported_and_replaced(tmp_path):
    def run():
        environment = os.environ | {"GRU_RESEARCH_CACHE": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True
        )

    run()
    (entry,) = (tmp_path / "compiled").glob("*lambda*")
    entry.write_bytes(entry.read_bytes()[:50])
    done = run()
    assert done.stdout == "2\n" and "is damaged, and will be compiled again" in done.stderr
    assert entry.stat().st_size > 50


# Each call of mallopt is noted, and does nothing.
SPYING = """
import ctypes, gc, json, logging, sys, warnings
tuned = []
ctypes.CDLL.mallopt = lambda _, *setting: tuned.append("jax" in sys.modules)
"""
HOST = """
import jax
import gru_research as gr

def state():
    hooks = warnings.showwarning, sys.excepthook, sys.unraisablehook, gc.get_threshold()
    root = list(logging.root.handlers), logging.root.level
    return [list(tuned), dict(jax.config.values), root, list(sys.path), hooks]

before, config = state(), gr.Config().override(json.loads(sys.argv[1]))
for name in gr.__all__:
    getattr(gr, name)
gr.train(config, "run")
gr.load("run")
gr.probe("run", sequences=1, exponents=0, jacobian_steps=[1])
gr.run_sweep(config, [{}], "sweep")
gr.write_report("sweep", attention=False)
assert state() == before, [(a, b) for a, b in zip(before, state()) if a != b]
print("unchanged")
"""


def fresh(program, folder, *arguments):
    environment = os.environ | {"GRU_RESEARCH_CACHE": str(folder / "cache"), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    argv = [sys.executable, "-c", SPYING + program, *arguments]
    done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_library_leaves_its_host_alone(toy_settings, bare, tmp_path):
    assert fresh(HOST, tmp_path, json.dumps(toy_settings | bare | {"train.steps": 1}))[-1] == "unchanged"


@pytest.mark.parametrize(
    "start",
    [
        "from gru_research.cli.main import main; main(['translate', '--workdir=none'])",
        "from gru_research.launchers.worker import start; start(())",
    ],
)
def test_our_own_processes_tune_the_allocator_before_jax_and_keep_compiled_programs(start, tmp_path):
    found = fresh(f"{start}\nimport jax\nprint(set(tuned))\nprint(jax.config.jax_compilation_cache_dir)", tmp_path)
    assert found == ["{False}" if platform.libc_ver()[0] == "glibc" else "set()", str(tmp_path / "cache" / "compiled")]


def test_a_warning_is_printed_once_while_the_root_logger_is_kept(monkeypatch, capsys, caplog):
    caplog.set_level(logging.WARNING, "absl")  # The command line, in an earlier test, may have silenced it.
    monkeypatch.setattr(logging.root, "handlers", [])
    with keeping_root_logger(), keeping_root_logger():
        absl_logging.warning("unhandled")
        logging.getLogger("gru_research").addHandler(logging.StreamHandler())
        logging.getLogger("gru_research.core").warning("handled")
    assert capsys.readouterr().err == "unhandled\nhandled\n" and not logging.root.handlers
