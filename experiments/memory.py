"""Where does a trained language model keep its memory? Zaremba's small LSTM on the Penn Treebank.

Command:  GRU_RESEARCH_DATA=DATA python experiments/memory.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     that of ptb_small.py, and 2 CPU-minutes more
Result:   in a few units, most of them in the second layer, which the forget gate holds open. The median unit halves
          its memory in half a word. Holding the forget gate at its mean costs the least perplexity: 152 against 114.
"""

import functools
import operator
from typing import Any

import numpy as np
from ptb_small import get_config

from gru_research import load, probe_sweep, read_study

GATES, LAYERS = ("input", "forget", "output"), ("layer0_forward", "layer1_forward")
OPTIONS: dict[str, Any] = {"length": 100, "sequences": 20, "jacobian_steps": (), "exponents": 0}


def get_sweep() -> list[dict[str, Any]]:
    """One seed."""
    return [{}]


def probed_layers(workdir: str, clamp: dict[str, float]) -> dict[str, Any]:
    """The findings in each layer, with `clamp` in both."""
    (run,) = probe_sweep(workdir, plots="none", clamp=clamp, **OPTIONS)
    assert run.findings, run.error
    return run.findings["layers"]


def half_life(layer: dict[str, Any], share: float) -> float:
    """That which this `share` of the units do not exceed."""
    return float(np.quantile([np.inf if x is None else x for x in layer["half_life"]], share, method="lower"))


def layer_row(number: int, layer: dict[str, Any]) -> dict[str, object]:
    """A layer's half-lives and gates."""
    shares = {"median": 0.5, "90th percentile": 0.9, "longest": 1}
    row = {"Layer": number + 1} | {f"Half-life: {words}": half_life(layer, x) for words, x in shares.items()}
    taps = {gate: layer["taps"][gate] for gate in GATES}
    return row | {
        f"`{gate}`: mean (saturated)": f"{x['mean']:.2f} ({sum(x['saturated']):.0%})" for gate, x in taps.items()
    }


def main() -> None:
    """Trains, then probes and scores the model with each gate held open, and held at its mean."""
    from arms import arguments, publish, train_arms

    workdir = arguments().workdir
    (run,) = train_arms(get_config(), get_sweep()).runs
    model, plain = load(run.directory.path), probed_layers(workdir, {})
    clamps: dict[str, dict[str, float]] = {"as trained": {}}
    for gate in GATES:
        mean = round(float(np.mean([plain[layer]["taps"][gate]["mean"] for layer in LAYERS])), 2)
        clamps |= {f"{gate} at its mean, {mean}": {gate: mean}, f"{gate} at 1": {gate: 1.0}}
    clamps["forget at 0"] = {"forget": 0.0}

    rows, studies = [], []
    for name, clamp in clamps.items():
        layers, settings = probed_layers(workdir, clamp), {f"model.gates.clamp.{x}": y for x, y in clamp.items()}
        row = {"Gates": name, "Test perplexity": f"{model.evaluate(settings=settings)['perplexity']:,.1f}"}
        for number, layer in enumerate(map(layers.get, LAYERS), 1):
            row[f"Median half-life, layer {number}"] = (
                f"{half_life(layer, 0.5):.2f}" if layer["has_carry"] else "no carry"
            )
        rows.append(row)
        studies.append(read_study(workdir).probed(clamp=clamp, **OPTIONS).named({name: {}}))

    study = functools.reduce(operator.add, studies)
    charts = [chart(layer=layer) for chart in (study.half_lives, study.gradient) for layer in LAYERS]
    publish(functools.reduce(operator.add, charts), [layer_row(k, plain[x]) for k, x in enumerate(LAYERS)], rows)


if __name__ == "__main__":
    main()
