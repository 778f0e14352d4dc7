"""Process-wide set-up that makes compiled programs start and run faster."""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gru_research.core.errors import UserError
from gru_research.core.files import cache_directory

_log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
# Compiler options, which only a GPU heeds. There, trying Triton for each product makes compiling slower, and a training
# step no faster than with cuBLAS.
NO_TRITON: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
# For a program that runs too seldom to repay any tuning, which is most of the time that compiling takes on a GPU.
UNTUNED: dict[str, Any] = NO_TRITON | {"xla_gpu_autotune_level": 0}


def _keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back to the kernel. It works best before JAX starts its threads.

    XLA on a CPU allocates its temporaries anew for every call, and faulting fresh pages in can take a third of a step.
    With an accelerator there is nothing to gain, and one arena would make compiling threads wait for each other.
    """
    # Asking JAX would open the device.
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu"))) and os.getenv("JAX_PLATFORMS") != "cpu"
    if platform.libc_ver()[0] == "glibc" and not accelerated:
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


@functools.cache
def prepare_process() -> None:
    """Tunes the allocator, and turns on JAX's persistent compilation cache unless the user has chosen its folder.

    Both last as long as the process. So only a process of our own calls this, first thing: the command line, a sweep's
    worker, a Slurm task or a benchmark. The library never does.
    """
    _keep_freed_memory()
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.reset_cache()
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        warnings.showwarning = functools.partial(_mend_cache, warnings.showwarning)


def leave_accelerators_to_workers() -> None:
    """Keeps this process on the CPU, so that tracing a user's code takes no device from its children."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def _mend_cache(show: Callable[..., None], message: Warning | str, *where: Any) -> None:
    """JAX warns of a damaged entry, as a kill can leave one, but never replaces it. So it is removed here."""
    damaged = re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", str(message))
    if not damaged:
        return show(message, *where)
    _log.warning(f"The cached program {damaged[1]} is damaged, and will be compiled again.")
    for entry in (cache_directory() / "compiled").glob(f"{damaged[1]}-*"):
        with contextlib.suppress(OSError):
            entry.unlink()


@contextlib.contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Reports a device or host that runs out of memory as a `UserError` with `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(
            s in str(error) for s in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise
        raise UserError(f"Out of memory ({str(error).partition(chr(10))[0]}). {advice}") from error
