"""The hierarchical softmax (Morin and Bengio 2005) over a Huffman tree (Mikolov et al. 2013)."""

import dataclasses
import functools
import heapq
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gru_research.core.numerics import matmul, widen
from gru_research.outputs.layer import LogProbabilities, OutputLayer, OutputParams, Tokens


class WordTree(NamedTuple):
    """Words are nodes 0 to V - 1 and forks follow them, each after its children. The root is last.

    Attributes:
        fork: For each node, its parent's index among the forks; 0 for the root.
        sign: +1 for a first child, -1 for a second, 0 for the root.
        depth: Each node's distance from the root.
        odds: For each fork, the log-odds of its first child by frequency.
    """

    fork: np.ndarray
    sign: np.ndarray
    depth: np.ndarray
    odds: np.ndarray


def huffman(frequencies: np.ndarray) -> WordTree:
    """The tree with the shortest mean path. Ties go by id, so equal counts give equal trees."""
    words = len(frequencies)
    fork, sign, depth = np.zeros((3, 2 * words - 1), np.int32)
    odds = np.zeros(words - 1, np.float32)
    heap = list(zip(frequencies.tolist(), range(words), strict=True))
    heapq.heapify(heap)
    for index in range(words - 1):
        (a, first), (b, second) = heapq.heappop(heap), heapq.heappop(heap)
        fork[first], fork[second], sign[first], sign[second], odds[index] = index, index, 1, -1, np.log(a / b)
        heapq.heappush(heap, (a + b, words + index))
    for node in range(2 * words - 3, -1, -1):
        depth[node] = depth[words + fork[node]] + 1
    return WordTree(fork, sign, depth, odds)


@dataclasses.dataclass(frozen=True)
class Hierarchical(OutputLayer):
    """p(word) is the product of one binary choice at each fork on the way to it."""

    @functools.cached_property
    def tree(self) -> WordTree:
        """Built from the vocabulary's counts, so it need not be stored. Halves add exactly, on any machine."""
        return huffman(np.frombuffer(self.packed_counts, np.int64) + 0.5)

    def init(self, key: Array, width: int) -> OutputParams:
        forks = jax.random.normal(key, (self.size - 1, width), jnp.float32) * width**-0.5
        return {"forks": forks, "fork_bias": jnp.asarray(self.tree.odds)}

    def exact_loss(self, params: OutputParams, tokens: Tokens) -> Array:
        fork, sign = jnp.asarray(self.tree.fork), jnp.asarray(self.tree.sign)

        def climb(node: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            return jnp.where(sign[node] == 0, node, self.size + fork[node]), (fork[node], sign[node])

        forks, signs = jax.lax.scan(climb, tokens.targets, length=int(self.tree.depth.max()))[1]
        logits = (params["forks"][forks] * widen(tokens.hidden)[None]).sum(-1) + params["fork_bias"][forks]
        return (tokens.weights * jnp.where(signs == 0, 0, jax.nn.softplus(-signs * logits)).sum(0)).sum()

    def predictor(self, params: OutputParams) -> LogProbabilities:
        tree, forks = self.tree, params["forks"].astype(self.dtype)
        order = np.argsort(tree.depth, kind="stable")
        position = np.argsort(order)
        levels = np.split(order, np.cumsum(np.bincount(tree.depth))[:-1])

        def predict(hidden: Array) -> Array:
            # Nodes lie along the first axis, so that each level gathers whole rows.
            states = hidden.reshape(-1, hidden.shape[-1])
            logits = widen(matmul(forks, states.T, self.dtype)) + params["fork_bias"][:, None]
            reached, start = [jnp.zeros((1, len(states)))], 0
            for nodes in levels[1:]:
                above = reached[-1][position[self.size + tree.fork[nodes]] - start]
                start += len(reached[-1])
                reached.append(above + jax.nn.log_sigmoid(tree.sign[nodes, None] * logits[tree.fork[nodes]]))
            words = jnp.concatenate(reached)[position[: self.size]]
            return self._with_spare_columns(words.T.reshape(*hidden.shape[:2], self.size))

        return predict
