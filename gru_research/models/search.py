"""The compiled search of one model or an ensemble, on one device or a mesh."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Int

from gru_research.core.mesh import DATA, VOCAB, Shards, on_each_device
from gru_research.core.noise import Dropout
from gru_research.core.runtime import NO_TRITON
from gru_research.decoding.beam import Hypotheses, beam_search
from gru_research.decoding.ensemble import Combination, ensemble, stacked
from gru_research.models.model_def import ModelDef, Params
from gru_research.outputs.layer import Shortlist


class Member(NamedTuple):
    """A trained model. `dropout` has no seed; it matters for zoneout, which is evaluated at its expectation."""

    model_def: ModelDef
    dropout: Dropout
    params: Params


class SearchSettings(NamedTuple):
    """What fixes a compiled search, besides the shapes of its arguments."""

    groups: tuple[tuple[ModelDef, Dropout], ...]
    combination: Combination
    beam_size: int
    longest: int
    frequent: int
    length_penalty: float


class Sources(NamedTuple):
    """A batch to translate: ids, the most steps for each sentence, and any extra candidate words."""

    ids: Int[Array | np.ndarray, "B S"]
    limits: Int[Array | np.ndarray, " B"]
    extra: Int[Array | np.ndarray, "B E"] | None


def group(members: Sequence[Member]) -> dict[tuple[ModelDef, Dropout], list[int]]:
    """The indices of the members that have each shape."""
    groups: dict[tuple[ModelDef, Dropout], list[int]] = {}
    for index, member in enumerate(members):
        groups.setdefault((member.model_def, member.dropout), []).append(index)
    return groups


@functools.partial(jax.jit, static_argnums=0, compiler_options=NO_TRITON)
def search(settings: SearchSettings, params: list[list[Params]], weights: Array, sources: Sources) -> Hypotheses:
    """Translates a batch with the members `params[group][k]`, whose `weights` are in that order."""
    mesh = settings.groups[0][0].mesh

    def on_one_device(params: list[list[Params]], weights: Array, sources: Sources) -> Hypotheses:
        shortlist = None if sources.extra is None else Shortlist(settings.frequent, jnp.asarray(sources.extra))
        # Every shard looks the candidates' rows up whole, so the search itself is not split.
        shards = Shards(mesh.shape[VOCAB] if shortlist is None else 1)

        def begin(model_def: ModelDef, dropout: Dropout, params: Params) -> Any:
            return model_def.bind(params).begin_search(sources.ids, settings.beam_size, shortlist, dropout)

        begun = [
            begin(*kind, members[0])
            if len(members) == 1
            else stacked(functools.partial(begin, *kind), jax.tree.map(lambda *x: jnp.stack(x), *members))
            for kind, members in zip(settings.groups, params, strict=True)
        ]
        return beam_search(
            ensemble([step for step, _ in begun], weights, settings.combination, shards),
            [state for _, state in begun],
            jnp.asarray(sources.limits),
            beam_size=settings.beam_size,
            longest=settings.longest,
            length_penalty=settings.length_penalty,
            candidates=None if shortlist is None else shortlist.words(),
            shards=shards,
        )

    specs = [[kind[0].specs] * len(members) for kind, members in zip(settings.groups, params, strict=True)]
    rows, whole = PartitionSpec(DATA), PartitionSpec()
    found = on_each_device(on_one_device, mesh, (specs, whole, rows), rows)(params, weights, sources)
    # Every host gets every result, so that all of them decide alike when to stop training.
    return jax.lax.with_sharding_constraint(found, NamedSharding(mesh, whole))


@functools.partial(jax.jit, static_argnums=(0, 1))
def attention(model_def: ModelDef, dropout: Dropout, params: Params, source: Array, target: Array) -> Array:
    """The attention `[B, T, S]` with which a model reads `source` while it is made to write `target`."""

    def on_one_device(params: Params, source: Array, target: Array) -> Array:
        model = model_def.bind(params)
        return model.decode(model.encode(source, dropout), target, dropout)[1]

    whole = PartitionSpec()
    return on_each_device(on_one_device, model_def.mesh, (model_def.specs, whole, whole), whole)(params, source, target)
