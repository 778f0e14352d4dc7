"""Do the cells reach the published losses on the JSB chorales, and solve adding at length 750?

Command:  GRU_RESEARCH_DATA=DATA python experiments/sequence_tasks.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     5 CPU-minutes
Result:   JSB test loss 8.24 for the GRU and 8.02 for the LSTM (published: 8.43 and 8.45). Every run solves adding
          at length 750 within 400 steps.

The settings were chosen on validation losses alone.
"""

from typing import Any

from gru_research import Config, grid, matched, product
from gru_research.training.presets import preset_settings

SEEDS = (0, 1, 2)
JSB = preset_settings()["jsb"] | {"train.checkpoint_every": 2000}
ADDING = preset_settings()["adding"] | {
    "data.length": 750,
    "optimizer.learning_rate": 2e-2,
    "optimizer.warmup_steps": 20,
    "train.steps": 600,
    "train.valid_every": 100,
}
CHRONO = {"model.gates.chrono": 750}
ARMS: dict[str, tuple[dict[str, Any], int]] = {
    "GRU": (JSB | {"model.cell": "gru"}, 300_000),
    "LSTM": (JSB | {"model.cell": "lstm"}, 300_000),
    "GRU, chrono": (ADDING | CHRONO | {"model.cell": "gru"}, 3500),
    "LSTM, chrono": (ADDING | CHRONO | {"model.cell": "lstm"}, 3500),
    "GRU, update bias 1": (ADDING | {"model.cell": "gru"}, 3500),
}


def get_config() -> Config:
    """Each point names its own task."""
    return Config()


def get_sweep() -> list[dict[str, Any]]:
    """Each arm at its size."""
    sized = [each | matched(Config().override(each), [{}], parameters)[0] for each, parameters in ARMS.values()]
    return product(sized, grid({"seed": SEEDS}))


def main() -> None:
    """Trains and publishes."""
    from arms import publish, size, spread, steps_to_reach, table, train_arms

    def columns(digits: int) -> dict[str, Any]:
        losses = {f"{split.title()} loss": spread(f"{split}_loss", digits) for split in ("valid", "test")}
        return {"Width (parameters)": size} | losses

    telling = ("data.task", "model.cell", "model.gates.chrono")
    names = {name: {key: settings[key] for key in telling if key in settings} for name, (settings, _) in ARMS.items()}
    study = train_arms(get_config(), get_sweep()).named(names)
    jsb = table(study.where({"data.task": "jsb"}), "JSB chorales", columns(2))
    adding = columns(4) | {"Steps to 0.01": steps_to_reach(0.01)}
    publish(study.curve(), jsb, table(study.where({"data.task": "adding"}), "Adding at 750", adding))


if __name__ == "__main__":
    main()
