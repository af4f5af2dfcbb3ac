"""From a snapshot to a report."""

from __future__ import annotations

import re

from pipestats.diagnosis import absences, cost, descriptions, origin, services, stalls
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.problems import data, problems
from pipestats.diagnosis.problems.batches import last_batch
from pipestats.diagnosis.problems.data import padding
from pipestats.diagnosis.report import Report
from pipestats.diagnosis.rows import rows
from pipestats.diagnosis.speed import advice, remedies
from pipestats.diagnosis.speed.consumers import with_backlog
from pipestats.diagnosis.speed.loop import Loop, slowest_loop
from pipestats.diagnosis.speed.pace import Pace, pace_of, too_short
from pipestats.stats import InFlight, Role, Snapshot
from pipestats.stats.histogram import NANO
from pipestats.stats.text import count, quoted

_LEAST_BEFORE = 0.01  # A loop that ran for fewer seconds before its stall shows nothing of speed.
_LONG_WAIT = 1.0  # A loop that has waited this many seconds is held up by a dead worker.


def diagnose(
    snapshot: Snapshot, root: str | None = None, stall_after: float | None = None
) -> Report:
    """The report on a snapshot, a window or a saved file."""
    snapshot = descriptions.without_unused(snapshot)
    if root is not None and root not in snapshot:
        tags = ", ".join(map(quoted, snapshot)) or "there are none"
        raise ValueError(f"root must be one of the snapshot's tags ({tags}), not {root!r}")
    graph, loop, loops = _loop_of(snapshot, root)
    wrong = problems(snapshot)
    short = too_short(snapshot, graph, loop)
    pace = with_backlog(snapshot, graph.root, short or pace_of(snapshot, graph, loop))
    if any(one.kind == "duplicates" for one in wrong):  # More workers would repeat more.
        pace.advice = list(filter(None, map(remedies.without_workers, pace.advice)))
    if straggler := advice.straggling_host(loops):
        pace.straggler = straggler[0]
        pace.advice.insert(0, straggler[1])
    causes = stalls.reported(snapshot, stall_after)
    found = tuple(map(stalls.Stall.of, causes))
    current = next((call for call in causes if _holds_up(call, snapshot, graph)), None)
    others = (str(stalls.Stall.of(call)) for call in causes if call is not current)
    sentences = [f"{re.sub('^the ', 'The ', one)}." for one in others]
    if current:
        stall = str(stalls.Stall.of(current))
        if path := services.queue_of(snapshot, graph.root):
            waiting = count(round(services.readings(snapshot, path[0])[-1][1]))
            # The work that piles up during a stall would give a wrong verdict on the time before.
            pace = Pace("stalled", stall, [f"The backlog of {quoted(path[0])} is {waiting}."])
        elif pace.verdict != "unknown" and loop.total >= _LEAST_BEFORE * NANO:
            sentences.append(f"Until then it was {pace.verdict}: {pace.headline}.")
        else:
            pace.advice = []
        pace.verdict, pace.headline = "stalled", stall
    if not causes:
        sentences += absences.deaths(snapshot)
    sentences += filter(None, dict.fromkeys(stalls.queue_hint(snapshot, call) for call in causes))
    if pace.max_speedup:
        sentences += advice.afterwards(snapshot, graph, loop)
    sentences += pace.advice
    if finding := origin.nonfinite_origin(snapshot):
        sentences += origin.sentences(snapshot, finding)
    sentences += advice.other_loops(graph, loop)
    sentences += padding.sentences(snapshot, graph.root)
    sentences += data.sentences(snapshot)
    sentences += advice.buffers(snapshot)
    sentences += advice.unseen(snapshot)
    if graph.lanes:  # Too few elements give no advice on measuring either.
        sentences += list(cost.sentences(snapshot, graph, loop))[: 1 if short else None]
    sentences += advice.hosts(loops)
    sentences += descriptions.sentences(snapshot, graph)
    return Report(
        root=graph.root,
        verdict=pace.verdict,
        bottleneck=pace.bottleneck,
        wait_fraction=pace.wait_fraction,
        max_speedup=pace.max_speedup,
        nonfinite_origin=finding,
        stalls=found,
        straggler=pace.straggler,
        startup_seconds=loop.startup / loop.passes / NANO if loop.passes else None,
        measuring_seconds=sum(lane.measuring_ns for lane in snapshot.lanes) / NANO,
        headline=pace.headline,
        stages=tuple(rows(snapshot, graph, loop, pace.shares)),
        advice=tuple(sentences),
        snapshot=snapshot,
        problems=wrong,
        last_batch=last_batch(snapshot, graph.roots),
        loop_bottleneck=pace.loop_bottleneck,
    )


def speed_of(snapshot: Snapshot, root: str | None) -> tuple[str | None, Pace]:
    """A report's root and its verdict without stalls, in a part of the time that a report takes."""
    snapshot = descriptions.without_unused(snapshot)
    if root is not None and root not in snapshot:
        return None, Pace("unknown", f"{quoted(root)} has yet to be made")
    graph, loop, _ = _loop_of(snapshot, root)
    pace = too_short(snapshot, graph, loop) or pace_of(snapshot, graph, loop)
    return graph.root, with_backlog(snapshot, graph.root, pace)


def _loop_of(snapshot: Snapshot, root: str | None) -> tuple[Graph, Loop, dict[str, Loop]]:
    if root is None and (consumed := snapshot.get(snapshot.run.root or "")) and consumed.elements:
        root = snapshot.run.root
    found = slowest_loop(snapshot, root or services.root_of(snapshot))
    if found[0].root is None and (root := descriptions.busiest(snapshot)):
        return slowest_loop(snapshot, root)
    return found


def _holds_up(call: InFlight, snapshot: Snapshot, graph: Graph) -> bool:
    """Whether the call blocks the loop now. A dead worker doesn't, if the loop has gone on."""
    if not call.dead:
        return True
    in_loop = call.owner.role == Role.MAIN or any(lane.owner == call.owner for lane in graph.roots)
    failed = any(snapshot[lane.tag].errors for lane in graph.roots)
    waits = any(
        c.tag == graph.root and (c.dead or c.seconds > _LONG_WAIT) for c in snapshot.in_flight
    )
    return waits or failed or in_loop
