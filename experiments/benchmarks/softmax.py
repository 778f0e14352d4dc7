"""The blocked softmax against the plain one, and a partitioned step against a step with a vocabulary of tau.

    python -m experiments.benchmarks.softmax

Writes `docs/results/softmax-DEVICE.md`. Two CPU cores take about two minutes.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.benchmarks import measure
from experiments.benchmarks.ours import through_train
from gru_research import Config
from gru_research.core import runtime
from gru_research.core.mesh import Shards
from gru_research.core.numerics import compute_dtype
from gru_research.outputs.config import OutputConfig
from gru_research.outputs.layer import OutputParams, Tokens

ADAM = optax.adam(1e-3)


def _plain(params: OutputParams, tokens: Tokens) -> jax.Array:
    table = params["table"].astype(tokens.hidden.dtype)
    logits = jnp.dot(tokens.hidden, table.T, preferred_element_type=jnp.float32) + params["word_bias"]
    return tokens.weights @ optax.softmax_cross_entropy_with_integer_labels(logits, tokens.targets)


def _contender(loss: Any, params: OutputParams, tokens: Tokens) -> measure.Contender:
    """Loss, gradients and Adam. Its memory is the temporaries alone."""

    def step(params: OutputParams, slots: Any, tokens: Tokens) -> Any:
        gradient, d_hidden = jax.grad(lambda p, h: loss(p, tokens._replace(hidden=h)), (0, 1))(params, tokens.hidden)
        updates, slots = ADAM.update(gradient, slots)
        return optax.apply_updates(params, updates), slots, d_hidden

    state = [jax.tree.map(jnp.copy, params), ADAM.init(params)]
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*state, tokens).compile()

    def call() -> Any:
        *state[:], d_hidden = program(*state, tokens)
        return d_hidden

    return measure.Contender(call, peak_bytes=program.memory_analysis().temp_size_in_bytes)


def layer_row(words: int, count: int, width: int) -> dict[str, Any]:
    """Both output layers on `count` tokens, none of them padding."""
    rng, dtype = np.random.default_rng(0), compute_dtype()
    layer = OutputConfig().build(np.ones(words), Shards(), dtype)
    params = jax.jit(functools.partial(layer.init, width=width))(jax.random.key(0))
    tokens = Tokens(
        jnp.asarray(rng.normal(size=(count, width)), dtype),
        jnp.asarray(rng.integers(words, size=count)),
        jnp.ones(count),
    )
    both = {"Plain": _contender(_plain, params, tokens), "Ours": _contender(layer.exact_loss, params, tokens)}
    ms = measure.median_ms(both, repeats=3 if words > 100_000 else 5)
    row = {"Words": f"{words:,}", "Tokens": count, "Width": width, **{f"{name}, ms": ms[name] for name in both}}
    temporaries = {f"{name}, temporary GiB": (each.peak_bytes or 0) / 2**30 for name, each in both.items()}
    return row | {"Speed-up": ms["Plain"] / ms["Ours"]} | temporaries


def partition_rows(words: int, tau: int, width: int, batch_size: int, steps: int) -> list[dict[str, Any]]:
    """Whole steps through `train`, on generated Zipfian text in which each of `words` words occurs on both sides."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, words + 1)
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for side in ("source", "target"):
            ids = rng.permutation(np.r_[np.arange(words), rng.choice(words, 19 * words, p=shares / shares.sum())])
            files[f"data.train_{side}"] = Path(folder, side)
            np.savetxt(files[f"data.train_{side}"], ids.reshape(words, 20), "%d")
        sizes = {"model.hidden_size": width, "model.embedding_size": width, "data.batch_size": batch_size}
        config = Config().override(files | sizes | {"data.tokenizer": "space", "data.holdout": 0, "train.steps": steps})
        systems = {
            f"full, {tau:,} words": {"data.vocab_size": tau},
            f"partitioned, {words:,} words, tau {tau:,}": {
                "data.vocab_size": 0,
                "output.kind": "partitioned",
                "output.partition_size": tau,
            },
        }
        speeds = {}
        for name, changes in systems.items():
            # A first, short run compiles the programs that switch partitions.
            through_train(config.override(changes | {"train.steps": steps // 10}))
            speeds[name] = through_train(config.override(changes))["target_tokens_per_second"]
    first = next(iter(speeds.values()))
    return [
        {"Output": name, "Target tokens/s": speed, "Step time, relative": first / speed}
        for name, speed in speeds.items()
    ]


def main() -> None:
    """Runs both comparisons at the sizes that suit this device."""
    runtime.prepare_process()
    on_cpu = jax.default_backend() == "cpu"
    large, count, width = (200_000, 2048, 256) if on_cpu else (500_000, 8192, 512)
    if measure.SMALL:
        layers, steps = [layer_row(2000, 64, 16)], partition_rows(2000, 500, 16, 8, 10)
    else:
        layers = [layer_row(words, count, width) for words in (10_000, 30_000, large)]
        steps = partition_rows(large, *((5000, width, 64, 150) if on_cpu else (30_000, width, 256, 2000)))
    text = (
        f"# Output layers\n\n{measure.provenance('python -m experiments.benchmarks.softmax')}\n\n"
        f"## Loss, gradients and Adam\n\n{measure.markdown_table(layers)}\n\n"
        f"## Whole step, switches of partition included\n\n{measure.markdown_table(steps)}\n"
    )
    measure.result_path("softmax", ".md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
