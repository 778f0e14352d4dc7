"""Asks the CUDA driver what JAX does not report."""

import ctypes
import functools
import os

_MPS_ENABLED = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which drivers know since CUDA 12.3.
_DEFAULT_PIPES = "/tmp/nvidia-mps"


def under_mps(ordinal: int) -> bool:
    """Whether this process shares a device with others through MPS, which needs no environment variable."""
    enabled = _attribute(_MPS_ENABLED, ordinal)
    if enabled is None:
        # An older driver cannot tell. A program finds the daemon of MPS through this pipe.
        return os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", _DEFAULT_PIPES), "control"))
    return bool(enabled)


@functools.cache
def _attribute(number: int, ordinal: int) -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, value = ctypes.c_int(), ctypes.c_int()
    # Each call returns 0 on success.
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
    )
    return None if failed else value.value
