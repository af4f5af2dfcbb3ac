"""What each worker did during the latest elements."""

from __future__ import annotations

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.report import Report
from pipestats.render.html.markup import Markup, element, note, svg
from pipestats.render.html.style import HUES
from pipestats.stats import Lane, Role, text

_LEFT, _WIDTH, _PITCH, _HEIGHT = 130, 820, 26, 18
_MOST_WORKERS = 32


def timeline(report: Report) -> list[Markup]:
    """A note, the chart and its legend; nothing if no stage has kept an element's times."""
    lanes = [lane for lane in report.snapshot.lanes if len(lane.timeline)]
    if not lanes:
        return []
    # The chart starts where every lane has times, since missing ones would look like idle time.
    start = figures.whole_from(lanes) or float(min(lane.timeline[:, 0].min() for lane in lanes))
    seconds = float(max(lane.timeline[:, 1].max() for lane in lanes)) - start
    if seconds <= 0:
        return []
    places = {row.tag: place for place, row in enumerate(report.stages)}
    # Outer stages first, so that those nested in them are painted over them.
    lanes = [lane for lane in lanes if lane.timeline[:, 1].max() > start]
    lanes.sort(key=lambda lane: places[lane.tag])
    workers = sorted(
        figures.by_owner(lanes),
        key=lambda own: (own[0].owner.role != Role.MAIN, len(own[0].worker), own[0].worker),
    )
    shown = workers[:_MOST_WORKERS]
    hues = _hues(report, [lane for own in shown for lane in own])
    height, marks = len(shown) * _PITCH, []
    for quarter in range(5):
        x, label = _LEFT + _WIDTH * quarter / 4, text.duration(seconds * quarter / 4)
        marks.append(element("path", d=f"M{x} 0v{height}", cls="ps-grid"))
        marks.append(
            element("text", label, x=x, y=height + 14, text_anchor="middle", cls="ps-note")
        )
    for line, own in enumerate(shown):
        y, name = line * _PITCH + 4, text.clip(text.printable(own[0].worker), 17)
        marks.append(element("text", name, x=_LEFT - 10, y=y + 13, text_anchor="end"))
        marks += [_slices(lane, start, seconds, y, hues[lane.tag]) for lane in own]
    caption = f"The last {text.duration(seconds)} of finished elements. Blank is time in no stage."
    if len(workers) > len(shown):
        caption += f" It shows {len(shown)} of {len(workers)} workers."
    chart = svg(_LEFT + _WIDTH + 36, height + 18, "The workers' timeline", marks)
    keys = (element("span", element("i", cls=hue), tag) for tag, hue in hues.items())
    return [
        note(caption),
        element("div", chart, cls="ps-scroll"),
        element("div", keys, cls="ps-legend"),
    ]


def _hues(report: Report, lanes: list[Lane]) -> dict[str, str]:
    special = {report.root: "wait", report.bottleneck: "hot"}
    tags = list(figures.by_tag(lanes))
    plain = {tag: str(n % HUES) for n, tag in enumerate(t for t in tags if t not in special)}
    return {tag: f"ps-hue-{special.get(tag) or plain[tag]}" for tag in tags}


def _slices(lane: Lane, start: float, seconds: float, y: int, hue: str) -> Markup:
    times = figures.union(lane.timeline[lane.timeline[:, 1] > start])
    pixels = np.clip((times - start) / seconds, 0, 1) * _WIDTH + _LEFT
    path = "".join(
        f"M{left:.2f} {y}H{max(right, left + 0.05):.2f}v{_HEIGHT}H{left:.2f}z"
        for left, right in pixels.tolist()
    )
    return element("path", element("title", lane.tag), d=path, cls=f"ps-slices {hue}")
