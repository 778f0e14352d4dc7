"""Which parts of the training recipe matter? One change at a time, to an LSTM of two layers.

Command:  GRU_RESEARCH_DATA=DATA python experiments/recipe.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     12 CPU-minutes
Result:   on adding, only Adam solves the task, and chrono, a forget bias of 1 and clipping each save steps. On JSB,
          horizontal dropout helps most. Gaussian matrices do as well as orthogonal ones on both.
"""

import statistics
from typing import Any

from gru_research import Config, grid, matched, product

SEEDS, DROPOUT, LENGTH = (0, 1, 2), 0.2, 50
CHANGES: dict[str, dict[str, Any]] = {
    "none: orthogonal, bias 1, Adam, clipped": {},
    "Gaussian recurrent matrices": {"model.gates.recurrent_init.all": "gaussian"},
    "forget bias 0": {"model.gates.bias.f": 0.0},
    "chrono": {"model.gates.chrono": LENGTH},
    "no clipping": {"optimizer.clip_norm": 0.0},
    "AdaDelta": {"optimizer.name": "adadelta", "optimizer.learning_rate": 1.0},
    **{f"SGD at {rate:g}": {"optimizer.name": "sgd", "optimizer.learning_rate": rate} for rate in (0.05, 0.2, 0.5)},
    "vertical dropout": {"model.dropout.vertical": DROPOUT, "model.dropout.output": DROPOUT},
    "horizontal dropout, each step": {"model.dropout.horizontal": DROPOUT, "model.dropout.kind": "step"},
    "horizontal dropout, each sequence": {"model.dropout.horizontal": DROPOUT, "model.dropout.kind": "sequence"},
    "zoneout": {"model.dropout.horizontal": DROPOUT, "model.dropout.kind": "zoneout"},
}
# Each task's settings and number of parameters.
TASKS: dict[str, tuple[dict[str, Any], int]] = {
    "JSB": ({"data.task": "jsb", "data.batch_size": 8, "data.buckets": 1, "train.steps": 2000}, 50_000),
    "Adding": (
        {
            "data.task": "adding",
            "data.length": LENGTH,
            "data.batch_size": 32,
            "train.steps": 1000,
            "train.valid_every": 50,
        },
        3500,
    ),
}


def get_config() -> Config:
    """The recipe that each arm changes."""
    return Config().override(
        {"model.cell": "lstm", "model.layers": 2, "optimizer.learning_rate": 1e-2, "train.valid_every": 200}
    )


def get_sweep() -> list[dict[str, Any]]:
    """Every change on each task. None of them alters the number of parameters."""
    tasks = [matched(get_config(), [task], parameters)[0] for task, parameters in TASKS.values()]
    return product(tasks, CHANGES.values(), grid({"seed": SEEDS}))


def clipped(arm: Any) -> str:
    """The column of the share of steps that were clipped."""
    return f"{statistics.fmean(row['clipped_share'] for run in arm.records for row in run.metrics):.0%}"


def main() -> None:
    """Trains and publishes."""
    from arms import publish, size, spread, steps_to_reach, table, train_arms

    study = train_arms(get_config(), get_sweep()).named(CHANGES)
    columns = {"test loss": spread("test_loss", 4), "steps clipped": clipped}
    adding = table(study.where({"data.task": "adding"}), "Change", {"adding: steps to 0.01": steps_to_reach(0.01)})
    sizes = [{"Task": each.title, "Width (parameters)": size(each.everything)} for each in study.tables]
    publish(study.dots(), table(study, "Change", columns), adding, sizes)


if __name__ == "__main__":
    main()
