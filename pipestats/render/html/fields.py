"""A table of each stage's fields, with a small histogram for each."""

from __future__ import annotations

import numpy as np

from pipestats.diagnosis.report import Report
from pipestats.render import data
from pipestats.render.html.charts import columns
from pipestats.render.html.markup import Markup, element, name_cell, note, row, table
from pipestats.stats import Histogram, text
from pipestats.stats.fields import FieldStats

_BINS, _WIDTH = 32, 190
_OPEN = 30  # A stage's further fields are folded away.
_LABELS = 3  # This many of the commonest labels are written out, and each bar names its own.
_MOST_LABELS = 100  # Whole numbers with more values than this are drawn as amounts.
_HEADINGS = (*data.HEADINGS[:2], "values", *data.HEADINGS[2:], "from min to max")


def tables(report: Report) -> list[Markup]:
    parts = []
    bad = {(problem.tag, problem.field) for problem in report.problems}
    for tag, fields in data.ranked(report).items():
        lines = [_row(path, field, (tag, path) in bad) for path, field in fields]
        parts += [element("h3", tag), table(_HEADINGS, lines[:_OPEN])]
        if rest := lines[_OPEN:]:
            summary = element("summary", text.plural(len(rest), "more field"))
            parts.append(element("details", summary, table(_HEADINGS, rest)))
    legend = note("Point at a bar for its figures. Text shows only lengths.")
    return [legend, element("div", parts, cls="ps-fields")] if parts else []


def _row(path: str, field: FieldStats, has_problem: bool) -> Markup:
    name, kind, *figures = data.cells(path, field)
    cells = name_cell(name), kind, text.count(field.count), *figures, _chart(field)
    return row(cells, "ps-hot" if has_problem else "")


def _chart(field: FieldStats) -> str:
    counts = field.counts
    if counts and max(counts) - min(counts) < _MOST_LABELS:
        return _labels(counts)
    if field.finite:
        return _numbers(field)
    return _lengths(field.lengths) if field.lengths.count else ""


def _labels(counts: dict[int, int]) -> Markup:
    words = {value: f"{value}: {text.count(count)}" for value, count in counts.items()}
    values = range(min(counts), max(counts) + 1)
    chart = columns([(counts.get(value, 0), words.get(value, "")) for value in values], _WIDTH)
    commonest = [words[value] for value in sorted(counts, key=lambda v: -counts[v])[:_LABELS]]
    caption = " · ".join(commonest + ["…"] * (len(counts) > _LABELS))
    return element("div", chart, element("span", caption, cls="ps-labels"))


def _numbers(field: FieldStats) -> Markup:
    # The extremes are weighted rather than subtracted, since their distance may overflow.
    steps = [step / _BINS for step in range(1, _BINS)]
    bounds = [field.min * (1 - step) + field.max * step for step in steps]
    shares = np.diff([0.0, *field.shares_at_most(bounds), 1.0]).tolist()
    # The sketch may have dropped the extremes, which are known to be there.
    for end in (0, -1) if field.min < field.max else ():
        shares[end] = max(shares[end], 1 / field.finite)
    ends = (data.number(field, bound) for bound in (*bounds, field.max))
    bins = zip(shares, ends, strict=True)
    return columns([(share, f"about {share:.1%} up to {end}") for share, end in bins], _WIDTH)


def _lengths(lengths: Histogram) -> Markup:
    bounds = np.unique(np.linspace(lengths.lowest, lengths.highest, _BINS).astype(int)).tolist()
    counts = np.diff([0, *lengths.at_most(bounds[:-1]), lengths.count]).tolist()
    bins = zip(counts, bounds, strict=True)
    return columns([(n, f"about {n:,} of a length up to {bound:,}") for n, bound in bins], _WIDTH)
