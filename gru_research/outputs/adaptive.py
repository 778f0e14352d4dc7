"""The adaptive softmax (Grave et al. 2017)."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gru_research.core.numerics import matmul, widen
from gru_research.outputs import blockwise
from gru_research.outputs.layer import LogProbabilities, OutputLayer, OutputParams, Tokens


@dataclasses.dataclass(frozen=True)
class Adaptive(OutputLayer):
    """A softmax over the frequent words and a few clusters of rare ones, then a narrower softmax in the cluster."""

    head_size: int = 2000

    @property
    def _head(self) -> int:
        return min(self.head_size, self.size)

    @property
    def _clusters(self) -> list[tuple[int, int]]:
        edges = [self._head]
        while edges[-1] < self.size:
            edges.append(min(5 * edges[-1], self.size))
        return list(itertools.pairwise(edges))

    def init(self, key: Array, width: int) -> OutputParams:
        shares, normal = self.frequencies, jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal")
        parts = {"head": (np.r_[shares[: self._head], [shares[a:b].sum() for a, b in self._clusters]], width)}
        params = {}
        for k, (first, end) in enumerate(self._clusters):
            parts[f"cluster{k}"] = (shares[first:end], narrow := max(width >> (k + 1), 8))
            params[f"cluster{k}_projection"] = normal(jax.random.fold_in(key, 100 + k), (width, narrow))
        for k, (name, (part, columns)) in enumerate(parts.items()):
            params[f"{name}_rows"] = normal(jax.random.fold_in(key, k), (columns, len(part))).T
            params[f"{name}_bias"] = jnp.asarray(np.log(part / part.sum()), jnp.float32)
        return params

    def exact_loss(self, params: OutputParams, tokens: Tokens) -> Array:
        def cross_entropy(name: str, tokens: Tokens, block: int) -> Array:
            rows = params[f"{name}_rows"]
            sizes = blockwise.blocking(len(rows), block, len(rows), self.shards, self.dtype)
            return blockwise.cross_entropy(sizes, rows, params[f"{name}_bias"], tokens, blockwise.Smoothing(0.0))

        total, head_targets, count = jnp.float32(0), tokens.targets, len(tokens.targets)
        for k, (first, end) in enumerate(self._clusters):
            inside = (first <= tokens.targets) & (tokens.targets < end)
            head_targets = jnp.where(inside, self._head + k, head_targets)
            hidden = matmul(tokens.hidden, params[f"cluster{k}_projection"], self.dtype)
            # Shapes are static, but blocks without a token of the cluster are skipped: size one for its usual share.
            usual = int(1.5 * count * self.frequencies[first:end].sum()) // 16 * 16 + 16
            total += cross_entropy(
                f"cluster{k}",
                Tokens(hidden, jnp.where(inside, tokens.targets - first, 0), tokens.weights * inside),
                min(usual, count),
            )
        return total + cross_entropy("head", tokens._replace(targets=head_targets), count)

    def predictor(self, params: OutputParams) -> LogProbabilities:
        def log_softmax(name: str, hidden: Array) -> Array:
            logits = widen(matmul(hidden, params[f"{name}_rows"].T, self.dtype))
            return jax.nn.log_softmax(logits + params[f"{name}_bias"][None, None])

        def predict(hidden: Array) -> Array:
            head = log_softmax("head", hidden)
            parts = [head[..., : self._head]]
            for k in range(len(self._clusters)):
                narrow = matmul(hidden, params[f"cluster{k}_projection"], self.dtype)
                parts.append(head[..., self._head + k, None] + log_softmax(f"cluster{k}", narrow))
            return self._with_spare_columns(jnp.concatenate(parts, axis=-1))

        return predict
