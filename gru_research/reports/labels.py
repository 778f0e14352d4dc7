"""Words for settings, results and numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

from gru_research.core.text import metric_title
from gru_research.probes.measures import TITLES
from gru_research.reports.comparable import UNUSED
from gru_research.training.config import Config

# The setting that `Study.named` adds.
NAME = "name"

_DEFAULTS = Config().entries()
_TITLES = TITLES | {"loss": "training loss", "target_tokens_per_second": "targets/s"}
_SELF_EXPLAINING = (NAME, "model.cell", "data.task", "optimizer.name")


def title_of(name: str) -> str:
    """What people call a result or a measure."""
    return _TITLES.get(name) or metric_title(name).replace("valid ", "validation ", 1)


def rounded(value: float, figures: int = 4) -> str:
    """With so many significant figures, or as a whole number."""
    return f"{value:,.0f}" if 10 ** (figures - 1) <= abs(value) < 1e12 else f"{value:.{figures}g}"


def short_key(key: str) -> str:
    """A setting's key less its section."""
    return key.partition(".")[2] or key


def _label(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    def words(key: str) -> str:
        return str(settings[key]) if key in _SELF_EXPLAINING else f"{short_key(key)}={settings[key]}"

    used = [key for key in keys if settings.get(key) not in (None, UNUSED)]
    # What is off by default goes without saying: "gru" stands beside "gru, gates.chrono=100".
    switched_on = [key for key in used if settings[key] or _DEFAULTS.get(key) != settings[key]]
    return ", ".join(map(words, switched_on or used)) or "default"


def short_labels(sets: Sequence[Sequence[Mapping[str, Any]]], keys: Sequence[str]) -> list[list[str]]:
    """A label for the settings in each of `sets`, from as few of `keys` as tell apart those of one set."""

    def labels(keys: Sequence[str]) -> list[list[str]]:
        return [[_label(settings, keys) for settings in each] for each in sets]

    # A matched width follows from the cell, and a preset's settings from the task.
    kept = sorted(keys, key=lambda key: (key != NAME, key not in _SELF_EXPLAINING, key == "model.hidden_size"))
    for key in [key for key in kept[::-1] if key != NAME]:
        fewer = [each for each in kept if each != key]
        if all(len(set(each)) == len(each) for each in labels(fewer)):
            kept = fewer
    return [_numbered(each) for each in labels(kept)]


def _numbered(labels: list[str]) -> list[str]:
    """Settings that differ and read alike, as 1 and "1" do, must not share a series."""
    return [x if x not in labels[:k] else f"{x} ({labels[:k].count(x) + 1})" for k, x in enumerate(labels)]
