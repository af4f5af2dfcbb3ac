"""The whole run: the loop's time, each stage's rate and self time, the events and the epochs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from pipestats.diagnosis.report import Report
from pipestats.render.html.markup import Markup, element, name_cell, note, row, svg, table
from pipestats.stats import text
from pipestats.stats.history import Epochs, Event, Events, History

if TYPE_CHECKING:
    from pipestats.stats.history import Floats

_WIDTH, _HEIGHT, _LABEL = 330, 34, 62
_LEAST_BINS = 4  # A shorter run shows whole in the workers' timeline.
_LISTED = 4  # The table gives this many moments of each kind of event. The charts mark all.


class _Charts:
    """Charts that share the run's time axis, with lines at its epochs, events and slowdown."""

    def __init__(self, report: Report, histories: list[History]) -> None:
        snapshot = report.snapshot
        self.start = min(history.start for history in histories)
        self.end = max(lane.last for lane in snapshot.lanes)
        marks = [(e.time, "ps-event", f"{e.monitor}: {e.name}") for e in _events(report).items]
        marks += [(p.time, "ps-fall", p.kind) for p in report.problems if p.kind == "slowdown"]
        epochs = _epochs(report)
        passes = epochs.table[1:, :2].tolist() if epochs.width == 1 else []
        marks = [
            (began / count, "ps-epoch", "an epoch") for count, began in passes if count
        ] + marks
        self._marks = [
            element("path", element("title", words), d=f"M{self._x(at):.1f} 0v{_HEIGHT}", cls=cls)
            for at, cls, words in marks
        ]

    def _x(self, moment: float) -> float:
        share = (moment - self.start) / max(self.end - self.start, 1e-9)
        return _LABEL + _WIDTH * min(max(share, 0.0), 1.0)

    def axis(self, heading: str) -> Markup:
        labels = [element("text", heading, x=_LABEL, y=12)]
        for share, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
            place = {"x": _LABEL + _WIDTH * share, "y": 28, "text_anchor": anchor, "cls": "ps-note"}
            labels.append(element("text", text.duration((self.end - self.start) * share), **place))
        return svg(_LABEL + _WIDTH, 32, heading, labels)

    def draw(self, history: History, values: Floats, show: Callable[[float], str]) -> Markup:
        top = float(values.max()) or 1.0
        steps = zip(values.tolist(), history.edges[1:].tolist(), strict=True)
        outline = "".join(f"V{_HEIGHT * (1 - v / top):.1f}H{self._x(at):.1f}" for v, at in steps)
        path = f"M{self._x(history.start):.1f} {_HEIGHT}{outline}V{_HEIGHT}z"
        peak = show(float(values.max()))
        label = element("text", peak, x=_LABEL - 6, y=10, text_anchor="end", cls="ps-note")
        area = element("path", d=path, cls="ps-bar")
        return svg(_LABEL + _WIDTH, _HEIGHT, f"Over time, up to {peak}", label, area, self._marks)


def _events(report: Report) -> Events:
    return report.snapshot.program.section(Events)


def _epochs(report: Report) -> Epochs:
    return report.snapshot[report.root].section(Epochs) if report.root else Epochs()


def _ratio(a: Floats, b: Floats) -> Floats:
    return a / np.where(b > 0, b, np.inf)


def _clock(moment: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment))


def charts(report: Report) -> list[Markup]:
    found = {one.tag: report.snapshot[one.tag].section(History) for one in report.stages}
    found = {tag: history for tag, history in found.items() if history.sums}
    if max((len(history.table) for history in found.values()), default=0) < _LEAST_BINS:
        return []
    chart, lines = _Charts(report, list(found.values())), []
    slower = {one.tag for one in report.problems if one.kind == "slowdown"}
    if loop := found.get(report.root or ""):
        wait, gap, steps = map(loop.column, ("wait", "gap", "elements"))
        share = chart.draw(loop, _ratio(wait, wait + gap), lambda v: f"wait {text.percent(v)}")
        work = chart.draw(loop, _ratio(gap, steps), text.duration)
        lines.append(row(("the loop", share, work), "ps-hot" if None in slower else ""))
    for tag, history in found.items():
        counts, own = history.column("elements"), history.column("own")
        # The last bin is only partly over, so its rate is taken over that part.
        seconds = np.diff(np.minimum(history.edges, chart.end)).clip(history.width / 4)
        rate = chart.draw(history, counts / seconds, lambda v: f"{text.amount(v)}/s")
        cells = name_cell(tag), rate, chart.draw(history, _ratio(own, counts), text.duration)
        lines.append(row(cells, "ps-hot" if tag in slower else ""))
    legend = (
        f"The whole run, from {_clock(chart.start)}. A chart goes from 0 to the figure beside it. "
        "The loop's row has its wait for data, and its own time per step. Grey lines are epochs, "
        "dashed ones monitors' events, and a red one a slowdown."
    )
    headings = "stage", chart.axis("elements per second"), chart.axis("self time per element")
    parts = [note(legend), table(headings, lines)]
    kinds: dict[tuple[str, str], list[Event]] = {}
    for event in _events(report).items:
        kinds.setdefault((event.monitor, event.name), []).append(event)
    listed = [
        row((*kind, text.count(sum(one.times for one in own)), _moments(own)))
        for kind, own in kinds.items()
    ]
    if listed:
        parts += element("h3", "Events"), table(("monitor", "event", "times", "at"), listed)
    return parts


def _moments(events: list[Event]) -> str:
    shown = [_clock(event.time) for event in events]
    return ", ".join(shown if len(shown) <= _LISTED else [*shown[: _LISTED - 1], "...", shown[-1]])


def epochs(report: Report) -> list[Markup]:
    found = _epochs(report)
    if len(found.table) < 2:
        return []
    headings = "epoch", "began", "elements", "time", "rate", "start-up", "wait"
    legend = f"The passes of {text.quoted(report.root or '')}. A row of several has their mean."
    return [note(legend), table(headings, _epoch_rows(found))]


def _epoch_rows(epochs: Epochs) -> Iterator[Markup]:
    # Each rank adds its own pass to an epoch.
    loops = max(float(epochs.column("passes").max()) / epochs.width, 1.0)
    for first, (passes, *sums) in zip(epochs.edges.tolist(), epochs.table.tolist(), strict=False):
        if passes:
            began, count, startup, wait, gap = (one / passes for one in sums)
            last = first + (max(round(passes / loops), 1) if epochs.width > 1 else 1)
            name = f"{first + 1:.0f}" + (f"-{last:.0f}" if last > first + 1 else "")
            spent = wait + gap
            rate = f"{text.amount(max(count - 1, 0) / spent)}/s" if spent else "-"
            share = text.percent(wait / spent) if spent else "-"
            figures = text.count(round(count)), text.duration(startup + spent), rate
            when = _clock(began) if epochs.width == 1 else "-"
            yield row((name, when, *figures, text.duration(startup), share))
