"""What the elements hold, for a terminal: groups and fields, in a bounded number of lines."""

from __future__ import annotations

import math
from datetime import datetime, timezone

from pipestats.diagnosis.report import Report
from pipestats.stats import text
from pipestats.stats.fields import TIME_TYPES, FieldStats

HEADINGS = ("field", "type", "missing", "min", "mean", "max", "distinct")
_GROUPS, _STAGES = 5, 3  # the most groups named for a stage, and the most tables of fields
_FIELDS, _LEAST_FIELDS = 20, 4  # the most fields in all tables, and the least room for one table
_LONGEST_TYPE = 20
_LAST_DATE = 2.5e11  # Python's dates end soon after this many seconds.


def groups(report: Report) -> list[str]:
    lines = []
    for row in report.stages:
        found = sorted(report.snapshot[row.tag].groups.items(), key=lambda one: -one[1].rows)
        total = sum(group.rows for _, group in found) or 1
        parts = [
            f"{text.printable(name)} {text.count(group.rows)} ({text.percent(group.rows / total)})"
            for name, group in found[:_GROUPS]
        ]
        if len(found) > _GROUPS:
            parts.append(f"and {len(found) - _GROUPS} more")
        if parts:
            lines += text.wrap(f"Rows of {text.quoted(row.tag)} by group: {', '.join(parts)}", "  ")
    return lines


def fields(report: Report, room: int) -> list[str]:
    """The tables keep to `room` lines, but the first one is always shown."""
    stages = ranked(report)
    # A table has two lines of headings, and one line says what is left out.
    count = min(max((room - 1) // (_LEAST_FIELDS + 2), 1), _STAGES)
    tags, lines = list(stages)[:count], []
    most = min(max(room - 1 - 2 * len(tags), _LEAST_FIELDS), _FIELDS)
    left = sum(map(len, stages.values()))
    for done, tag in enumerate(tags):
        shown = stages[tag][: most // (len(tags) - done)]
        most -= len(shown)
        left -= len(shown)
        lines += text.wrap(f"Fields of {text.quoted(tag)}:", "  ")
        table = [HEADINGS, *(cells(*one) for one in shown)]
        lines += [f"  {line}" for line in text.columns(table, left=2, room=text.COLUMNS - 2)]
    if left:
        lines.append(f"{text.plural(left, 'more field')}: see the HTML, or snapshot[tag].fields.")
    return lines


def ranked(report: Report) -> dict[str, list[tuple[str, FieldStats]]]:
    """The stages that have fields. Those stages and fields that have a problem come first."""
    bad = {(problem.tag, problem.field) for problem in report.problems if problem.field is not None}
    bad_tags = {tag for tag, _ in bad}
    return {
        tag: sorted(found.items(), key=lambda one: (tag, one[0]) not in bad)
        for tag in sorted((row.tag for row in report.stages), key=lambda tag: tag not in bad_tags)
        if (found := report.snapshot[tag].fields)
    }


def cells(path: str, field: FieldStats) -> tuple[str, ...]:
    """A field in human units, under HEADINGS. One without numbers shows its lengths."""
    figures = [number(field, value) for value in (field.min, field.mean, field.max)]
    if not field.finite and (lengths := field.lengths).count:
        figures = [f"len {_short(value)}" for value in (lengths.min, lengths.mean, lengths.max)]
    share, distinct = field.missing / (field.count or 1), field.distinct
    missing = "<1%" if 0 < share < 0.01 else text.percent(share) if field.count else ""
    # Without counts the figure is an estimate, whose last digits mean nothing.
    many = "" if not distinct else f"{distinct:,}" if field.whole else f"~{_rounded(distinct)}"
    return text.printable(path) or "(element)", _type(field), missing, *figures, many


def number(field: FieldStats, value: float) -> str:
    is_time = all(name.startswith(TIME_TYPES) for name in field.dtypes)
    if is_time and field.dtypes and -_LAST_DATE / 5 < value < _LAST_DATE:
        return datetime.fromtimestamp(value, timezone.utc).date().isoformat()
    return _short(value)


def _short(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.{3 + (abs(value) >= 1)}g}"


def _rounded(count: int) -> str:
    return str(count) if count < 1000 else text.amount(count)


def _type(field: FieldStats) -> str:
    """The types, and the shape with a question mark for each length that varies."""
    names = sorted(field.dtypes, key=lambda name: -field.dtypes[name])
    kinds = "|".join(dict.fromkeys(n if n.startswith("list") else n.split("[")[0] for n in names))
    shapes = [shape for shape in field.shapes if shape != (-1,)]
    axes = [str(axis[0]) if len(set(axis)) == 1 else "?" for axis in zip(*shapes, strict=False)]
    shape = "x".join(axes) if len(set(map(len, shapes))) < 2 else "..."
    return text.clip(text.printable(f"{kinds or 'null'} {shape}".strip()), _LONGEST_TYPE)
