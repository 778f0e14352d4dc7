"""Does the gradient's reach at initialisation predict what a cell learns?

Command:  python experiments/reach.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     22 CPU-minutes, most of it compiling
Result:   no. Over 17 cells, the rank correlation between reach and a low test loss lies between -0.44 and +0.32 on
          seven tasks, and none differs from 0 at the 5% level.
"""

from typing import Any

import numpy as np
from scipy.stats import spearmanr

from gru_research import Config, Study, grid, probe_sweep, product

SEEDS, LENGTHS = (0, 1), {"adding": (10, 40, 160), "copy": (10, 40), "parity": (10, 40)}
CELLS = (
    *("rnn", "gru", "lstm", "indrnn", "janet", "cornn", "lem", "multiplicative_lstm", "mogrifier_lstm"),
    *("projected_lstm", "on_lstm", "sru", "slstm", "mlstm", "deltanet", "lru", "rg_lru"),
)
REACH = "initial_gradient_left"


def get_config() -> Config:
    """One width and one short recipe, with each cell as its paper starts it."""
    model = {"model.hidden_size": 32, "data.batch_size": 32, "optimizer.learning_rate": 1e-2}
    return Config().override(model | {"train.steps": 600, "train.valid_every": 300, "train.checkpoint_every": 600})


def get_sweep() -> list[dict[str, Any]]:
    """Every cell on each task, at each of its lengths."""
    tasks = [{"data.task": task, "data.length": length} for task, lengths in LENGTHS.items() for length in lengths]
    return product(tasks, grid({"model.cell": CELLS, "seed": SEEDS}))


def correlations(study: Study) -> list[dict[str, object]]:
    """For each task and length, the rank correlation over cells between a far reach and a low test loss."""
    rows = []
    for each in study.tables:
        arms = [arm for arm in each.rows.values() if arm.values(REACH) and arm.values("test_loss")]
        reach, loss = (np.array([np.mean(arm.values(name)) for arm in arms]) for name in (REACH, "test_loss"))
        found = spearmanr(reach, -loss)
        row = {"Task": each.title, "Cells": len(arms), "Spearman's correlation": f"{found.statistic:+.2f}"}
        rows.append(row | {"p": f"{found.pvalue:.3f}"})
    return rows


def main() -> None:
    """Trains, probes and publishes."""
    from arms import publish, spread, table, train_arms

    def probe(workdir: str) -> None:
        probe_sweep(workdir, plots="none", parameters="initial", jacobian_steps=(), exponents=0)

    study = train_arms(get_config(), get_sweep(), probe).probed(parameters="initial").by("data.length", "data.task")
    tables = (
        table(study, heading, {"": cell})
        for heading, cell in (("Test loss", spread("test_loss", 4)), ("log10 of the gradient left", spread(REACH, 1)))
    )
    publish(study.against(REACH, "test_loss"), correlations(study), *tables)


if __name__ == "__main__":
    main()
