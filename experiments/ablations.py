"""Which gate matters?

Command:  GRU_RESEARCH_DATA=DATA python experiments/ablations.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     9 CPU-minutes
Result:   it depends on the task. Copy needs the GRU's update gate, and is learnt faster without the reset gate or the
          LSTM's forget gate. JSB needs the reset gate and the LSTM's input activation, and no single LSTM gate.
"""

from typing import Any

from gru_research import Config, grid, matched, product

SEEDS = (0, 1, 2)
CELLS = (
    *("rnn", "gru", "gru_no_reset", "gru_no_update"),
    *("lstm", "peephole_lstm", "lstm_coupled", "lstm_no_input", "lstm_no_forget", "lstm_no_output"),
    *("lstm_no_input_activation", "lstm_no_output_activation"),
)
# Each task's settings and number of parameters.
TASKS: dict[str, tuple[dict[str, Any], int]] = {
    "JSB": ({"data.task": "jsb", "data.batch_size": 8, "data.buckets": 1, "train.steps": 2000}, 30_000),
    "Copy": ({"data.task": "copy", "data.length": 20, "data.batch_size": 32, "train.steps": 1500}, 15_000),
}


def get_config() -> Config:
    """One recipe for every cell."""
    return Config().override(
        {"optimizer.learning_rate": 1e-2, "train.valid_every": 200, "train.checkpoint_every": 2000}
    )


def get_sweep() -> list[dict[str, Any]]:
    """Every cell on each task, at the task's number of parameters."""
    cells = grid({"model.cell": CELLS})
    sized = [x for task, count in TASKS.values() for x in matched(get_config(), product([task], cells), count)]
    return product(sized, grid({"seed": SEEDS}))


def main() -> None:
    """Trains and publishes."""
    from arms import publish, size, spread, table, train_arms

    study = train_arms(get_config(), get_sweep()).named({cell: {"model.cell": cell} for cell in CELLS})
    publish(study.dots(), table(study, "Cell", {"width (parameters)": size, "test loss": spread("test_loss", 3)}))


if __name__ == "__main__":
    main()
