"""Does R-Drop (Liang et al. 2021) improve the Multi30k recipe? It changes only the loss of the built-in task.

    gru-research sweep experiments/r_drop.py --workdir=runs/r_drop

Hardware: one GPU
Result:   none yet. Choose among its runs by validation BLEU alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import gru_research as gr

STEPS = 16_000


@gr.task
class RDrop(gr.find_task("translation")):
    """Predicts each batch twice under dropout, and adds `weight` times the mean KL divergence between the two."""

    name = "r_drop"

    def __init__(self, *, weight: float = 1.5) -> None:
        self.weight = weight

    def loss(self, model: Any, batch: Any, carry: None, dropout: gr.Dropout) -> gr.Loss:
        if not dropout.training:
            return super().loss(model, batch, carry, dropout)
        first, second = jax.vmap(lambda copy: model.log_probs(batch, dropout.fold(copy)))(jnp.arange(2))
        targets = jax.nn.one_hot(batch["target"], first.shape[-1])
        labels = optax.smooth_labels(targets, self.hyperparameters["output.label_smoothing"])
        cross_entropy = -(labels * (first + second)).sum(-1) / 2
        divergence = ((jnp.exp(first) - jnp.exp(second)) * (first - second)).sum(-1) / 2
        weights = model.weights(batch)
        total, count = (weights * cross_entropy).sum(), weights.sum()
        return gr.Loss(total, count, penalty=self.weight * (weights * divergence).sum() / jnp.maximum(count, 1))


def get_config() -> gr.Config:
    """The preset for twice its steps, since more regularisation learns more slowly."""
    return gr.preset("multi30k").override({"train.steps": STEPS, "optimizer.decay_steps": STEPS})


def get_sweep() -> list[dict[str, Any]]:
    """With and without R-Drop, each at two rates of dropout and two seeds."""
    tasks = [{"data.task": "translation"}, {"data.task": "r_drop"}]
    rates = [{f"model.dropout.{place}": rate for place in ("embedding", "vertical", "output")} for rate in (0.2, 0.3)]
    return gr.product(tasks, rates, gr.grid({"seed": range(2)}))
