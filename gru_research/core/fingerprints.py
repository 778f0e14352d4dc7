"""Knows a user's code by what it computes, so that its text, its helpers and where its constants live do not matter.

Code is traced, and its operations and constants are hashed. Another release of JAX may trace the same code into other
operations, so a fingerprint also keeps a few numbers that the code gives on fixed inputs. Those decide across releases.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

# JAX keeps the trace of a jitted helper, with the globals that it saw. Under another `revision` it traces again.
revision = jax.make_user_context()

# These only wrap a function. A hand-written derivative shows where the gradient is traced.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_COMMUTATIVE = ("add", "add_any", "mul", "max", "min")
_TOLERANCE, _MOST_SAMPLED = 1e-4, 2**20


class Sample(NamedTuple):
    """A number that the code gave, and by how much it may differ under other libraries."""

    value: float
    slack: float


# The runs of a sweep mostly have the same code, which is then compiled once.
_samples: dict[tuple[str, str], list[Sample]] = {}


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What a run stores about one piece of a user's code.

    Attributes:
        program: A hash of its operations and constants.
        libraries: A hash of what traced it.
        settings: The settings that it read.
    """

    program: str
    libraries: str
    samples: Sequence[Sample] = ()
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def matches(self, other: "Fingerprint") -> bool:
        """Whether both are of the same computation."""
        if self.program == other.program:
            return True
        if self.libraries == other.libraries or not self.samples or len(self.samples) != len(other.samples):
            return False
        return all(abs(a[0] - b[0]) <= min(a[1], b[1]) for a, b in zip(self.samples, other.samples, strict=True))


