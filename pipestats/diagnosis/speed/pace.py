"""The verdict on the loop's speed, with the bottleneck and the advice that follow from it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.report import Verdict
from pipestats.diagnosis.speed import advice, body, outliers, remedies
from pipestats.diagnosis.speed.blame import Blame
from pipestats.diagnosis.speed.gain import NO_GAIN, Gain, Model, gain_of, without_input
from pipestats.diagnosis.speed.loop import Loop, Times, edges
from pipestats.diagnosis.speed.workers import loader_model
from pipestats.stats import Kind, Snapshot, text
from pipestats.stats.histogram import NANO
from pipestats.stats.incidents import Incidents
from pipestats.stats.settings import Cores, LoaderSettings
from pipestats.stats.text import percent, quoted

INPUT_BOUND = 0.2  # the least share of its time that an input-bound loop waits
_LEAST_STEPS = 2  # A verdict needs this many steps after start-up.
_LEAST_BATCHES, _LEAST_BEFORE_CRASH = 5, 16  # Fewer of a loader's, or before a crash, give none.
_LEAST_RESTARTS = 5  # This many passes of one element each show a loop that keeps restarting.
_NOTABLE = 0.05  # A smaller share of the time is left out of the headline and the verdict.
_EACH_EPOCH, _ONCE = 0.5, 0.75  # Start-up that takes these shares of the time sets the verdict.
_CLEAR_GAIN = NO_GAIN**2  # A stage with a smaller share must gain this to be the bottleneck.
_CANDIDATES, _LEAST_SHARE = 3, 0.1  # Only the largest three shares, from 10% up, are tried.
_LARGE_PART = 0.3  # A stage with this share of the loop's own work is worth naming.
_MOSTLY = 0.5  # Above this share, the headline may say that the wait is mostly a stage's.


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
    loop_bottleneck: str | None = None


def too_short(snapshot: Snapshot, graph: Graph, loop: Loop) -> Pace | None:
    """A loader's first batches were read ahead, and a crash's last ones are seldom typical."""
    if not graph.roots:
        return None
    tag = graph.roots[0].tag
    workers = len(graph.workers_behind(tag))
    needed = max(_LEAST_BATCHES, 2 * workers) if graph.roots[0].kind == Kind.LOADER else 0
    crashed = snapshot.program.section(Incidents).of("crash") or snapshot[tag].errors
    if loop.elements >= max(needed, _LEAST_BEFORE_CRASH if crashed else 0):
        return None
    return _too_few(graph.root or tag, bool(crashed))


def _too_few(tag: str, crashed: bool = False) -> Pace:
    more = [] if crashed else ["Let the loop run for more elements in one pass."]
    return Pace("unknown", f"{quoted(tag)} has produced too few elements to judge", more)


def pace_of(snapshot: Snapshot, graph: Graph, loop: Loop) -> Pace:
    if graph.root is None or not graph.roots:
        if not graph.lanes:
            return Pace("unknown", "no stage has produced an element")
        wrap = (
            "Wrap the loader, queue or iterable that the loop consumes with watch(). If the loop "
            "isn't on the main thread, name its stage with root=."
        )
        return Pace("unknown", "no stage is known to feed the loop", [wrap])
    if pace := _start_up_bound(graph, loop) or _restart_bound(graph, loop):
        pace.advice += remedies.startup(snapshot, graph, loop)
        return pace
    if loop.steps < _LEAST_STEPS or not loop.steady:
        return _too_few(graph.root)
    verdict: Verdict = "consumer-bound" if loop.wait_fraction < INPUT_BOUND else "input-bound"
    pace = Pace(verdict, _headline(graph, loop, verdict), wait_fraction=loop.wait_fraction)
    blame, cores = Blame(graph, loop), snapshot.program.section(Cores).count
    loader, parts = loader_model(snapshot, graph, loop), body.own_work(graph, loop)
    own: list[str] = []
    if parts and (part := min(parts[parts.largest], loop.work)) > _LARGE_PART * loop.work:
        tag = pace.loop_bottleneck = parts.largest
        own = advice.own_work(tag, part / loop.work, Model(blame, tag, cores).gain(part))
        if all(lane.kind != Kind.SPAN for lane in snapshot[tag].lanes):  # A span has no elements.
            own += outliers.sentences(tag, snapshot[tag])
    if verdict == "consumer-bound":
        # What a pool hands back to the loop is input, as it would be without the pool.
        fetched = sum(time for tag, time in parts.items() if graph.is_pooled_source(tag))
        gain, rival = without_input(graph, loop, fetched)
        pace.max_speedup = gain.whole
        pace.advice += own if fetched else advice.consumer(graph, gain, rival, own)
    elif blame.shares:
        tag, gain = _bottleneck(blame, cores)
        pace.bottleneck, pace.max_speedup, pace.shares = tag, gain.whole, dict(blame.shares)
        gpu = snapshot[graph.root].section(LoaderSettings).gpu
        pace.advice += [advice.gain(tag, gain, gpu), *remedies.of(snapshot, blame, tag, loader)]
        pace.advice += outliers.sentences(tag, snapshot[tag])
        straggler = advice.straggling_worker(graph, tag, snapshot[tag])
        if straggler and tag not in blame.under_gil:  # A thread may only have had fewer turns.
            pace.straggler = straggler[0]
            pace.advice.append(straggler[1])
        beside = any(a.tag == tag and a.kind == Kind.CALL for a in graph.inputs[len(graph.roots) :])
        if beside and blame.shares[tag] > _MOSTLY:
            pace.headline += f", mostly in {quoted(tag)}, which runs between its elements"
        # The larger gain comes first, also where it lies in the loop's own work.
        if own and part > loop.wait + loop.filling.total:
            name, share = quoted(parts.largest), percent(part / (loop.steady + loop.filling.total))
            pace.headline += f", but {name} takes {share}"
            pace.advice[:0] = own
    most = (pace.max_speedup or 1) if verdict == "consumer-bound" else math.inf
    pace.advice += remedies.settings(snapshot, graph, loop, loader, most)
    return pace


def _headline(graph: Graph, loop: Loop, verdict: Verdict) -> str:
    waits = ("only " if verdict == "consumer-bound" else "") + percent(loop.wait_fraction)
    headline = f"the loop over {quoted(_awaited(graph))} waits for data {waits} of the time"
    if loop.passes and loop.overhead > _NOTABLE * loop.total:
        each = " each epoch" if loop.passes > loop.threads else ""
        headline += f" (start-up {text.duration(loop.startup / loop.passes / NANO)}{each})"
    return headline


def _awaited(graph: Graph) -> str:
    """Of several streams that the loop reads side by side, the one that it waits for most."""
    streams = figures.by_tag(a for a in graph.inputs if a.kind in figures.STREAMS)
    waits = Times({tag: sum(map(figures.steady_busy, lanes)) for tag, lanes in streams.items()})
    return str(waits.largest if len(waits) > 1 else graph.root)


def _bottleneck(blame: Blame, cores: float) -> tuple[str, Gain]:
    """The largest share, unless fixing it gains nothing while another's would.

    That happens beside a saturated thread, above all one that holds the GIL.
    """
    shares = blame.shares
    largest, *others = sorted(shares, key=shares.__getitem__, reverse=True)[:_CANDIDATES]
    gains = {largest: Model(blame, largest, cores).gain()}
    if gains[largest].steady <= NO_GAIN:
        gains |= {t: Model(blame, t, cores).gain() for t in others if shares[t] >= _LEAST_SHARE}
    best = max(gains, key=lambda tag: gains[tag].steady)
    best = best if gains[best].steady > _CLEAR_GAIN else largest
    return best, gains[best]


def _start_up_bound(graph: Graph, loop: Loop) -> Pace | None:
    """The loop hardly waits between elements, but mostly before its first, as for an eager source.

    Start-up that is paid once says little about a longer run, unless it is a stage's own work.
    """
    chain, paid = graph.chain(graph.inputs), loop.overhead + loop.closing
    queued = any(lane.kind == Kind.LOADER or graph.pools_behind(lane.tag) for lane in chain)
    needed = _EACH_EPOCH if loop.passes > loop.threads else 1 if queued else _ONCE
    steadily_waits = loop.wait_fraction >= INPUT_BOUND and loop.wait > _NOTABLE * paid
    if steadily_waits or loop.steps < _LEAST_STEPS or paid <= needed * loop.total:
        return None
    when = "before its first element" if loop.startup > loop.closing else "after its last element"
    return _waiting_at_edges(graph, loop, loop.total, f"mostly {when}")


def _restart_bound(graph: Graph, loop: Loop) -> Pace | None:
    """Each pass gives one element, as in `next(iter(loader))`, so its whole wait is start-up."""
    if loop.steps >= _LEAST_STEPS or loop.passes < _LEAST_RESTARTS * loop.threads:
        return None
    if not loop.startup >= INPUT_BOUND * loop.whole > 0:
        return None
    return _waiting_at_edges(graph, loop, loop.whole, "started anew for each element")


def _waiting_at_edges(graph: Graph, loop: Loop, time: float, how: str) -> Pace:
    times = edges(graph, graph.inputs)
    for lane in graph.chain(graph.inputs):
        times[lane.tag] += figures.steady_self(lane)
    tag, waits = times.largest, (loop.total - loop.work) / time
    gain = gain_of(loop, loop.total - times[tag], None)
    gain = gain._replace(in_loop=gain.whole) if time > loop.total else gain
    return Pace(
        "input-bound",
        f"the loop over {quoted(graph.roots[0].tag)} waits {percent(waits)} of the time, {how} "
        f"(start-up {text.duration(loop.startup / max(loop.passes, 1) / NANO)})",
        [advice.gain(tag, gain)],
        waits,
        tag,
        gain.whole,
        shares=dict(Times().add(times, 1 / (times.total or 1))),
    )
