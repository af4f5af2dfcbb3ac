"""The costly functions' source, with each line's share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pipestats.diagnosis.lines import owner, shares
from pipestats.diagnosis.report import Report
from pipestats.render.html import charts
from pipestats.render.html.markup import Markup, element, note, row, table
from pipestats.render.lines import blamed, unseen
from pipestats.stats import StageStats, text
from pipestats.stats.lines import Function

_LEAST_FUNCTION, _LEAST_LINE, _HOT = 0.05, 0.005, 0.2  # These are shares of the stage's time.
_MOST_FUNCTIONS, _NEAR = 6, 8  # Only source within so many lines of a costly one is shown.
_NOTE = (
    "Shares of the stage's own time, from a few calls that were timed line by line. A share in "
    "brackets passed in a function that the line called, and is counted there."
)


def listings(report: Report) -> list[Markup]:
    """For the stages that the verdict names, or else for the one with the costliest line."""
    parts: list[Markup] = []
    for tag in blamed(report) or [line.tag for line in report.lines[:1]]:
        parts += _stage(tag, report.snapshot[tag])
    return parts and [note(_NOTE), *parts]


def _stage(tag: str, stage: StageStats) -> Iterator[Markup]:
    own: dict[Function, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    called: dict[Function, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    totals: dict[Function, float] = defaultdict(float)
    ends: dict[tuple[Function, int], int] = {}
    for path, share in shares(stage).items():
        *callers, (function, first, last) = path[: owner(path) + 1]
        own[function][first] += share
        if last > first and share >= _LEAST_LINE:
            ends[function, first] = max(last, ends.get((function, first), 0))
        for caller, line in {site[:2] for site in callers} - {(function, first)}:
            called[caller][line] += share
        for one in dict.fromkeys([*(site[0] for site in callers), function]):
            totals[one] += share
    for function in sorted(totals, key=lambda one: -round(totals[one], 6))[:_MOST_FUNCTIONS]:
        if totals[function] >= _LEAST_FUNCTION:
            yield element("h3", f"{text.quoted(tag)}: {function.name} in {function.file}")
            rows = _rows(function, own[function], called[function], ends)
            yield element("div", table(("line", "share", "", "source"), rows), cls="ps-source")
    if remark := unseen(stage):
        yield note(remark)


def _rows(
    function: Function,
    own: dict[int, float],
    called: dict[int, float],
    ends: dict[tuple[Function, int], int],
) -> Iterator[Markup]:
    source = dict(enumerate(function.source.split("\n"), function.line))
    costly = {line for part in (own, called) for line in part if part[line] >= _LEAST_LINE}
    near = {line for line in source if any(abs(line - one) <= _NEAR for one in costly)}
    for line in sorted(costly | near | {function.line}):
        share, below = own.get(line, 0.0), called.get(line, 0.0)
        figures = [text.percent(share)] if share >= _LEAST_LINE else []
        bar = charts.bar(share) if figures else ""
        figures += [f"({text.percent(below)})"] if below >= _LEAST_LINE else []
        number = f"{line}-{ends[function, line]}" if (function, line) in ends else str(line)
        code = element("code", source.get(line, "").expandtabs(4))
        yield row((number, " ".join(figures), bar, code), "ps-hot" if share >= _HOT else "")
