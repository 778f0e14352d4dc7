"""Times work on a device."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


class Contender(NamedTuple):
    """One system, ready to be timed.

    Attributes:
        call: Starts the work once.
        wait: Given the last result of `call`, returns when the device has finished.
        compile_seconds: Tracing and compiling, or capturing a graph; None for a system that does neither.
        peak_bytes: Arguments, results and temporaries of one call; None where the system cannot tell.
    """

    call: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    compile_seconds: float | None = None
    peak_bytes: int | None = None


def seconds_per_call(contender: Contender, calls: int = 1) -> float:
    """The mean over `calls` calls in a row, with one wait at the end."""
    start = time.perf_counter()
    for _ in range(calls):
        result = contender.call()
    contender.wait(result)
    return (time.perf_counter() - start) / calls


def median_ms(contenders: Mapping[Any, Contender], repeats: int = 7, sample_seconds: float = 0.02) -> dict[Any, float]:
    """Milliseconds a call, after one call to warm up.

    The contenders take turns, so that a change in the machine's load falls on all of them alike. Quick ones are
    called several times a sample, so that waiting for the device is a small share of it. They also run untimed just
    before each, since the system before them leaves its data in the caches, and its threads spinning.
    """
    for contender in contenders.values():
        seconds_per_call(contender)
    calls = dict.fromkeys(contenders, 1)
    samples: dict[Any, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            if calls[name] > 1:
                seconds_per_call(contender, calls[name])
            samples[name].append(seconds_per_call(contender, calls[name]))
            calls[name] = math.ceil(sample_seconds / min(samples[name]))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}
