"""The report's sentences. Each rests on a figure, and is left out where that is missing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import by_tag, elements
from pipestats.diagnosis.outliers import without_outliers
from pipestats.diagnosis.speed import contention
from pipestats.diagnosis.speed.blame import Blame, Loop
from pipestats.stats import Kind, Lane, Snapshot, StageStats, text
from pipestats.stats.histogram import NANO
from pipestats.stats.text import percent, printable, quoted

_MOST_GAIN = 100  # A larger gain would rest on a few microseconds.
_SMALL_GAIN = 1.5  # A smaller gain is shown with two decimals.
_MOST_NAMES = 3  # A sentence names at most this many stages.
_MOSTLY = 0.5  # Above this share, a sentence may say that time goes mostly to something.
_ONE_CORE = 0.75, 1.15  # Threads whose CPU shares add up to this take turns on one core.
_STARVED = 0.25  # A stage is short of cores if it waits for one this share of its time,
_WANTS_CPU = 0.6  # and that wait and its CPU time add up to this share.
_CPU_BOUND, _WAITING = 0.7, 0.3  # Between these CPU shares, the cause isn't clear.
_LEAST_ELEMENTS = 3  # Fewer say nothing of a worker's or a loop's pace.
_SLOW_WORKER, _SLOW_HOST = 1.75, 1.5  # Healthy peers differ by less than these factors.
_HOST_DELAY = 0.2  # A host straggles only if it loses this share of a step.
_LARGE_PART = 0.3  # A stage with this share of the loop's own work is worth naming.
_COSTLY_STARTUP = 0.1  # Start-up that takes this share of the time is worth a remedy.

_MORE_WORKERS = re.compile(
    r": (?:add workers|move it to worker processes)(, or )?| or workers(?=\.$)"
)


def times(gain: float) -> str:
    return f"{gain:.2f}x" if gain < _SMALL_GAIN else f"{gain:,.1f}x"


def gain(graph: Graph, bottleneck: str, speedup: float, limit: str | None) -> str:
    name = quoted(bottleneck)
    if speedup > _MOST_GAIN:
        return f"Nearly all of this loop's time goes into {name}."
    then = "the loop's own work" if limit is None else quoted(limit)
    sentence = f"Fixing {name} gains at most {times(speedup)}; then {then} is the limit."
    if graph.roots[0].kind == Kind.LOADER:
        sentence += " If a GPU works on while the loop waits, the gain is smaller."
    return sentence


def remedy(graph: Graph, blame: Blame, tag: str) -> Iterator[str]:
    lanes = by_tag(graph.lanes)[tag]
    if blame.unwrapped[tag] > blame.shares[tag] * _MOSTLY:
        pool = blame.saturated[tag]
        busy = max(map(blame.utilization, pool.workers))
        suspect = "collate_fn" if lanes[0].kind == Kind.LOADER else "the code around those stages"
        rest = f"unwrapped code or the hand-over: wrap {suspect} with stage()"
        if f"{tag}/collate" in by_tag(graph.lanes):  # It is instrumented, so nothing is unwrapped.
            rest = "the hand-over, or a wait for a free core"
        yield (
            f"The workers behind {quoted(tag)} spend only {percent(busy)} of their time in "
            f"stages. The rest is {rest}."
        )
        return
    if lanes[0].kind == Kind.LOADER and graph.pools_behind(tag):
        yield (
            "This time goes into taking batches over from the workers. Let each batch hold a few "
            "large tensors, rather than many small ones or Python objects."
        )
        return
    yield from _cpu(graph, lanes)
    if lanes[0].kind == Kind.CALL and any(lane.tag == tag for lane in graph.inputs[1:]):
        yield "It counts as input. If it is the loop's own work, time it with span() instead."
    if lanes[0].kind == Kind.LOADER:
        inside = (
            "collate_fn" if graph.producers(lanes) else "the dataset with watch(), and collate_fn"
        )
        yield f"This time is in unwrapped code. To look inside, wrap {inside} with stage()."
    elif lanes[0].kind == Kind.PREFETCH and not graph.pools_behind(tag):
        yield f"This is a wait for what {quoted(tag)} reads: wrap that with watch() to look inside."
    for pool in graph.pools:
        if not pool.consumer and figures.overlap(pool.outermost, lanes) > 0:
            beside = pool.outermost[0].tag
            if beside != tag and max(map(blame.utilization, pool.workers)) > _MOSTLY:
                yield (
                    f"{quoted(beside)} is busy meanwhile, but doesn't seem to feed it. If it does, "
                    "wrap the reading end of their queue."
                )


def _cpu(graph: Graph, lanes: list[Lane]) -> Iterator[str]:
    cpu, place = figures.cpu_share(lanes), printable(figures.where(lanes))
    in_loop = any(lane.owner == root.owner for lane in lanes for root in graph.roots)
    threads, starved = figures.threads(lanes), contention.starved_share(graph, lanes)
    if lanes[0].task:
        yield "It is awaited: run more of its calls at once, or make each quicker."
    elif cpu is None or (graph.pools_behind(lanes[0].tag) and cpu < _MOSTLY):
        return
    elif threads > 1 and _ONE_CORE[0] <= cpu * threads <= _ONE_CORE[1]:
        yield f"Its {place} share one core's worth of CPU, as under the GIL: use processes."
    elif starved >= _STARVED and cpu + starved >= _WANTS_CPU:
        yield (
            f"It is CPU-bound, and waits for a free core {percent(starved)} of its time, so more "
            "workers won't help. Make it cheaper, or give the job more cores."
        )
    elif cpu >= _CPU_BOUND:
        more = "move it to worker processes" if in_loop or threads > 1 else "add workers"
        yield f"It is CPU-bound in {place} ({percent(cpu)} CPU): {more}, or make it cheaper."
    elif cpu <= _WAITING:
        more = "overlap it with prefetch() or workers" if in_loop else "add workers"
        yield f"It mostly waits ({percent(cpu)} CPU), as for I/O or a lock: {more}."
    else:
        yield (
            f"It is on the CPU {percent(cpu)} of its time. Either it also waits for I/O, or it "
            "competes for the GIL or for cores."
        )


def without_workers(sentence: str) -> str:
    """The sentence without its advice to use more workers."""
    return _MORE_WORKERS.sub(lambda found: ": " if found[1] else "", sentence)


def _outlier(values: Mapping[str, float], factor: float) -> tuple[str, float] | None:
    """The name whose value stands out, and the others' median."""
    if len(values) < 2:
        return None
    name = max(values, key=values.__getitem__)
    usual = sorted(values.values())[(len(values) - 1) // 2]
    return (name, usual) if values[name] > factor * usual else None


def straggling_worker(graph: Graph, tag: str, stage: StageStats) -> tuple[str, str] | None:
    """The worker, and the sentence."""
    pace = {
        lanes[0].worker: figures.self_per_element(lanes) or 0.0
        for lanes in figures.by_owner(without_outliers(by_tag(graph.lanes)[tag], stage))
        if elements(lanes) >= _LEAST_ELEMENTS
    }
    if not (found := _outlier(pace, _SLOW_WORKER)):
        return None
    worker, usual = found
    return worker, (
        f"{printable(worker)} straggles: {text.duration(pace[worker])} per element in "
        f"{quoted(tag)}, against {text.duration(usual)} in the others. Check its shard."
    )


def straggling_host(loops: Mapping[str, Loop]) -> tuple[str, str] | None:
    loops = {host: loop for host, loop in loops.items() if loop.steps > 0}
    for verb, part in (("waits for data", "wait"), ("works", "work")):
        pace = {host: getattr(loop, part) / loop.steps / NANO for host, loop in loops.items()}
        if found := _outlier(pace, _SLOW_HOST):
            host, usual = found
            if pace[host] - usual > _HOST_DELAY * loops[host].steady / loops[host].steps / NANO:
                return host, (
                    f"{printable(host)} straggles: it {verb} {text.duration(pace[host])} per "
                    f"step, against {text.duration(usual)} on the others."
                )
    return None


def consumer(graph: Graph, loop: Loop, speedup: float, rival: str | None) -> Iterator[str]:
    yield f"A faster input gains at most {times(speedup)}."
    if rival and graph.roots[0].owner.process in figures.processes(by_tag(graph.lanes)[rival]):
        yield (
            f"{quoted(rival)} computes on another thread much of the time. If it holds the GIL, "
            "it slows the loop's own work, and a process would serve it better."
        )
    elif rival:
        yield (
            f"The loop's own work waits for cores that {quoted(rival)} takes. Try fewer workers, "
            "make it cheaper, or give the job more cores."
        )
    inside = by_tag(lane for lane in graph.siblings if not any(lane is a for a in graph.inputs))
    busy = {tag: sum(lane.covered_ns for lane in lanes) for tag, lanes in inside.items()}
    if busy and (most := max(busy.values())) > _LARGE_PART * loop.work:
        tag = max(busy, key=busy.__getitem__)
        yield f"{quoted(tag)} takes {percent(min(most / loop.work, 1))} of the loop's own time."
    else:
        yield "To see where the loop's own time goes, time its parts with span()."


def startup(graph: Graph, loop: Loop) -> Iterator[str]:
    if loop.passes > loop.threads and loop.startup > _COSTLY_STARTUP * loop.total:
        cure = "do that work once, outside __iter__"
        root = graph.roots[0]
        if root.kind == Kind.LOADER and (pools := graph.pools_behind(root.tag)):
            lanes = [lane for pool in pools for lane in pool.outermost]
            # A worker's first read by index counts as a pass, so few passes mean that it stayed.
            stay = all(a.kind not in figures.STREAMS and a.passes < loop.passes for a in lanes)
            cure = "make epochs longer" if stay else "try persistent_workers=True"
        if loop.steps < loop.passes:
            yield "Each pass gives about one element: make the iterator once, outside the loop."
            return
        share = percent(loop.startup / loop.total)
        yield f"Start-up is paid each epoch, and takes {share} of the time: {cure}."


def unseen(snapshot: Snapshot) -> Iterator[str]:
    flying = {call.tag for call in snapshot.in_flight}
    for tag, stage in snapshot.items():
        if stage.errors:
            yield f"{quoted(tag)} raised {text.plural(stage.errors, 'error')}."
        elif not stage.elements and tag not in flying and not any(a.last for a in stage.lanes):
            cause = "It hasn't been used yet, or the original is used in its place."
            if any(lane.closing_ns for lane in stage.lanes):
                cause = "Its source was empty."
            elif stage.touched:
                names = ", ".join(f".{printable(name)}" for name in stage.touched)
                cause = (
                    f"Something used its {names} and probably read around the wrapper: wrap what "
                    "that call returns instead."
                )
            yield f"{quoted(tag)} saw nothing. {cause}"


def other_loops(graph: Graph, loop: Loop) -> Iterator[str]:
    workers, known = {lane.owner for lane in graph.roots}, by_tag(graph.inputs)
    others = by_tag(
        lane
        for lane in graph.lanes
        if lane.owner in workers and lane.kind in figures.STREAMS and lane.tag not in known
        if graph.is_outermost(lane) and not lane.task and lane.elements >= _LEAST_ELEMENTS
    )
    if others:
        names = ", ".join(map(quoted, list(others)[:_MOST_NAMES]))
        rest = sum(a.covered_ns + a.gap_ns for lanes in others.values() for a in lanes)
        yield (
            f"Other loops ({names}) took {text.duration(rest / NANO)}, and this one "
            f"{text.duration(loop.total / NANO)}. For a verdict on one, name it as the root."
        )


def buffers(snapshot: Snapshot) -> Iterator[str]:
    for tag, stage in snapshot.items():
        if buffer := stage.buffer:
            yield (
                f"The buffer of {quoted(tag)} was {percent(buffer.utilization)} full on average "
                f"({buffer.size} of {buffer.capacity} now)."
            )
