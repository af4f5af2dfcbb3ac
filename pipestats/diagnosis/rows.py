"""The report's table: each stage under the one that it feeds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import by_tag, elements
from pipestats.diagnosis.speed.loop import Loop
from pipestats.stats import Kind, Lane, Snapshot
from pipestats.stats.histogram import NANO


@dataclass(frozen=True)
class StageRow:
    tag: str
    feeds: str | None = None  # the stage above it in the tree
    depth: int = 0
    where: str = ""
    elements_in: int | None = None  # from the stages that feed it; None for a source
    elements: int = 0
    elements_per_second: float | None = None
    self_seconds_per_element: float | None = None
    cpu_share: float | None = None  # near 1 it computes; near 0 it waits, or wants the GIL
    share: float | None = None  # of the loop's wait, where the loop is input-bound
    rows_in: int | None = None  # None also where a stage that feeds it feeds others too
    rows: int | None = 0  # None where other ranks or hosts run it too, since rows have one total


def rows(
    snapshot: Snapshot, graph: Graph, loop: Loop, shares: Mapping[str, float]
) -> list[StageRow]:
    found: dict[str, StageRow] = {}
    stages = by_tag(graph.lanes)
    fed = {id(lane) for lanes in stages.values() for lane in graph.producers(lanes)}
    others = [lane for lane in graph.lanes if id(lane) not in fed and lane.tag != graph.root]
    starts = [*by_tag(graph.inputs).values(), *by_tag(others).values(), *stages.values()]
    loop_seconds = _loop_seconds(loop) / figures.at_once(graph.roots)
    # A sibling with more elements than the loop has steps may have run outside the loop too.
    in_body = [lane for lane in graph.siblings if elements(stages[lane.tag]) <= loop.elements]
    for start in starts:
        # The loop's stages get rates over the loop's time, and other trees over their own.
        in_loop = any(start[0] is lane for lane in graph.inputs + in_body)
        seconds = loop_seconds if in_loop else figures.active(start) / NANO
        pending: list[tuple[list[Lane], str | None, int, float]] = [(start, None, 0, seconds)]
        while pending:
            lanes, consumer, depth, seconds = pending.pop()
            tag = lanes[0].tag
            if tag in found:
                continue
            producers = graph.producers(lanes)
            everywhere = stages[tag]
            if seconds and any(pool.outermost[0].tag == tag for pool in graph.pools):
                # Workers run ahead of a short loop, but no faster than they can.
                seconds = max(seconds, *(figures.steady_busy(lane) / NANO for lane in lanes))
            inputs = _inputs(graph.producers(everywhere))
            found[tag] = StageRow(
                tag,
                consumer,
                depth,
                figures.where(everywhere),
                elements(inputs) if inputs else None,
                elements(everywhere),
                elements(lanes) / seconds if seconds else None,
                figures.self_per_element(everywhere),
                figures.cpu_share(everywhere),
                shares.get(tag),
                _rows(snapshot, inputs),
                snapshot[tag].rows if len({a.host for a in snapshot[tag].lanes}) < 2 else None,
            )
            ordered = by_tag(sorted(producers, key=lambda lane: -lane.first)).values()
            pending += [(producer, tag, depth + 1, seconds) for producer in ordered]
    return [*found.values(), *(_elsewhere(snapshot, tag) for tag in snapshot if tag not in found)]


def _elsewhere(snapshot: Snapshot, tag: str) -> StageRow:
    """A stage that only other ranks or hosts have run, or none."""
    lanes = list(snapshot[tag].lanes)
    return StageRow(
        tag,
        where=figures.where(lanes),
        elements=elements(lanes),
        self_seconds_per_element=figures.self_per_element(lanes),
        cpu_share=figures.cpu_share(lanes),
        rows=snapshot[tag].rows,
    )


def _loop_seconds(loop: Loop) -> float:
    """How long all the elements would have taken at the steady pace, in one thread."""
    if loop.steps < 1:
        return 0.0
    return loop.steady * loop.elements / loop.steps / NANO


def _inputs(producers: list[Lane]) -> list[Lane]:
    """The lanes whose elements go into a stage."""
    sources = [lane for lane in producers if lane.kind.makes_data and lane.kind != Kind.CALL]
    # Functions that are applied in turn all see the same elements.
    functions = by_tag(lane for lane in producers if lane.kind == Kind.CALL)
    return sources or max(functions.values(), key=elements, default=[])


def _rows(snapshot: Snapshot, inputs: list[Lane]) -> int | None:
    """Rows are counted by stage, so they are known only where all of a stage's elements came."""
    stages = [snapshot[tag] for tag in by_tag(inputs)]
    whole = stages and sum(stage.elements for stage in stages) == elements(inputs)
    return sum(stage.rows for stage in stages) if whole else None
