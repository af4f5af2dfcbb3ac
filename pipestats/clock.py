"""The clocks that measuring reads."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

now = time.perf_counter  # All of a host's processes share this clock.
cpu_now = time.thread_time
process_cpu_now = time.process_time
EPOCH = time.time() - now()  # It is fixed, so setting the system's clock changes no interval.
# On Windows the CPU clock advances every 15.6 ms, so it can't tell what one call spent.
CPU_CLOCK_IS_FINE = len({cpu_now() for _ in range(200)}) > 2

_libc: Any = None
if sys.platform == "linux":
    with contextlib.suppress(ImportError, OSError):  # not every Python has ctypes, or is dynamic
        import ctypes

        # Unlike `os`, its calls keep the GIL, which can take 5 ms to get back.
        _libc, _Line = ctypes.PyDLL(None), ctypes.c_char * 96


def starved_seconds() -> float | None:
    """How long this thread has been ready to run without a core, where the kernel tells."""
    if _libc is None:
        return None
    # Opened and closed from within C loops, so that no signal handler's error comes between.
    opened: list[int] = []
    closing, line = map(_libc.close, opened), _Line()
    try:
        opened += map(_libc.open, [b"/proc/thread-self/schedstat"], [os.O_CLOEXEC])
        _libc.read(opened[0], line, 95)
    finally:
        _ = [*closing]
    fields = line.value.split()
    return int(fields[1]) / 1e9 if len(fields) == 3 else None