@functools.cache
def libraries() -> str:
    """A hash of the code through which a user's is traced: that of JAX and its kin, and ours."""
    versions = [importlib.metadata.version(name) for name in ("flax", "optax", "numpy")]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return _hash(jax.__version__, *versions, *sources)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Inside, code is traced afresh, and alike on every machine."""
    with revision(object()), jax.default_device("cpu"), jax.enable_x64(False), jax.default_matmul_precision(None):
        yield


class Trace:
    """`function` on fixed host `arguments`. If its results are `random`, only their mean and spread are sampled."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, random: bool = False) -> None:
        self._arguments, self._random = arguments, random
        with tracing():
            self._jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        names = [path for path, _ in _named((arguments, results))]
        self.program = _hash(*names, hash_of(self._jaxpr))

    def used(self) -> Any:
        """For each array among the arguments, whether any result depends on it."""
        _, used = dce_jaxpr(self._jaxpr.jaxpr, [True] * len(self._jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(self._arguments), used)

    def samples(self) -> list[Sample]:
        """Runs it on the CPU, and sums up each result in a number or two."""
        key = self.program, Values(self._arguments).program
        if key not in _samples:
            run = jax.jit(jaxpr_as_fun(self._jaxpr), compiler_options={"xla_backend_optimization_level": 0})
            with tracing():
                _samples[key] = Values(run(*jax.tree.leaves(self._arguments)), self._random).samples()
        return _samples[key]


class Values:
    """A tree of arrays that code has made. If they are `random`, only their mean and spread are sampled."""

    def __init__(self, arrays: Any, random: bool = False) -> None:
        self.program = _hash(*(_hash(path, _constant(x)) for path, x in _named(arrays)))
        self._arrays, self._summarise = arrays, _moments if random else _projection

    def samples(self) -> list[Sample]:
        """A number or two for each array."""
        whole = (np.real(_on_host(x)).ravel() for x in jax.tree.leaves(self._arrays))
        flat = (x[:: 1 + len(x) // _MOST_SAMPLED].astype(np.float64) for x in whole)
        # Compressed, so that one huge element does not hide the others.
        return [sample for x in flat if x.size for sample in self._summarise(np.arcsinh(np.nan_to_num(x)))]


def initial_values(draw: Callable[[jax.Array], Any]) -> Trace:
    """The trace of a function from a random key to arrays."""
    first, second = (Trace(lambda: draw(jax.random.key(0)), random=True) for _ in range(2))
    # Values from an unseeded generator are other constants each time, though the code is the same.
    if first.program != second.program:
        first.program = "unseeded"
    return first


class Computation:
    """A piece of a user's code as it is now.

    Args:
        parts: What shows its behaviour.
        settings: The settings that it read. Under any config that agrees in these, it is the same computation.
        arguments: The settings that it uses as traced numbers.
    """

    def __init__(
        self, parts: Sequence[Trace | Values], settings: dict[str, Any], arguments: Sequence[str] = ()
    ) -> None:
        self._parts, self.settings, self.arguments = parts, settings, arguments
        self.program = _hash(*(part.program for part in parts))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """What to store. It takes a moment to compile."""
        samples = [sample for part in self._parts for sample in part.samples()]
        return Fingerprint(self.program, libraries(), samples, self.settings)

    def matches(self, stored: Fingerprint) -> bool:
        """Whether this is the computation of `stored`. It is run only if that was made under other libraries."""
        return self.program == stored.program or (stored.libraries != libraries() and self.fingerprint.matches(stored))


def fixed_arrays(shapes: Any, seed: int = 0) -> Any:
    """Fixed float32 arrays for a tree of shapes. A matrix is scaled so that its products stay moderate."""
    # RandomState's stream is the same under every version of NumPy.
    rng = np.random.RandomState(seed)

    def draw(like: Any) -> np.ndarray:
        return np.asarray(rng.standard_normal(like.shape) / math.sqrt(2 * max((1, *like.shape[-2:]))), np.float32)

    return jax.tree.map(draw, shapes)


def hash_of(traced: ClosedJaxpr) -> str:
    """A hash of the operations that lead to the outputs. Names, dead code and the order of lines drop out."""
    return _hash(*_outputs(traced, [f"argument {k}: {x.aval.str_short()}" for k, x in enumerate(traced.jaxpr.invars)]))


def _projection(x: np.ndarray) -> list[Sample]:
    direction = np.random.RandomState(0).standard_normal(len(x))
    return [Sample(float(x @ direction), _TOLERANCE * float(np.linalg.norm(x)) + 1e-7)]


def _moments(x: np.ndarray) -> list[Sample]:
    # Another release may draw other numbers from the same key, so these may differ as two draws do.
    slack = 7 * float(x.std()) / math.sqrt(len(x)) + _TOLERANCE if len(x) > 32 or not x.std() else 1e9
    return [Sample(float(x.mean()), slack), Sample(float(x.std()), slack)]


def _hash(*parts: Any) -> str:
    joined = b"\0".join(part if isinstance(part, bytes) else str(part).encode() for part in parts)
    return hashlib.sha256(joined).hexdigest()[:16]


def _named(tree: Any) -> list[tuple[str, Any]]:
    return [(jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree)]


def _on_host(x: Any) -> np.ndarray:
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def _constant(value: Any) -> str:
    array = _on_host(value)
    return _hash(array.dtype, array.shape, array.tobytes())


def _outputs(function: ClosedJaxpr | Jaxpr, inputs: Sequence[str]) -> list[str]:
    """A hash for each output, given one for each input."""
    if isinstance(function, ClosedJaxpr):
        jaxpr, constants = function.jaxpr, list(map(_constant, function.consts))
    else:
        jaxpr, constants = function, [f"constant {k}" for k in range(len(function.constvars))]
    hashes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> str:
        is_literal = isinstance(atom, Literal)
        return _constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else hashes[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in _CALLS:
            results = _outputs(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)
        else:
            parameters = [
                f"{key}={_parameter(x)}" for key, x in sorted(equation.params.items()) if "sharding" not in key
            ]
            operation = _hash(name, *parameters, *(sorted(operands) if name in _COMMUTATIVE else operands))
            results = [f"{operation}.{k}" for k in range(len(equation.outvars))]
        hashes.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _parameter(value: Any) -> str:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return _hash(*_outputs(value, [f"argument {k}" for k in range(len(value.invars))]))
    if isinstance(value, tuple | list):
        return _hash(*map(_parameter, value))
    if isinstance(value, np.ndarray):
        return _constant(value)
    return re.sub(r"0x[0-9a-f]+", "", repr(value))
