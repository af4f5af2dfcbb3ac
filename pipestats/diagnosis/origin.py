"""Where a NaN or Inf first appears, in pipeline order."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cmp_to_key

from pipestats.diagnosis.graph import Graph, by_host
from pipestats.diagnosis.lanes import STREAMS, by_tag, grouped, timeline
from pipestats.stats import Finding, Kind, Lane, Snapshot, text
from pipestats.stats.text import quoted


def _predecessors(snapshot: Snapshot) -> dict[str, list[str]]:
    """For each stage, those that its input passed through just before, nearest first."""
    before: dict[str, list[str]] = {tag: [] for tag in snapshot}
    for graph in by_host(snapshot.lanes).values():
        for tag, own in by_tag(graph.lanes).items():
            before[tag] += reversed(_in_order(snapshot, graph, graph.producers(own)))
        earlier: dict[str, list[str]] = {}
        # Of the stages that run one after another in one place, each may feed a later function.
        for row in grouped(graph.lanes, lambda lane: (lane.owner, lane.caller)).values():
            order = _in_order(snapshot, graph, row)
            for lane in row:
                if lane.kind not in STREAMS:
                    earlier[lane.tag] = order[: order.index(lane.tag)][::-1]
                    before[lane.tag] += earlier[lane.tag]
        # A span passes no data on, so what runs inside it gets its input from before it.
        spans = {lane.tag for lane in graph.lanes if lane.kind == Kind.SPAN}
        for lane in graph.lanes:
            if lane.kind not in STREAMS and lane.caller in spans:
                before[lane.tag] += earlier.get(str(lane.caller), ())
    return before


def _in_order(snapshot: Snapshot, graph: Graph, lanes: list[Lane]) -> list[str]:
    """The tags in pipeline order. First calls mislead where an augmentation skips samples."""
    stages = by_tag(sorted(lanes, key=lambda lane: lane.first or float("inf")))

    def compare(one: str, other: str) -> int:
        mine, theirs = (snapshot[tag].first_nonfinite for tag in (one, other))
        if not mine or not theirs:
            return 0
        places = {(b.owner, b.caller): b for b in stages[other]}
        a = next((a for a in stages[one] if (a.owner, a.caller) in places), None)
        # The findings must agree, since a stage that runs first may be handling the last element.
        lateness = _lateness(graph, a, places[a.owner, a.caller]) if a else 0
        return lateness if lateness * (mine.time - theirs.time) > 0 else 0

    return sorted(stages, key=cmp_to_key(compare))


def _lateness(graph: Graph, a: Lane, b: Lane) -> int:
    """Above 0 if `a` runs after `b` within an element of the stage around or before them."""
    beside = [c for c in graph.lanes if c.owner == a.owner and c is not a and c is not b]
    frames = [c for c in beside if c.tag == a.caller] or [
        c for c in beside if c.caller == a.caller and c.kind in STREAMS
    ]
    if not frames or a.kind != Kind.CALL or b.kind != Kind.CALL:
        return 0
    bounds = timeline(frames[:1])[:, 1]
    spans: list[dict[int, tuple[float, float]]] = [{}, {}]
    for lane, span in zip((a, b), spans, strict=True):
        ends = lane.timeline[:, 1]
        for frame, end in zip(bounds.searchsorted(ends).tolist(), ends.tolist(), strict=True):
            span[frame] = span.get(frame, (end,))[0], end
    both = spans[0].keys() & spans[1].keys() - {0}
    return sum(
        (x > y) - (x < y) for n in both for x, y in zip(spans[0][n], spans[1][n], strict=True)
    )


def _ancestors(tag: str, before: dict[str, list[str]]) -> list[str]:
    found = [tag]
    for known in found:
        found += [other for other in dict.fromkeys(before.get(known, ())) if other not in found]
    return found[1:]


def upstream_stages(snapshot: Snapshot) -> dict[str, list[str]]:
    """For each stage, all those that its input has passed through."""
    before = _predecessors(snapshot)
    return {tag: _ancestors(tag, before) for tag in snapshot}


def nonfinite_origin(snapshot: Snapshot, tags: Collection[str] | None = None) -> Finding | None:
    """The first finding of the most upstream stage that has one."""
    findings = {
        tag: stage.first_nonfinite
        for tag, stage in snapshot.items()
        if stage.first_nonfinite and (tags is None or tag in tags)
    }
    if len(findings) < 2:
        return next(iter(findings.values()), None)
    before = _predecessors(snapshot)

    def rank(tag: str) -> tuple[int, float]:
        return sum(other in findings for other in _ancestors(tag, before)), findings[tag].time

    return findings[min(findings, key=rank)]


def _stage_before(snapshot: Snapshot, tag: str) -> tuple[str | None, str | None]:
    """The nearest stage upstream that scans, and the nearest that doesn't if it comes first."""
    unscanned = None
    for other in _ancestors(tag, _predecessors(snapshot)):
        if snapshot[other].scans:
            return other, unscanned
        if any(lane.kind.makes_data for lane in snapshot[other].lanes):
            unscanned = unscanned or other
    return None, unscanned


def input_caveat(snapshot: Snapshot, tag: str) -> str:
    """Nothing looks at a sample between the dataset's own code and its first transform."""
    lanes = snapshot[tag].lanes
    in_dataset = any(a.kind == Kind.CALL and str(a.caller).endswith("/fetch") for a in lanes)
    if in_dataset and not _ancestors(tag, _predecessors(snapshot)):
        return "That is the first transform, so the sample may have been read that way."
    return ""


def sentences(snapshot: Snapshot, finding: Finding) -> Iterator[str]:
    yield f"{finding.label} first appears in {quoted(finding.tag)}: {finding.place}."
    scanned, unscanned = _stage_before(snapshot, finding.tag)
    if scanned and (nulls := snapshot[scanned].nulls) and finding.kind == "nan":
        yield (
            f"{quoted(scanned)} before it held {text.plural(nulls, 'null')}, and a conversion to "
            "floats turns nulls into NaN."
        )
    elif unscanned:
        yield f'{quoted(unscanned)} before it isn\'t scanned: give it on_nonfinite="count".'
    elif caveat := input_caveat(snapshot, finding.tag):
        yield caveat
