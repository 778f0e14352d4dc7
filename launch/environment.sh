# Sourced by the launchers. Sets $root and $venv, and defines `ensure EXTRAS`.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

accelerator_extra() {
  if nvidia-smi -L >/dev/null 2>&1; then
    echo cuda
  elif [ -e /dev/accel0 ] || { [ -e /dev/vfio/0 ] && grep -qsx 0x1ae0 /sys/bus/pci/devices/*/vendor; }; then
    # TPUs up to v4 are /dev/accel*; later ones are VFIO devices with Google's PCI vendor id.
    echo tpu
  fi
}

# Not the newest Python, since array_record has no wheel for that.
python_version=$(cat "$root/.python-version")

# Whether this interpreter is of that version, and can make an environment. Debian's cannot until python3-venv is
# installed, and one compiled by hand may lack ssl or lzma.
python_works() {
  "$1" -c "import sys, ensurepip, lzma, ssl; sys.exit(sys.version_info[:2] != (${python_version/./, }))" 2>/dev/null
}

# Prints the path of a Python that works. pyenv's python3.X runs only once its version is selected.
find_python() {
  local python name=python$python_version
  for python in "$name" "$(PYENV_VERSION=$python_version pyenv which "$name" 2>/dev/null || true)" python3; do
    if python_works "$python"; then command -v "$python"; return; fi
  done
  return 1
}

create_venv() {
  local python=${PYTHON:-$(find_python)}
  if ! python_works "$python"; then
    echo "gru_research needs Python $python_version with venv, ssl and lzma${PYTHON:+, which $PYTHON is not}." \
      "Install it (on Debian, with python3-venv), or set PYTHON to its path." >&2
    exit 1
  fi
  "$python" -m venv "$venv" >&2
}

# An existing .venv is never replaced, since it may hold the user's own packages.
check_venv() {
  python_works "$venv/bin/python" && return
  echo "$venv does not have Python $python_version. Delete or move it; the next launch makes it again." >&2
  exit 1
}

# Creates .venv if need be, and installs the package with the given extras. It does so again when setup.cfg changes,
# and after an install that was cut short. All chatter goes to stderr.
ensure() {
  local extras stamp
  extras=$(echo "$@" "$(accelerator_extra)" | xargs | tr ' ' ,)
  stamp=$venv/.installed-$( (echo "$root $extras"; cat "$root/setup.cfg") | cksum | cut -d' ' -f1)
  [ -x "$venv/bin/pip" ] || create_venv
  [ -e "$stamp" ] && return
  check_venv
  echo "Installing into $venv" >&2
  "$venv/bin/python" -m pip install --quiet --editable "$root${extras:+[$extras]}" >&2 </dev/null
  touch "$stamp"
}
