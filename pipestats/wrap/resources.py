"""Reads a worker process's memory and threads from Linux's /proc, now and then, with no thread."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipestats import process
from pipestats.clock import EPOCH, cpu_now, now
from pipestats.stats import Kind
from pipestats.stats.histogram import NANO
from pipestats.stats.resources import Life, Reading, Resources
from pipestats.wrap.probe import Probe

_FIRST_GAP, _LEAST_GAP = 0.1, 0.25  # seconds before the first reading, and between readings
_GAP_SHARE = 1 / 16  # The gap grows with the worker's age.
_BUDGET = 0.005  # Readings may take this share of the time, and so may walks of the pages.
_EARLY, _EARLY_BUDGET = 2, 0.02  # Shuffled reads copy most pages soon, so two walks come sooner.
_WORTH_A_WALK = 16 << 20  # bytes that may have been copied since the last one
_LEAST_CHANGE, _MOST_IDLE = 2 << 20, 3  # The gap between walks doubles so many times at most.
_MOST_READINGS = 24
_WORK = (Kind.ITEM, Kind.ITERATOR, Kind.CALL)  # A process that only reads a loader is no worker.


@dataclass
class _Process:
    due: float = 0.0
    is_warming: bool = False
    probe: Probe | None = None  # The first stage to ask gets all the readings.
    readings: list[Reading] = field(default_factory=list)
    walk_due: float = 0.0
    walks: int = 0
    idle_walks: int = 0  # the latest walks in a row that found nothing copied
    shared: int = 0  # These three are as of the last walk.
    allocated: int = 0
    faults: int = 0


_own = _Process()


@process.after_fork
def _forget() -> None:
    global _own
    _own = _Process()


def warming(is_warming: bool) -> None:
    """What a worker takes for its first batch, such as a shuffle buffer, is no growth."""
    _own.is_warming = is_warming


def leave_out() -> None:
    """Take no readings in this process, whose memory holds more than its stages use."""
    _own.due = float("inf")


def sample(probe: Probe) -> float:
    """Take a reading if one is due. It returns the seconds that this took."""
    own, start = _own, now()
    if start < own.due or own.is_warming or process.is_bootstrapping():
        return 0.0
    if not probe.handles or probe.kind not in _WORK:
        return 0.0
    own.due = float("inf")  # It stays so in the main process, and after any failure.
    if process.is_main_process():
        return 0.0
    if own.probe is None:  # A worker that lives for a moment costs nothing.
        own.probe, own.due = probe, start + _FIRST_GAP
        return 0.0
    with contextlib.suppress(OSError, LookupError, ValueError):
        allocated, mallinfo = _allocated(), _mallinfo()
        if start >= own.walk_due:
            _walk_pages(own, start, allocated)
        cpu = cpu_now()
        heap = mallinfo()
        reading = Reading(
            start + EPOCH, allocated, own.shared, heap.free if heap else 0, *_threads()
        )
        readings = own.readings = _thinned([*own.readings, reading])
        for handle in own.probe.handles:
            handle.add(Resources((Life(process.process_name(), tuple(readings)),)))
        age = readings[-1].time - readings[0].time
        own.due = start + max(_LEAST_GAP, age * _GAP_SHARE, (cpu_now() - cpu) / _BUDGET)
    return now() - start


def _thinned(readings: list[Reading]) -> list[Reading]:
    """The first and the latest stay, and the rest are spread evenly."""
    if len(readings) > _MOST_READINGS:
        inner = range(1, len(readings) - 1)
        del readings[min(inner, key=lambda n: readings[n + 1].time - readings[n - 1].time)]
    return readings


def _allocated() -> int:
    _, resident, of_files, *_ = map(int, process.read_text("/proc/self/statm").split())
    return (resident - of_files) * mmap.PAGESIZE


def _threads() -> tuple[float, float, int]:
    pythons = {str(thread.native_id) for thread in threading.enumerate()} | {str(os.getpid())}
    python: list[int] = []
    native: list[int] = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # The thread may have ended.
            ran, waited, _ = process.read_text(f"/proc/self/task/{task}/schedstat").split()
            (python if task in pythons else native).append(int(ran) + int(waited))
    return sum(python) / NANO, sum(native) / NANO, len(native)


def _walk_pages(own: _Process, start: float, allocated: int) -> None:
    """Find what is still shared, which takes the kernel 10 ms or more."""
    # Copying a page takes a fault, and allocates nothing.
    faults = int(process.read_text("/proc/self/stat").rpartition(")")[2].split()[7])
    if not own.readings:
        own.faults, own.allocated = faults, allocated
    # The first walk is also wanted for growth, which is judged against the private memory.
    grown = allocated - own.allocated if own.walks else 0
    if (faults - own.faults) * mmap.PAGESIZE - grown < _WORTH_A_WALK:
        return
    cpu, before = cpu_now(), own.shared
    with contextlib.suppress(OSError):  # Old kernels and sandboxes lack the file.
        words = process.read_text("/proc/self/smaps_rollup").split()
        own.shared = 1024 * int(words[words.index("Shared_Dirty:") + 1])
    if not own.walks:
        own.readings = [one._replace(shared_bytes=own.shared) for one in own.readings]
    # Buffers that come and go take faults too, so a walk that finds no change puts the next off.
    is_idle = own.walks and abs(own.shared - before) < _LEAST_CHANGE
    own.idle_walks = min(own.idle_walks + 1, _MOST_IDLE) if is_idle else 0
    own.walks, own.faults, own.allocated = own.walks + 1, faults, allocated
    budget = _BUDGET if own.walks > _EARLY or is_idle else _EARLY_BUDGET
    own.walk_due = start + (cpu_now() - cpu) / budget * 2**own.idle_walks


@functools.cache
def _mallinfo() -> Callable[[], Any]:
    """glibc's figures for its heap, from version 2.33."""
    import ctypes

    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks free keepcost"
    fields = [(name, ctypes.c_size_t) for name in names.split()]
    function: Any = getattr(ctypes.CDLL(None), "mallinfo2", lambda: None)
    function.restype = type("Heap", (ctypes.Structure,), {"_fields_": fields})
    return function  # type: ignore[no-any-return]
