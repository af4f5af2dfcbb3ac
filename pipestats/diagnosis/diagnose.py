"""From a snapshot to a report: the verdict first, and blame only where the verdict calls for it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipestats.diagnosis import cost, origin, outliers, stalls
from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph, by_host
from pipestats.diagnosis.problems import problems
from pipestats.diagnosis.problems.batches import last_batch
from pipestats.diagnosis.problems.data import expectations, padding
from pipestats.diagnosis.report import Report, Verdict
from pipestats.diagnosis.rows import rows
from pipestats.diagnosis.speed import advice
from pipestats.diagnosis.speed.blame import LEAST_PERIOD, Blame, Loop, gain_without_input
from pipestats.stats import InFlight, Kind, Role, Snapshot, text
from pipestats.stats.histogram import NANO
from pipestats.stats.incidents import Incidents
from pipestats.stats.text import percent, quoted

INPUT_BOUND = 0.2  # the least share of its time that an input-bound loop waits
_LEAST_STEPS = 2  # A verdict needs this many steps after start-up.
_LEAST_BATCHES, _LEAST_BEFORE_CRASH = 5, 16  # Fewer of a loader's, or before a crash, give none.
_LEAST_RESTARTS = 5  # This many passes of one element each show a loop that keeps restarting.
_NOTABLE = 0.05  # A smaller share of the time is left out of the headline and the verdict.
_EACH_EPOCH, _ONCE = 0.5, 0.75  # Start-up that takes these shares of the time sets the verdict.
_LONG_WAIT = 1.0  # A loop that has waited this many seconds is held up by a dead worker.


@dataclass
class Pace:
    """Why the loop runs as fast as it does."""

    verdict: Verdict
    headline: str
    advice: list[str] = field(default_factory=list)
    wait_fraction: float | None = None
    bottleneck: str | None = None
    max_speedup: float | None = None
    straggler: str | None = None
    shares: dict[str, float] = field(default_factory=dict)


def diagnose(
    snapshot: Snapshot, root: str | None = None, stall_after: float | None = None
) -> Report:
    """The report on a snapshot, a window or a saved file."""
    if root is not None and root not in snapshot:
        tags = ", ".join(map(quoted, snapshot)) or "there are none"
        raise ValueError(f"root must be one of the snapshot's tags ({tags}), not {root!r}")
    if root is None and (consumed := snapshot.get(snapshot.run.root or "")) and consumed.elements:
        root = snapshot.run.root
    lanes = [figures.since(lane, snapshot.start) for lane in snapshot.lanes]
    sinks = {tag for tag, s in snapshot.items() if s.size_bytes.count and not s.size_bytes.sum}
    graphs = by_host(lanes, root, sinks) or {"": Graph([], root)}
    loops = {host: Loop.of(graph) for host, graph in graphs.items()}
    # Hosts that wait for each other run at the pace of the one that waits most for its data.
    host = max(loops, key=lambda host: loops[host].wait_fraction)
    graph, loop = graphs[host], loops[host]
    wrong = problems(snapshot)
    short = _too_short(snapshot, graph, loop)
    pace = short or _pace(graph, loop, snapshot)
    if any(one.kind == "duplicates" for one in wrong):  # More workers would repeat more.
        pace.advice = list(filter(None, map(advice.without_workers, pace.advice)))
    if straggler := advice.straggling_host(loops):
        pace.straggler = straggler[0]
        pace.advice.insert(0, straggler[1])
    limit = partial(stalls.time_limit, snapshot, stall_after)
    causes, waiting = stalls.stuck(snapshot, limit)
    # If an overdue call waits for one that isn't overdue yet, report the one that it waits for.
    if waiting and all(call.dead for call in causes):
        least = min(map(limit, waiting)) * stalls.SUSPECT
        causes = stalls.stuck(snapshot, lambda call: min(limit(call), least))[0]
    found = tuple(map(stalls.Stall.of, causes))
    sentences = [f"{stall}." for stall in found]
    if current := [call for call in causes if _holds_up(call, snapshot, graph)]:
        stall = str(stalls.Stall.of(current[0]))
        sentences.remove(f"{stall}.")
        if pace.verdict != "unknown":
            sentences.append(f"Until then it was {pace.verdict}: {pace.headline}.")
        else:
            pace.advice = []
        pace.verdict, pace.headline = "stalled", stall
    sentences += pace.advice
    if finding := origin.nonfinite_origin(snapshot):
        sentences += origin.sentences(snapshot, finding)
    sentences += advice.other_loops(graph, loop)
    sentences += padding.sentences(snapshot, graph.root)
    sentences += expectations.sentences(snapshot)
    sentences += advice.buffers(snapshot)
    sentences += advice.unseen(snapshot)
    if graph.lanes:  # Too few elements give no advice on measuring either.
        sentences += list(cost.sentences(snapshot, graph, loop))[: 1 if short else None]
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
    )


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


def _too_short(snapshot: Snapshot, graph: Graph, loop: Loop) -> Pace | None:
    """A loader's first batches were read ahead, and a crash's last ones are seldom typical."""
    if not graph.roots:
        return None
    tag = graph.roots[0].tag
    workers = sum(len(pool.workers) for pool in graph.pools_behind(tag))
    needed = max(_LEAST_BATCHES, 2 * workers) if graph.roots[0].kind == Kind.LOADER else 0
    crashed = snapshot.program.section(Incidents).of("crash") or snapshot[tag].errors
    if loop.steps + loop.passes >= max(needed, _LEAST_BEFORE_CRASH if crashed else 0):
        return None
    more = [] if crashed else ["Let the loop run for more elements in one pass."]
    return Pace(
        "unknown", f"{quoted(graph.root or tag)} has produced too few elements to judge", more
    )


def _pace(graph: Graph, loop: Loop, snapshot: Snapshot) -> Pace:
    if graph.root is None or not graph.roots:
        if not graph.lanes:
            return Pace("unknown", "no stage has produced an element")
        wrap = (
            "Wrap the loader, queue or iterable that the loop consumes with watch(). If the loop "
            "isn't on the main thread, name its stage with root=."
        )
        return Pace("unknown", "no stage is known to feed the loop", [wrap])
    root = quoted(graph.root)
    if pace := _start_up_bound(graph, loop) or _restart_bound(graph, loop):
        return pace
    if loop.steps < _LEAST_STEPS or not loop.steady:
        more = "Let the loop run for more elements in one pass."
        return Pace("unknown", f"{root} has produced too few elements to judge", [more])
    headline = f"{root} waits for data {percent(loop.wait_fraction)} of the time"
    if loop.passes and loop.startup > _NOTABLE * loop.total:
        each = " each epoch" if loop.passes > loop.threads else ""
        headline += f" (start-up {text.duration(loop.startup / loop.passes / NANO)}{each})"
    if loop.wait_fraction < INPUT_BOUND:
        speedup, rival = gain_without_input(graph, loop)
        sentences = [*advice.consumer(graph, loop, speedup, rival), *advice.startup(graph, loop)]
        return Pace("consumer-bound", headline, sentences, loop.wait_fraction, None, speedup)
    blame = Blame(graph, loop)
    pace = Pace("input-bound", headline, [], loop.wait_fraction, shares=dict(blame.shares))
    if blame.shares:
        tag = pace.bottleneck = blame.bottleneck()
        pace.max_speedup, limit = blame.gain(tag)
        pace.advice.append(advice.gain(graph, tag, pace.max_speedup, limit))
        pace.advice += advice.remedy(graph, blame, tag)
        pace.advice += outliers.sentences(tag, snapshot[tag])
        if straggler := advice.straggling_worker(graph, tag, snapshot[tag]):
            pace.straggler = straggler[0]
            pace.advice.append(straggler[1])
    pace.advice += advice.startup(graph, loop)
    return pace


def _start_up_bound(graph: Graph, loop: Loop) -> Pace | None:
    """The loop hardly waits between elements, but mostly before its first, as for an eager source.

    Start-up that is paid once says little about a longer run, unless it is a stage's own work.
    """
    chain, edges = graph.chain(graph.inputs), loop.startup + loop.closing
    queued = any(lane.kind == Kind.LOADER or graph.pools_behind(lane.tag) for lane in chain)
    needed = _EACH_EPOCH if loop.passes > loop.threads else 1 if queued else _ONCE
    steadily_waits = loop.wait_fraction >= INPUT_BOUND and loop.wait > _NOTABLE * edges
    if steadily_waits or loop.steps < _LEAST_STEPS or edges <= needed * loop.total:
        return None
    when = "before its first element" if loop.startup > loop.closing else "after its last element"
    return _waiting_at_edges(graph, loop, loop.total, f"mostly {when}")


def _restart_bound(graph: Graph, loop: Loop) -> Pace | None:
    """Each pass gives one element, as in `next(iter(loader))`, so its whole wait is start-up."""
    if loop.steps >= _LEAST_STEPS or loop.passes < _LEAST_RESTARTS * loop.threads:
        return None
    total = sum(lane.last - lane.first for lane in graph.roots) * NANO + loop.startup / loop.passes
    if not loop.startup >= INPUT_BOUND * total > 0:
        return None
    return _waiting_at_edges(graph, loop, max(total, loop.total), "started anew for each element")


def _waiting_at_edges(graph: Graph, loop: Loop, whole: float, how: str) -> Pace:
    times: Any = Counter()
    for lane in graph.chain(graph.inputs):
        times[lane.tag] += lane.self_ns
    (tag, most), total = times.most_common(1)[0], sum(times.values()) or 1
    speedup = whole / max(whole - most, whole * LEAST_PERIOD)
    waits = (loop.total - loop.work) / whole
    return Pace(
        "input-bound",
        f"{quoted(graph.roots[0].tag)} waits {percent(waits)} of the time, {how} "
        f"(start-up {text.duration(loop.startup / max(loop.passes, 1) / NANO)})",
        [advice.gain(graph, tag, speedup, None), *advice.startup(graph, loop)],
        waits,
        tag,
        speedup,
        shares={tag: own / total for tag, own in times.items()},
    )
