"""Times rival pieces of work side by side: interleaved, and the best of several rounds."""

import ctypes
import platform
import time
from collections.abc import Callable, Iterable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_memory() -> None:
    """Have glibc keep freed memory, in this process and in those that it forks.

    Left to itself, it gives each batch's memory back in some processes and keeps it in others. The
    page faults can slow an image loader by half, with or without pipestats.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)


def best(rivals: dict[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Each rival's least time in seconds."""
    times = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, work in rivals.items():
            start = time.perf_counter()
            work()
            times[name] = min(times[name], time.perf_counter() - start)
    return times


def show(rows: list[tuple[str, float, float]]) -> None:
    """Print (work, ratio, target) rows."""
    for work, ratio, target in rows:
        verdict = "met" if ratio <= target else "MISSED"
        print(f"{work:<66} {ratio:6.3f}  target {target:<5} {verdict}", flush=True)


def show_shares(targets: Iterable[tuple[str, list[bool], float]]) -> None:
    """Print how many of each kind of result are good, against the share that should be."""
    targets = [target for target in targets if target[1]]
    if not targets:
        raise SystemExit("No case has all of these words in its name.")
    for name, results, target in targets:
        met = "met" if sum(results) >= target * len(results) else "MISSED"
        print(f"{name}: {sum(results)} of {len(results)}, target {target:.0%}: {met}")
