"""Times rival pieces of work side by side: interleaved, and the best of several rounds."""

import time
from collections.abc import Callable, Iterable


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
