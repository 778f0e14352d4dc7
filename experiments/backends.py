"""Does the fused kernel train as good a model as the scan?

    gru-research sweep experiments/backends.py --workdir=runs/backends

Hardware: one H100
Result:   yes: the two are within the spread of seeds. See docs/speed.md.
"""

from typing import Any

from gru_research import Config, grid, preset


def get_config() -> Config:
    """Multi30k, whose encoder and decoder the kernel can both run."""
    return preset("multi30k").override({"train.valid_every": 2000, "train.checkpoint_every": 2000})


def get_sweep() -> list[dict[str, Any]]:
    """Three seeds on each."""
    return grid({"model.backend": ["fused", "scan"], "seed": range(3)})
