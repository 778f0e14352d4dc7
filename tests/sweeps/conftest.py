import pytest

TINY = {
    "data.length": 5,
    "model.hidden_size": 8,
    "train.steps": 20,
    "train.log_every": 5,
    "train.valid_every": 10,
    "train.checkpoint_every": 10,
}


@pytest.fixture(scope="session")
def tiny():
    """`tiny(**{"dotted.key": value})` is the config that compiles fastest, with those changes."""
    from gru_research import preset

    return lambda **changes: preset("adding").override(TINY | changes)


@pytest.fixture
def experiment(tmp_path):
    """`experiment("SWEEP", "MORE CODE")` writes an experiment file on the tiny config."""

    def write(sweep, code=""):
        path = tmp_path / "实验 1.py"
        config = f"def get_config(): return preset('adding').override({TINY!r})"
        path.write_text(f"from gru_research import *\n{config}\ndef get_sweep(): return {sweep}\n{code}")
        return path

    return write
