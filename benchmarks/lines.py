"""How true each line's share is, and what timing lines costs. It needs only numpy.

The truth is each kind of work timed by itself, in the same run and with no tracing. Run it on each
Python, since 3.12 changed how lines are timed.
"""

import hashlib
import random
import statistics
import sys
import time
from functools import partial

from harness import best, show

import pipestats as ps

POINTS = 5 if sys.version_info >= (3, 12) else 10
CALLS, RUNS, EACH = 400, 3, 1e-3
NUMBERS = [random.Random(number).random() for number in range(200_000)]
BYTES = bytes(2**24)


def add(total, number):
    return total + number


def python_callee(turns):
    total = 0
    for number in range(turns):
        total = add(total, number)
    return total


def inline_loop(turns):
    total = 0
    for number in range(turns):
        total += number
    return total


def sized(work, size):
    """The size at which the work takes about a millisecond."""
    for _ in range(4):
        size = int(size * (EACH / best({"": partial(work, size)}, 5)[""]) ** 0.8)
    return size


TURNS, INLINE = sized(python_callee, 10_000), sized(inline_loop, 20_000)
UNSORTED = NUMBERS[: sized(lambda size: sorted(NUMBERS[:size]), 8000)]
HASHED = BYTES[: sized(lambda size: hashlib.sha256(memoryview(BYTES)[:size]), 500_000)]
BASE = sized(lambda size: size**size, 4000)


def five_kinds(index):
    python_callee(TURNS)
    sorted(UNSORTED)
    hashlib.sha256(HASHED)
    power = BASE**BASE
    index += 1
    time.sleep(EACH)
    return index, power > 0


def with_inline_loop(index):
    sorted(UNSORTED)
    total = 0
    for number in range(INLINE):
        total += number
    power = BASE**BASE
    python_callee(TURNS)
    return total, power > 0


KINDS = {  # Each kind of work, and the words that its lines' source holds.
    "Python callee": (lambda: python_callee(TURNS), ("(TURNS)", "(turns)", "add(", "total + n")),
    "C, holds the GIL": (lambda: sorted(UNSORTED), ("sorted",)),
    "C, releases it": (lambda: hashlib.sha256(HASHED), ("sha256",)),
    "a ** a": (lambda: BASE**BASE, ("**",)),
    "the cheap line": (lambda: None, ("index += 1",)),
    "sleep": (lambda: time.sleep(EACH), ("sleep",)),
    "inline loop": (lambda: inline_loop(INLINE), ("(INLINE)", "total += number")),
}
CASES = {
    five_kinds: list(KINDS)[:6],
    with_inline_loop: ["C, holds the GIL", "inline loop", "a ** a", "Python callee"],
}


def errors(function, kinds):
    """The largest error of a share in points, and the stage's mean latency over a plain one's."""
    agg, truth = ps.InMemoryAggregator(), {kind: [] for kind in kinds}
    timed = ps.stage(function, "timed", aggregator=agg, lines=True)
    plain = ps.stage(function, "plain", aggregator=agg)
    for index in range(CALLS):
        timed(index), plain(index)
        for kind in kinds if index % 4 == 0 else ():
            truth[kind].append(best({kind: KINDS[kind][0]}, 1)[kind])
    snapshot, found = agg.snapshot(), ps.report(agg).lines
    # A low quantile leaves out the waits for a core, which fall by chance.
    truth = {kind: statistics.quantiles(times, n=20)[1] for kind, times in truth.items()}
    worst, cells = 0.0, []
    for kind in kinds:
        share = sum(a.share for a in found if any(word in a.source for word in KINDS[kind][1]))
        true = truth[kind] / sum(truth.values())
        worst = max(worst, abs(share - true) * 100)
        cells.append(f"{kind} {share:.0%} ({true:.0%})")
    print("  " + ", ".join(cells))
    return worst, snapshot["timed"].latency_seconds.mean / snapshot["plain"].latency_seconds.mean


def cost(function, seconds=3):
    """The share of the time that measuring takes with lines: in all, and after the first calls."""
    agg = ps.InMemoryAggregator()
    timed, marks = ps.stage(function, function.__name__, aggregator=agg, lines=True), []
    for _ in range(2):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            timed(0)
        marks.append(agg.snapshot()[function.__name__].lanes[0].measuring_ns / 1e9)
    return marks[0], (marks[1] - marks[0]) / seconds


if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}. The truth is in brackets.")
    for function, kinds in CASES.items():
        name = function.__name__
        points, skews = zip(*(errors(function, kinds) for _ in range(RUNS)), strict=True)
        first, later = cost(function)
        print(f"  Measuring took {first * 1e3:.0f} ms in the first 3 s.")
        show(
            [
                (f"{name}: the worst share's error in points", max(points), POINTS),
                (f"{name}: mean latency with lines / without", statistics.median(skews), 1.02),
                (f"{name}: percent of the time that measuring takes later", later * 100, 1),
            ]
        )
