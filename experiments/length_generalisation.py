"""Trained on lengths to 40, do the presets solve parity, arithmetic and cycle at lengths 41 to 500?

Command:  python experiments/length_generalisation.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     1.3 CPU-minutes
Result:   Yes. Each of three seeds of a GRU scores at least 99.98% on each task.

The settings were chosen on the validation sets, scored at lengths 41 to 500 too. Under Adam, cycle was unreliable: one
of three seeds of an LSTM scored 97.2% on the test set.
"""

from typing import Any

from gru_research import Config, grid, load, product
from gru_research.training.presets import preset_settings

SEEDS = (0, 1, 2)
TASKS = ("parity", "modular_arithmetic", "cycle")
LONGER = {"data.length": 500, "data.options.shortest": 41}


def get_config() -> Config:
    """Each point names its own task."""
    return Config()


def get_sweep() -> list[dict[str, Any]]:
    """Each preset as it is."""
    return product([preset_settings()[task] for task in TASKS], grid({"seed": SEEDS}))


def main() -> None:
    """Trains and publishes."""
    from arms import publish, size, train_arms

    study, rows = train_arms(get_config(), get_sweep()), []
    for each in study.tables:
        runs = each.everything.records
        tests = [load(run.directory.path).evaluate(settings=LONGER) for run in runs]
        row = {"Task": each.title, "Cell": runs[0].settings["model.cell"], "Width (parameters)": size(each.everything)}
        row["Accuracy at 41 to 500, by seed"] = ", ".join(f"{test['accuracy']:.2%}" for test in tests)
        rows.append(row | {"Chance": f"{tests[0]['chance_accuracy']:.2%}"})
    publish(study.curve("valid_loss"), rows)


if __name__ == "__main__":
    main()
