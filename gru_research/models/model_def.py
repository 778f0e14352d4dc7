"""A model apart from its arrays, which travel as one flat dict by name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gru_research.core.errors import UserError
from gru_research.core.mesh import VOCAB

Params = dict[str, Array]


class WordTable(NamedTuple):
    """A parameter with one row for each of the `words` of a `vocabulary`, and then spare rows of zeros."""

    vocabulary: str
    words: int


def layer_of(name: str) -> str:
    """The layer that holds a parameter: `encoder/layer0_forward` for `encoder/layer0_forward/bias/z`."""
    parts = name.split("/")
    in_cell = len(parts) > 2 and parts[-2] in ("input", "bias", "recurrent", "vector", "param", "matrix")
    return "/".join(parts[:-2] if in_cell else parts[:-1]) or name


def arrays_of(model: nnx.Module) -> Params:
    """Every array of a model, trained or not."""
    return {name: x for name, _, x in _leaves(nnx.state(model))}


class ModelDef:
    """The structure of the module that `build` makes, to which arrays can be bound.

    Those that compute the same function compare equal, even if they start from other values. As static
    arguments they therefore share compiled programs.

    Attributes:
        shapes: Of every array, with its place on the mesh.
        trained: The names of those that are an `nnx.Param`.
        tables: Those that have one row a word.
    """

    def __init__(self, build: Callable[[nnx.Rngs], Any], mesh: Mesh) -> None:
        def module() -> nnx.Module:
            if not isinstance(made := build(nnx.Rngs(0)), nnx.Module):
                raise UserError(f"A task's model() must return an nnx.Module, not {type(made).__name__}.")
            return made

        self.mesh = mesh
        self._graph, state = nnx.split(nnx.eval_shape(module))
        self._structure, leaves = jax.tree.structure(state), list(_leaves(state))
        self.trained = [name for name, holder, _ in leaves if isinstance(holder, nnx.Param)]
        marks = {name: holder.get_metadata() for name, holder, _ in leaves if isinstance(holder, nnx.Param)}
        self.tables = {name: WordTable(x["vocabulary"], x["words"]) for name, x in marks.items() if "vocabulary" in x}
        self.specs = {name: PartitionSpec(VOCAB) if name in self.tables else PartitionSpec() for name, _, _ in leaves}
        self.shapes = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, self.specs[name]))
            for name, _, x in leaves
        }
        self._identity = (self._graph, mesh, tuple((name, x.shape, x.dtype) for name, x in self.shapes.items()))
        self._hash = hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelDef) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(self.shapes[name].size for name in self.trained)

    def split(self, arrays: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters among `arrays`, and the other variables, such as batch statistics."""
        params = {name: arrays[name] for name in self.trained}
        return params, {name: arrays[name] for name in self.shapes if name not in params}

    def bind(self, arrays: Mapping[str, Any]) -> Any:
        """The module with these arrays, which may be one device's share or one partition's rows."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, [arrays[name] for name in self.shapes]))


def _leaves(state: nnx.State) -> Iterator[tuple[str, Any, Any]]:
    """The name of each array, the variable that holds it, and the array."""
    for path, holder in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        for inner, x in jax.tree.leaves_with_path(holder):
            # The first key inside a variable is the attribute in which it keeps its value.
            yield jax.tree_util.keystr((*path, *inner[1:]), simple=True, separator="/"), holder, x
