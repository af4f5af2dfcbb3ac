"""The loop's time, split into its steps, its passes' edges and the rest. In nanoseconds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pipestats.diagnosis import corrections
from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph, Pool, by_host, dataless_stages
from pipestats.diagnosis.lanes import by_owner, by_tag, elements, steady_busy, steady_self
from pipestats.stats import Kind, Lane, Snapshot
from pipestats.stats.histogram import NANO

_COSTLY_NS = 100e3  # for each element


class Times(defaultdict[Any, float]):
    """Time by tag."""

    def __init__(self, *given: Any) -> None:
        super().__init__(float, *given)

    @property
    def total(self) -> float:
        return sum(self.values())

    @property
    def largest(self) -> Any:
        return max(self, key=self.__getitem__, default=None)

    def add(self, other: Times, weight: float = 1.0) -> Times:
        for tag, time in other.items():
            self[tag] += time * weight
        return self


@dataclass(frozen=True)
class Loop:
    """The root's consumer. Its times are sums over its threads."""

    wait: float  # between the elements of a pass
    work: float
    startup: float  # before each pass's first element
    closing: float  # after its last one
    filling: Times  # the part of `startup` that reads ahead, as a shuffle buffer does
    outside: float  # in other loops, and between passes
    steps: int
    passes: int
    threads: int
    measuring: float  # It is part of `outside`.
    checking: float  # It is part of `measuring`.

    @classmethod
    def of(cls, graph: Graph) -> Loop:
        roots, others = graph.roots, graph.inputs[len(graph.roots) :]
        work = sum(lane.gap_ns for lane in roots) - sum(lane.covered_ns for lane in others)
        spans = graph.chain(lane for lane in graph.siblings if lane.kind == Kind.SPAN)
        measuring = sum(lane.measuring_ns for lane in graph.inputs + spans)
        work = max(work - measuring, 0)
        passes, owners = figures.passes(roots), {lane.owner for lane in roots}
        threads = by_owner(a for a in graph.lanes if a.owner in owners and a.elements)
        # A window that lies within one pass holds no time outside the loop.
        whole = sum(map(figures.extent, threads)) * NANO if passes else 0.0
        # A buffer that is filled once and never drained is start-up like any other.
        drains = passes > len(owners) or any(lane.closing_ns for lane in roots)
        return cls(
            sum(map(steady_busy, graph.inputs)),
            work,
            sum(lane.startup_ns for lane in graph.inputs),
            sum(lane.closing_ns for lane in graph.inputs),
            _filling(graph, graph.inputs, ()) if drains else Times(),
            max(whole - work - sum(lane.covered_ns for lane in graph.inputs), 0.0),
            elements(roots) - passes,
            passes,
            len(owners) or 1,
            measuring,
            checking(graph.inputs + spans),
        )

    @property
    def elements(self) -> int:
        """`steps` leaves out the first element of each pass."""
        return self.steps + self.passes

    @property
    def steady(self) -> float:
        return self.wait + self.work

    @property
    def total(self) -> float:
        return self.steady + self.startup + self.closing

    @property
    def whole(self) -> float:
        """The run that a user would time."""
        return self.total + self.outside

    @property
    def overhead(self) -> float:
        """The start-up that makes no later element quicker."""
        return max(self.startup - self.filling.total, 0.0)

    @property
    def wait_fraction(self) -> float:
        wait = self.wait + self.filling.total
        return wait / (wait + self.work) if wait else 0.0


def checking(lanes: list[Lane]) -> float:
    """The measuring that was so costly that it was timed, as scans and fields are."""
    return sum(a.measuring_ns for a in lanes if a.measuring_ns > a.elements * _COSTLY_NS)


def slowest_loop(snapshot: Snapshot, root: str | None) -> tuple[Graph, Loop, dict[str, Loop]]:
    """Hosts that wait for each other run at the pace of the one that waits most for its data.

    The last value has each host's loop.
    """
    lanes = [corrections.in_window(lane, snapshot.start) for lane in snapshot.lanes]
    graphs = by_host(lanes, root, dataless_stages(snapshot)) or {"": Graph([], root)}
    # Beside ranks, a process without one only prepares or launches.
    ranked = {h: g for h, g in graphs.items() if g.roots and g.roots[0].owner.rank is not None}
    graphs = ranked or graphs
    loops = {host: Loop.of(graph) for host, graph in graphs.items()}
    host = max(loops, key=lambda host: loops[host].wait_fraction)
    return graphs[host], loops[host], loops


def edges(graph: Graph, outermost: list[Lane], path: tuple[Pool, ...] = ()) -> Times:
    """Whose time these lanes' start-up and closing are."""
    found = Times()
    for tag, lanes in by_tag(graph.chain(outermost)).items():
        found[tag] += sum(figures.own(lane) - steady_self(lane) for lane in lanes)
        leads = [_lead(graph, p, lanes, path) for p in graph.pools_behind(tag) if p not in path]
        lead = _within(leads, lanes)
        found.add(lead)[tag] -= lead.total
    return found


def _lead(graph: Graph, pool: Pool, consumers: list[Lane], path: tuple[Pool, ...]) -> Times:
    """What one worker does before its consumer has the first element of each pass."""
    lead = Times().add(edges(graph, pool.outermost, (*path, pool)), 1 / len(pool.workers))
    firsts = figures.passes(consumers) / max(elements(consumers), 1)
    for tag, lanes in by_tag(graph.chain(pool.outermost)).items():
        if not graph.pools_behind(tag):
            lead[tag] = max(lead[tag], sum(map(figures.own, lanes)) * firsts)
    return lead


def _filling(graph: Graph, outermost: list[Lane], path: tuple[Pool, ...]) -> Times:
    """The usual time of the elements that each stage makes in start-up, beyond its first."""
    found, passes = Times(), max(figures.passes(lanes) for lanes in by_tag(outermost).values())
    for tag, lanes in by_tag(graph.chain(outermost)).items():
        if (ahead := sum(lane.startup_elements for lane in lanes) - passes) > 0:
            usual = ahead * (figures.self_per_element(lanes) or 0.0) * NANO
            found[tag] += min(usual, sum(lane.startup_self_ns for lane in lanes))
        elif pools := [pool for pool in graph.pools_behind(tag) if pool not in path]:
            behind = [
                Times().add(_filling(graph, pool.outermost, (*path, pool)), 1 / len(pool.workers))
                for pool in pools
            ]
            found.add(_within(behind, lanes))
    return found


def _within(pools: list[Times], consumers: list[Lane]) -> Times:
    """The slowest pool's time, as far as its consumer waited for it in start-up."""
    slowest = max(pools, key=lambda times: times.total, default=Times())
    waited = sum(lane.startup_self_ns for lane in consumers)
    return Times().add(slowest, min(waited / slowest.total, 1.0)) if slowest.total else Times()
