"""Does examples/forecast.py come near SegRNN on ETTh1, 96 steps from 96?

Command:  GRU_RESEARCH_DATA=DATA python experiments/etth1.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     0.4 CPU-minutes
Result:   Test squared error 0.370 ± 0.001 over three seeds, with 33k parameters (SegRNN's README: 0.368).

DATA holds ett/ETTh1.csv or ett/ETTh1.csv.xz, from github.com/zhouhaoyi/ETDataset (Zhou et al. 2021). The settings were
chosen from five runs, on validation alone.
"""

import os
from pathlib import Path
from typing import Any

from gru_research import Config, grid
from gru_research.training.presets import find_config

SEEDS = (0, 1, 2)
EXAMPLE = Path(__file__).parents[1] / "examples" / "forecast.py"
FORECAST = find_config(str(EXAMPLE))


def get_config() -> Config:
    """The example as it is."""
    folder = Path(os.environ.get("GRU_RESEARCH_DATA", "$GRU_RESEARCH_DATA"), "ett")
    return FORECAST.override({"data.train_file": min(folder.glob("ETTh1.csv*"), default=folder / "ETTh1.csv")})


def get_sweep() -> list[dict[str, Any]]:
    """Three seeds."""
    return grid({"seed": SEEDS})


def main() -> None:
    """Trains and publishes."""
    from arms import publish, size, spread, table, train_arms

    study = train_arms(get_config(), get_sweep()).named({"GRU": {}})
    names = "valid_squared_error", "test_squared_error", "test_absolute_error"
    columns = {"Width (parameters)": size} | {name.replace("_", " ").capitalize(): spread(name, 3) for name in names}
    publish(study.curve(), table(study, "ETTh1", columns))


if __name__ == "__main__":
    main()
