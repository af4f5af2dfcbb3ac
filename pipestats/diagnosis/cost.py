"""What measuring cost, and what to change where that is much."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.speed.loop import Loop
from pipestats.stats import Lane, Snapshot, StageStats, text
from pipestats.stats.histogram import NANO
from pipestats.stats.signs import Signs

OPENING = "Measuring cost about"  # The advice from this sentence on is the report's small print.
REMEDY = "It cost most in"
_MUCH = 0.05  # Above this share of the loop's time, the report says what to change.
_LEAST_NS = 20e6  # A smaller cost is mostly that of setting up, which no option changes.
_QUICK_SECONDS = 200e-6  # Beside a slower element, timing it costs under the share above.
_COSTLY_ELEMENT_NS = 10e3  # Timing and recording an element takes less than this.


def sentences(snapshot: Snapshot, graph: Graph, loop: Loop) -> Iterator[str]:
    spent = sum(lane.measuring_ns for lane in graph.lanes)
    sentence = f"{OPENING} {text.duration(spent / NANO)}"
    if loop.steps < 1 or not loop.total:
        yield sentence + "."
        return
    # The loop's figures leave out its outermost stages' measuring, and include the rest.
    whole = loop.total + sum(lane.measuring_ns for lane in graph.inputs)
    share = min(_delays(graph, loop, lambda lane: lane.measuring_ns).total() / whole, 1.0)
    yield f"{sentence}, and {share:.1%} of the loop's time."
    delays = _delays(graph, loop, _recurring)
    if delays.total() > max(_MUCH * whole, _LEAST_NS):
        tag = delays.most_common(1)[0][0]
        remedy = _remedy(snapshot[tag])
        yield f"{REMEDY} {text.quoted(tag)}{f', {remedy}' if remedy else ''}."


def _recurring(lane: Lane) -> int:
    """The costliest call is left out, since it set things up or met a garbage collection."""
    # Timing lines costs most at first, and then keeps to its budget.
    return max(lane.measuring_ns - lane.measuring_peak_ns - lane.tracing_ns, 0)


def _delays(graph: Graph, loop: Loop, cost: Callable[[Lane], int]) -> Counter[str]:
    """For each stage, the nanoseconds by which its measuring held the loop up."""
    delays: Counter[str] = Counter()

    def add(lanes: list[Lane], weight: float) -> None:
        for lane in lanes:
            delays[lane.tag] += int(cost(lane) * weight)

    add(graph.chain(graph.inputs + graph.siblings), 1)
    waited = (loop.wait + loop.startup) / loop.threads
    for pool in graph.pools:
        lanes = graph.chain(pool.outermost)
        each = sum(map(cost, lanes)) / len(pool.workers)
        # Workers measure side by side, and delay the loop by no more than it waited.
        if pool.consumer and each:
            add(lanes, min(each, waited) / each / len(pool.workers) * loop.threads)
    return delays


def _remedy(stage: StageStats) -> str | None:
    each = sum(map(_recurring, stage.lanes)) / max(stage.elements, 1)
    sizing = 'give it size="sampled", which under `pipestats run` means leaving out --exact'
    sizes_all = stage.size_bytes.count and not stage.budgeted and each > _COSTLY_ELEMENT_NS
    if stage.section(Signs).elements:
        checking = "leave out fields= and expect=, or --check under `pipestats run`"
        return f"whose fields are checked: {checking}"
    if stage.scans:
        scanning = 'give it on_nonfinite="off", which under `pipestats run` means leaving out --nan'
        return f"which is scanned: {scanning}"
    if sizes_all:
        return f"which takes {text.duration(each / NANO)} to size an element: {sizing}"
    if stage.latency_seconds.sum < _QUICK_SECONDS * stage.elements:
        return "whose elements are very quick: wrap only their batches, with watch() and size=None"
    return None
