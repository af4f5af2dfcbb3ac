"""The report for a terminal, and as JSON."""

from __future__ import annotations

import json
import re
from dataclasses import fields

from pipestats.diagnosis import cost
from pipestats.diagnosis.report import Report
from pipestats.diagnosis.rows import StageRow
from pipestats.render import data
from pipestats.render.lines import costly_lines
from pipestats.stats import codec, text

HEADINGS = ("stage", "where", "in", "out", "rate", "self/elem", "cpu", "share")
_STACK_LINES, _PROBLEMS = 8, 8
_SCREEN = 30  # The fields get what the rest of the report leaves of this many lines.
_MANY_STAGES = 12  # A longer table leaves out its quick steps.
_QUICK = 0.01  # A step is quick if it has less than this share of the stages' time.
_COSTLY_SECONDS = 1.0  # Nobody would change an option to save less measuring than this.
_SENTENCE_END = re.compile(r'(?<=\.) (?=[A-Z"])')


def as_text(report: Report) -> str:
    """What is wrong and what to do comes first, then the evidence, then the small print."""
    advice, notes = _advice_and_notes(report)
    answer = [*_findings(report), *_wrapped(advice), *costly_lines(report)]
    evidence = [*_stages(report), *data.groups(report)]
    small_print = _wrapped(notes)
    evidence += data.fields(report, _SCREEN - 1 - len(answer + evidence + small_print))
    return "\n\n".join("\n".join(part) for part in (answer, evidence + small_print) if part)


def _wrapped(sentences: list[str]) -> list[str]:
    return [line for sentence in sentences for line in text.wrap(sentence, "  ")]


def _advice_and_notes(report: Report) -> tuple[list[str], list[str]]:
    """The cost of measuring is noted only where it is worth acting on."""
    said = further_advice(report)
    end = next((n for n, one in enumerate(said) if one.startswith(cost.OPENING)), len(said))
    advice, notes = said[:end], said[end:]
    has_remedy = any(one.startswith(cost.REMEDY) for one in notes)
    if not has_remedy or report.measuring_seconds < _COSTLY_SECONDS or report.verdict == "unknown":
        notes = notes[1 + has_remedy :]
    return advice, notes


def _findings(report: Report) -> list[str]:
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
    return lines


def _stages(report: Report) -> list[str]:
    quiet = _quiet(report)
    # Every loader has a sampler, which few people wrote or would miss.
    steps = {tag for tag in quiet if not tag.endswith("/sampler")}
    if len(report.stages) - len(quiet - steps) <= _MANY_STAGES or len(steps) < 2:
        quiet, steps = quiet - steps, set()
    rows = [row for row in report.stages if row.tag not in quiet]
    lines = []
    for line in _table(report, rows) if rows else ():
        fits = line.endswith(("<-", "<- loop")) and text.width(line) + 11 <= text.COLUMNS
        lines.append(line + " bottleneck" if fits else line)
    if steps:
        lines.append(f"{len(steps)} quick steps are left out: see the HTML, or report.stages.")
    return lines


def _quiet(report: Report) -> set[str]:
    """The quick steps of a loader or a stream that nothing feeds and no finding is about."""
    snapshot = report.snapshot
    named = {report.root, report.bottleneck, report.loop_bottleneck}
    named |= {problem.tag for problem in report.problems} | {stall.tag for stall in report.stalls}
    named |= {row.feeds for row in report.stages}
    least = _QUICK * sum(stage.self_seconds for stage in snapshot.values())
    return {
        row.tag
        for row in report.stages
        if row.tag not in named and row.tag.rpartition("/")[0] in snapshot
        if row.elements and snapshot[row.tag].self_seconds < least and (row.share or 0) < _QUICK
    }


def _table(report: Report, rows: list[StageRow], short: bool = False) -> list[str]:
    """Where a name would be cut, each tag leaves out the prefix that the one above it has."""
    table: list[tuple[str, ...]] = [(*HEADINGS, "")]
    marks = {report.loop_bottleneck: "<- loop", report.bottleneck: "<-"}
    for row in rows:
        name, *figures = cells(row)
        prefix = row.tag.rpartition("/")[0]
        if short and prefix and f"{row.feeds}/".startswith(f"{prefix}/"):
            name = name[name.rindex("/") :]
        indent = " " * min(row.depth, 9) if short else "  " * min(row.depth, 6)
        table.append((indent + name, *figures, marks.get(row.tag, "")))
        if counts := row_counts(row):
            table.append(("", "(rows)", *counts, *[""] * 5))
    used = [column for n, column in enumerate(zip(*table, strict=True)) if n < 2 or any(column[1:])]
    lines = text.columns(list(zip(*used, strict=True)), left=2)
    fits = all(line.startswith(row[0]) for line, row in zip(lines, table, strict=True))
    return lines if fits or short else _table(report, rows, short=True)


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
