"""The report's sentences. Each rests on a figure, and is left out where that is missing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import by_tag, elements
from pipestats.diagnosis.speed.gain import NO_GAIN, Gain
from pipestats.diagnosis.speed.loop import Loop
from pipestats.diagnosis.speed.outliers import without_outliers
from pipestats.stats import Snapshot, StageStats, text
from pipestats.stats.histogram import NANO
from pipestats.stats.text import percent, printable, quoted

_MOST_GAIN = 100  # A larger gain would depend on a few microseconds, and isn't shown.
_SMALL_GAIN = 1.5  # A smaller gain is shown with two decimals.
_MOST_NAMES = 3  # A sentence names at most this many stages.
_MOST_HOSTS = 8  # The list of ranks names at most this many.
_LEAST_ELEMENTS = 3  # Fewer say nothing of a worker's or a loop's pace.
_SLOW_WORKER, _SLOW_HOST = 1.75, 1.5  # Healthy peers differ by less than these factors.
_LONG_AFTER = 3.0  # A launcher and a large framework may take nearly so many seconds to exit.
_HOST_DELAY = 0.2  # A host straggles only if it loses this share of a step.


def times(gain: float) -> str:
    return f"{gain:.2f}x" if gain < _SMALL_GAIN else f"{gain:,.1f}x"


def _at_most(gain: Gain) -> str:
    apart = gain.in_loop > gain.whole * NO_GAIN
    in_loop = times(gain.in_loop) if gain.in_loop <= _MOST_GAIN else f"over {_MOST_GAIN}x"
    alone = f" for the whole run ({in_loop} for this loop)" if apart else ""
    return f"at most {times(gain.whole)}{alone}"


def gain(tag: str, gain: Gain, gpu: bool = False) -> str:
    if gain.whole > _MOST_GAIN:
        return f"Nearly all of this loop's time goes into {quoted(tag)}."
    then = "the loop's own work" if gain.limit is None else quoted(gain.limit)
    sentence = f"Fixing {quoted(tag)} gains {_at_most(gain)}; then {then} is the limit."
    if gpu:
        sentence += " If the GPU works on while the loop waits, the gain is smaller."
    return sentence


def own_work(tag: str, share: float, gain: Gain) -> list[str]:
    takes = f"{quoted(tag)} takes {percent(share)} of the loop's own time."
    fixing = f" Fixing {quoted(tag)} gains {_at_most(gain)}." if gain.whole <= _MOST_GAIN else ""
    return [takes + fixing]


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


def hosts(loops: Mapping[str, Loop]) -> Iterator[str]:
    """The rest of the report follows one rank or host, so this shows them all."""
    reading = [(printable(h), loop) for h, loop in loops.items() if loop.steps + loop.passes > 0]
    reading.sort(key=lambda one: -one[1].wait_fraction)
    waits = [
        f"{host} {percent(loop.wait_fraction)} ({text.plural(loop.steps + loop.passes, 'element')})"
        for host, loop in reading
    ]
    if waits[_MOST_HOSTS:]:
        waits[_MOST_HOSTS - 1 : -1] = [f"{len(waits) - _MOST_HOSTS:,} more"]
    if waits[1:]:
        yield (
            f"The verdict and the table follow {reading[0][0]}, which waits most for data. "
            f"The waits: {', '.join(waits)}."
        )


def consumer(graph: Graph, gain: Gain, rival: str | None, own: list[str]) -> Iterator[str]:
    yield from own
    yield f"A faster input gains {_at_most(gain)}."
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
    if not own:
        yield "To see where the loop's own time goes, time its parts with span()."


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
    known = by_tag(graph.inputs)
    streams = (lane for lane in graph.other_streams() if lane.tag not in known)
    others = by_tag(lane for lane in streams if lane.elements >= _LEAST_ELEMENTS)
    if others:
        names = ", ".join(map(quoted, list(others)[:_MOST_NAMES]))
        rest = sum(a.covered_ns + a.gap_ns for lanes in others.values() for a in lanes)
        yield (
            f"Other loops ({names}) took {text.duration(rest / NANO)}, and this one "
            f"{text.duration(loop.total / NANO)}. For a verdict on one, name it as the root."
        )


def afterwards(snapshot: Snapshot, graph: Graph, loop: Loop) -> Iterator[str]:
    """The verdict ends at the last element, though most of the time may have passed since."""
    seconds = snapshot.end - max(lane.last for lane in snapshot.lanes)
    if snapshot.in_flight or seconds < max(_LONG_AFTER, loop.whole / NANO):
        return
    yield (
        f"The verdict and the gains cover {text.duration(loop.whole / NANO)}. They leave out the "
        f"{text.duration(seconds)} since the last element, in which no stage has run."
    )
    if len(graph.roots) == 1 and (root := graph.roots[0]).position:
        yield (
            f"The loop over {quoted(root.tag)} has stood at element {root.position - 1:,} since "
            "then: it was left there, or its own code is stuck."
        )


def buffers(snapshot: Snapshot) -> Iterator[str]:
    for tag, stage in snapshot.items():
        if (buffer := stage.buffer) and buffer.room:
            yield (
                f"The buffer of {quoted(tag)} was {percent(buffer.utilization)} full on average "
                f"({buffer.size} of {buffer.capacity} now)."
            )
