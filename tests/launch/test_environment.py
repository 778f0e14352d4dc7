"""Which Python the launchers take, and what they say about it. The interpreters and nvidia-smi are stand-ins."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Runs `-c` as if it were another version, makes a venv of copies of itself, and installs nothing.
PYTHON = """#!/bin/sh
case "$1 $2" in
  -c*) exec "{real}" -S -c "import sys; sys.version_info = ({version}, 0, 'final'); {setup}; $2" ;;
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/pip" ;;
  "-m gru_research") echo {name} ;;
esac
"""
NO_VENV = "sys.modules['ensurepip'] = None"


class Machine:
    """A checkout of the launchers, and a PATH that holds only basic tools and what a test adds."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        shutil.copytree(ROOT / "launch", folder / "my clone" / "launch")
        for name in ("setup.cfg", ".python-version"):
            shutil.copy(ROOT / name, folder / "my clone")
        self.bin.mkdir()
        for tool in ("bash", "cat", "cksum", "cp", "cut", "dirname", "echo", "grep", "mkdir", "touch", "tr", "xargs"):
            (self.bin / tool).symlink_to(shutil.which(tool))

    def add(self, name, script="#!/bin/sh\n"):
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def add_python(self, name, minor, setup="pass"):
        self.add(name, PYTHON.format(real=sys.executable, name=name, version=f"3, {minor}", setup=setup))

    def launch(self, script="local.sh", **variables):
        command = [self.folder / "my clone" / "launch" / script, "train"]
        return subprocess.run(command, env={"PATH": str(self.bin), **variables}, capture_output=True, text=True)


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.add_python("python3", 15)
    return machine


@pytest.mark.parametrize(
    ("pythons", "taken"),
    [
        ([("python3.13", 13), ("python3.14", 14), ("python3.15", 15)], "python3.14"),
        ([("python3", 14), ("python3.14", 14, NO_VENV)], "python3"),
    ],
)
def test_the_projects_python_is_taken(machine, pythons, taken):
    for python in pythons:
        machine.add_python(*python)
    assert machine.launch().stdout == f"{taken}\n"


def test_a_version_that_pyenv_has_not_selected_is_found(machine):
    machine.add("python3.14", "#!/bin/sh\nexit 127\n")
    machine.add_python("hidden", 14)
    machine.add("pyenv", f'#!/bin/sh\n[ "$PYENV_VERSION" = 3.14 ] && echo "{machine.bin}/hidden"\n')
    assert machine.launch().stdout == "hidden\n"


@pytest.mark.parametrize("variables", [{}, {"PYTHON": "python3"}])
def test_without_a_python_that_works_the_need_is_named(machine, variables):
    launched = machine.launch(**variables)
    assert launched.returncode == 1 and "needs Python 3.14" in launched.stderr


def test_the_users_choice_wins(machine):
    machine.add_python("python3.14", 14)
    machine.add_python("mine", 14)
    assert machine.launch("slurm.sh", PYTHON="mine").stdout == "mine\n"


def test_an_environment_of_an_older_python_is_named_and_kept(machine):
    machine.add_python("python3.14", 14)
    machine.add_python("old", 11)
    venv = machine.folder / "my clone" / ".venv"
    subprocess.run([machine.bin / "old", "-m", "venv", venv], check=True)
    launched = machine.launch()
    assert launched.returncode == 1 and f"{venv} does not have Python 3.14" in launched.stderr and venv.exists()
