"""Says what each tag that an adapter gave out stands for, and how the other loops fare."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import STREAMS
from pipestats.diagnosis.speed.loop import slowest_loop
from pipestats.diagnosis.speed.pace import pace_of, too_short
from pipestats.stats import Kind, Snapshot
from pipestats.stats.description import Description
from pipestats.stats.text import plural, printable, quoted

_MOST = 12  # Each verdict takes a diagnosis, and a longer list would bury the advice.


def without_unused(snapshot: Snapshot) -> Snapshot:
    """Without the stages that an adapter made in case they were needed.

    Those are the body of a loop that was left at once, and a transform on a branch not taken.
    """
    described = {tag for tag, stage in snapshot.items() if str(stage.section(Description))}
    unused = {
        tag
        for tag, stage in snapshot.items()
        if not (stage.elements or stage.errors) and all(a.kind == Kind.SPAN for a in stage.lanes)
        if tag.partition("/")[0] in described
    } - {call.tag for call in snapshot.in_flight}
    stages = {tag: stage for tag, stage in snapshot.items() if tag not in unused}
    return replace(snapshot, _stages=stages) if unused else snapshot


def busiest(snapshot: Snapshot) -> str | None:
    """The described stage that took longest. It is the root where a thread does the reading."""
    known = [tag for tag, stage in snapshot.items() if str(stage.section(Description))]
    known = [tag for tag in known if any(a.kind in STREAMS for a in snapshot[tag].lanes)]
    return max(known, key=lambda tag: snapshot[tag].latency_seconds.sum, default=None)


def sentences(snapshot: Snapshot, graph: Graph) -> Iterator[str]:
    found = {tag: stage.section(Description) for tag, stage in snapshot.items()}
    whole = Description.merged([snapshot.program.section(Description), *found.values()])
    yield from map(printable, whole.note.splitlines())
    loops = {lane.tag for lane in graph.lanes if lane.kind in STREAMS and graph.is_outermost(lane)}
    loops -= {lane.tag for lane in graph.inputs}
    loops -= {lane.tag for pool in graph.pools if pool.consumer for lane in pool.outermost}
    known = [tag for tag, one in found.items() if str(one)]
    for tag in known[:_MOST]:
        verdict = _verdict(snapshot, tag) if tag in loops else ""
        one = found[tag]
        if one.source == tag and one.what:  # The variable's name would only repeat the tag.
            one = replace(one, source="", place=one.place and f"made at {one.place}")
        yield f"{quoted(tag)} is {printable(str(one))}.{verdict}"
    if rest := known[_MOST:]:
        yield f"The snapshot describes {plural(len(rest), 'more stage')}."


def _verdict(snapshot: Snapshot, tag: str) -> str:
    graph, loop, _ = slowest_loop(snapshot, tag)
    pace = too_short(snapshot, graph, loop) or pace_of(snapshot, graph, loop)
    cause = f", at {quoted(pace.bottleneck)}" if pace.bottleneck else ""
    return "" if pace.verdict == "unknown" else f" It is {pace.verdict}{cause}."
