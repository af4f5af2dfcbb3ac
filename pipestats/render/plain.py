"""The report for a terminal, and as JSON."""

from __future__ import annotations

import json
import re
from dataclasses import fields

from pipestats.diagnosis.report import Report
from pipestats.diagnosis.rows import StageRow
from pipestats.render import data
from pipestats.render.lines import as_text as costly_lines
from pipestats.stats import codec, text

HEADINGS = ("stage", "where", "in", "out", "rate", "self/elem", "cpu", "share")
_STACK_LINES, _PROBLEMS = 8, 8
_SENTENCE_END = re.compile(r'(?<=\.) (?=[A-Z"])')


def as_text(report: Report) -> str:
    lines = []
    for problem in report.problems[:_PROBLEMS]:
        first, *rest = _SENTENCE_END.split(str(problem))
        for sentence in (first, *(f"  {one}" for one in rest)):
            lines += text.wrap(sentence, "  ")
    if len(report.problems) > _PROBLEMS:
        more = text.plural(len(report.problems) - _PROBLEMS, "more problem")
        lines.append(f"The HTML and the JSON list {more}.")
    lines += text.wrap(f"{report.verdict.upper()}: {report.headline}", "  ")
    for stall in [stall for stall in report.stalls if stall.stack][:1]:
        stack = (stall.stack or "").splitlines()[-_STACK_LINES:]
        lines += [text.clip(text.printable(line), text.COLUMNS) for line in stack]
    if report.stages:
        for line in _table(report):
            fits = line.endswith(("<-", "<- loop")) and text.width(line) + 11 <= text.COLUMNS
            lines.append(line + " bottleneck" if fits else line)
    lines += costly_lines(report)
    lines += data.groups(report) + data.fields(report)
    for sentence in further_advice(report):
        lines += text.wrap(sentence, "  ")
    return "\n".join(lines)


def _table(report: Report, short: bool = False) -> list[str]:
    """Where a name would be cut, each tag leaves out the prefix that the one above it has."""
    table: list[tuple[str, ...]] = [(*HEADINGS, "")]
    marks = {report.loop_bottleneck: "<- loop", report.bottleneck: "<-"}
    for row in report.stages:
        name, *figures = cells(row)
        prefix = row.tag.rpartition("/")[0]
        if short and prefix and f"{row.feeds}/".startswith(f"{prefix}/"):
            name = name[name.rindex("/") :]
        indent = " " * min(row.depth, 9) if short else "  " * min(row.depth, 6)
        table.append((indent + name, *figures, marks.get(row.tag, "")))
        if counts := row_counts(row):
            table.append(("", "(rows)", *counts, *[""] * 5))
    lines = text.columns(table, left=2)
    fits = all(line.startswith(row[0]) for line, row in zip(lines, table, strict=True))
    return lines if fits or short else _table(report, short=True)


def further_advice(report: Report) -> list[str]:
    """The sentences that no problem has said already."""
    said = " ".join(problem.message for problem in report.problems)
    errors = re.compile(r'".*" raised [\d,]+ errors?\.')
    has_errors = any(problem.kind == "error" and problem.tag for problem in report.problems)
    return [s for s in report.advice if s not in said and not (has_errors and errors.fullmatch(s))]


def as_json(report: Report) -> str:
    names = [spec.name for spec in fields(report) if spec.name != "snapshot"]
    names.append("lines")
    return json.dumps({name: codec.encode(getattr(report, name)) for name in names}, indent=2)


def cells(row: StageRow) -> list[str]:
    """A row in human units, under HEADINGS."""
    rate, own = row.elements_per_second, row.self_seconds_per_element
    return [
        text.printable(row.tag),
        text.printable(row.where),
        "" if row.elements_in is None else text.count(row.elements_in),
        text.count(row.elements),
        "" if rate is None else f"{text.amount(rate)}/s",
        "" if own is None else text.duration(own),
        "" if row.cpu_share is None else text.percent(row.cpu_share),
        "" if row.share is None else text.percent(row.share),
    ]


def row_counts(row: StageRow) -> list[str]:
    """The rows in and out, on each side where they aren't simply the elements."""
    sides = (row.rows_in, row.elements_in), (row.rows, row.elements)
    counts = ["" if rows in (None, elements) else text.count(rows or 0) for rows, elements in sides]
    # A stage that only makes batches of its elements has lost none, and needs no second line.
    batches = not counts[0] and (row.rows == row.rows_in or row.tag.endswith("/sampler"))
    return counts if any(counts) and not batches else []
