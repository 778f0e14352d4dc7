"""Keeps lowered kernels on disk.

JAX's own cache starts from a lowered program, and tracing and lowering the kernels in it take most of a warm start.
Here a launch is one primitive, whose kernel is traced only if it is lowered, and lowered only if no file holds it.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from gru_research.core.files import cache_directory, replacing
from gru_research.recurrence.kernels.device import Body, Launcher, Scratch
from gru_research.recurrence.kernels.requirements import current_device


@functools.cache
def version() -> str:
    """Changes with JAX, and with any edit of the code that generates kernels."""
    recurrence = Path(__file__).parents[1]
    files = [file for folder in ("kernels", "fused", "local") for file in sorted((recurrence / folder).glob("*.py"))]
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    return f"{jax.__version__}-{jaxlib.version.__version__}-{source}"


@dataclasses.dataclass(frozen=True)
class _Launch:
    """A kernel as a function of flat arrays. `key` is a hash of all that it depends on."""

    key: str
    function: Callable[..., list[Array]] = dataclasses.field(compare=False, repr=False)
    results: tuple[ShapeDtypeStruct, ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class CachedLauncher:
    """A `Launcher` that launches what `launcher` would."""

    launcher: Launcher

    def __call__(
        self,
        body: Body,
        grid: Any,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, ShapeDtypeStruct],
        scratch: Scratch,
    ) -> dict[str, Array]:
        names = list(inputs)

        def function(*arrays: Array) -> list[Array]:
            results = self.launcher(body, grid, dict(zip(names, arrays, strict=True)), outputs, scratch)
            return [results[name] for name in outputs]

        shapes = [(name, x.shape, x.dtype) for name, x in inputs.items()], outputs
        capability = getattr(current_device(), "compute_capability", None)
        description = repr((version(), capability, body.func.__module__, body.args, grid, shapes, scratch))
        launch = _Launch(hashlib.sha256(description.encode()).hexdigest(), function, tuple(outputs.values()))
        return dict(zip(outputs, _launch_p.bind(*inputs.values(), launch=launch), strict=True))


def _is_on() -> bool:
    """As with compiled programs, nothing is written unless JAX has been given a cache."""
    return bool(jax.config.values["jax_compilation_cache_dir"] and jax.config.values["jax_enable_compilation_cache"])


def _module(launch: _Launch, arguments: list[ShapeDtypeStruct]) -> ir.Module:
    """The lowered launch, as a module of its own."""
    path = cache_directory() / "kernels" / f"{launch.key}.mlirbc"
    if _is_on():
        with contextlib.suppress(OSError, ir.MLIRError):
            if (module := ir.Module.parse(path.read_bytes())).body.operations:
                return module
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        lowered = jax.jit(launch.function).trace(*arguments).lower(lowering_platforms=("cuda",))
    bytecode = mlir.module_to_bytecode(lowered.compiler_ir("stablehlo"))
    if _is_on():
        # A cache that is full or read-only costs only time.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_bytes(bytecode)
    return ir.Module.parse(bytecode)


def _lower(context: Any, *operands: Any, launch: _Launch) -> Any:
    module = _module(launch, [ShapeDtypeStruct(x.shape, x.dtype) for x in context.avals_in])
    result_types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in launch.results]
    outer = context.module_context
    name = mlir.merge_mlir_modules(outer.module, "launch", module, dst_symtab=outer.symbol_table)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), operands).results


def _result_types(*operands: Any, launch: _Launch) -> list[Any]:
    # An operand's type says what mesh the launch is in.
    sharding = operands[0].sharding.update(spec=jax.sharding.PartitionSpec())
    return [jax.core.ShapedArray(x.shape, x.dtype, sharding=sharding) for x in launch.results]


_launch_p = Primitive("kernel_launch")
_launch_p.multiple_results = True
_launch_p.def_impl(lambda *operands, launch: launch.function(*operands))
_launch_p.def_abstract_eval(_result_types)
mlir.register_lowering(_launch_p, _lower, platform="cuda")
