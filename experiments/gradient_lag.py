"""How far back does the gradient reach in a plain RNN, a GRU and an LSTM?

Command:  python experiments/gradient_lag.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     2.7 CPU-minutes
Result:   at initialisation the gradient fades in all three, fastest in the GRU. After training, 0.3 to 0.5 of it
          crosses 99 steps in the gated cells, which solve the task, and 1e-11 in the plain RNN, which does not.
"""

import functools
from typing import Any

from gru_research import Config, grid, matched, preset, probe_sweep, product

LENGTH, PARAMETERS, SEEDS, RATES = 100, 3500, (0, 1, 2), (2e-3, 1e-2)
CELLS: dict[str, dict[str, Any]] = {
    "plain RNN": {"model.cell": "rnn"},
    "GRU": {"model.cell": "gru"},
    "LSTM": {"model.cell": "lstm"},
    "GRU, chrono": {"model.cell": "gru", "model.gates.chrono": LENGTH},
    "LSTM, chrono": {"model.cell": "lstm", "model.gates.chrono": LENGTH},
}


def get_config() -> Config:
    """The adding task."""
    return preset("adding").override({"data.length": LENGTH, "train.valid_every": 100, "train.checkpoint_every": 1500})


def get_sweep() -> list[dict[str, Any]]:
    """Each cell at each learning rate."""
    cells = matched(get_config(), CELLS.values(), PARAMETERS)
    return product(cells, grid({"optimizer.learning_rate": RATES, "seed": SEEDS}))


def main() -> None:
    """Trains, probes, and publishes each cell at its better learning rate."""
    from arms import publish, size, spread, steps_to_reach, table, train_arms

    probe = functools.partial(probe_sweep, plots="none", jacobian_steps=(), exponents=0)
    study = train_arms(get_config(), get_sweep(), probe).named(CELLS).best_of("optimizer.learning_rate")
    columns = {
        "Width (parameters)": size,
        "Learning rate": lambda arm: str(arm.records[0].settings["optimizer.learning_rate"]),
        f"log10 of the gradient left at lag {LENGTH - 1}, at first": spread("initial_gradient_left", 1),
        "The same, trained": spread("gradient_left", 1),
        "Steps to an error of 0.01": steps_to_reach(0.01),
        "Test error": spread("test_loss", 5),
    }
    publish(study.gradient(step=0) + study.gradient() + study.curve(), table(study, "Cell", columns))


if __name__ == "__main__":
    main()
