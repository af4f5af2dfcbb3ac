"""The pipeline as a picture: elements flow from left to right, into the loop."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pipestats.diagnosis.report import Report
from pipestats.diagnosis.rows import StageRow
from pipestats.render.html.markup import Markup, element, svg
from pipestats.stats import text

_HEIGHT, _PITCH, _GAP, _MARGIN, _LOOP_WIDTH = 40, 47, 56, 14, 130
_CHARACTER = 7.3  # pixels, generously: no script is there to measure text
_LONGEST = 30


def picture(report: Report) -> Markup:
    rows = list(report.stages)
    notes = {row.tag: _note(report, row) for row in rows}
    widths = [0.0] * (1 + max(row.depth for row in rows))
    for row in rows:
        name = text.width(_label(row)) * _CHARACTER
        widths[row.depth] = max(widths[row.depth], name + 22, len(notes[row.tag][0]) * 6.3 + 22)
    lefts = [_MARGIN + sum(w + _GAP for w in widths[depth + 1 :]) for depth in range(len(widths))]
    middles, height = _middles(rows)
    carried: Any = Counter()  # the share of the wait that lies in or behind each stage
    hot = {report.bottleneck}
    for row in reversed(rows):
        carried[row.tag] += row.share or 0
        carried[row.feeds] += carried[row.tag]
        hot |= {row.feeds} if row.tag in hot and row.feeds else set()
    edges, nodes, width = [], [], lefts[0] + widths[0] + _MARGIN
    for row in rows:
        left, y, wide = lefts[row.depth], middles[row.tag], widths[row.depth]
        nodes.append(_node(left, y, wide, _label(row), *notes[row.tag], row.tag))
        if row.feeds is None and row.tag != report.root:
            continue
        x, to = left + wide, middles[row.feeds or row.tag]
        curve = f"M{x:.0f} {y:.0f}c{_GAP / 2} 0 {_GAP / 2} {to - y:.0f} {_GAP} {to - y:.0f}"
        cls = "ps-edge ps-hot" if row.tag in hot else "ps-edge"
        edges.append(element("path", d=curve, cls=cls, stroke_width=1.5 + 12.0 * carried[row.tag]))
        if row.feeds is None:
            wait = report.wait_fraction
            note = "" if wait is None else f"waits {text.percent(wait)}"
            nodes.append(_node(x + _GAP, y, _LOOP_WIDTH, "your loop", note, "ps-loop", "your loop"))
            width += _GAP + _LOOP_WIDTH
    return element("div", svg(width, height, "The pipeline", edges, nodes), cls="ps-scroll")


def _middles(rows: list[StageRow]) -> tuple[dict[str, float], float]:
    """Sources get a line each, and a stage sits midway between its producers. Also the height."""
    fed = {row.feeds for row in rows}
    sources = [row.tag for row in rows if row.tag not in fed]
    middles = {tag: (line + 0.5) * _PITCH for line, tag in enumerate(sources)}
    behind: dict[str | None, list[float]] = {}
    for row in reversed(rows):
        if lines := behind.get(row.tag):
            middles[row.tag] = (min(lines) + max(lines)) / 2
        behind.setdefault(row.feeds, []).append(middles[row.tag])
    return middles, len(sources) * _PITCH


def _label(row: StageRow) -> str:
    return text.clip(text.printable(row.tag), _LONGEST)


def _note(report: Report, row: StageRow) -> tuple[str, str]:
    """A node's second line and its class. Words say what the colour says."""
    own, origin = row.self_seconds_per_element, report.nonfinite_origin
    parts = ["no elements" if own is None else f"{text.duration(own)} each"]
    cls = ""
    if row.tag == report.bottleneck:
        parts, cls = ["bottleneck", *parts], "ps-hot"
    if origin and origin.tag == row.tag:
        parts, cls = [f"first {origin.label}", *parts], "ps-bad"
    if stalls := [stall for stall in report.stalls if stall.tag == row.tag]:
        parts, cls = ["died here" if stalls[0].dead else "stalled", *parts], "ps-bad"
    return " · ".join(parts), cls


def _node(x: float, y: float, width: float, name: str, note: str, cls: str, title: str) -> Markup:
    return element(
        "g",
        element("title", title),
        element("rect", x=x, y=y - _HEIGHT / 2, width=width, height=_HEIGHT, rx=6),
        element("text", name, x=x + 11, y=y - (3 if note else -4)),
        element("text", note, x=x + 11, y=y + 12, cls="ps-note"),
        cls=f"ps-node {cls}".strip(),
    )
