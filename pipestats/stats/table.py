"""A snapshot as a table of 80 columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pipestats.stats import text
from pipestats.stats.stage import StageStats


def table(stages: Mapping[str, StageStats]) -> str:
    if not stages:
        return "No stages: wrap an iterable with pipestats.watch()."
    rows = [("stage", "elements", "rows", "size", "p50 latency", "p99", "self time")]
    notes = []
    for tag, stage in stages.items():
        latency = stage.latency_seconds
        rows.append(
            (
                text.printable(tag),
                text.count(stage.elements),
                text.count(stage.rows),
                text.size(stage.size_bytes.sum) if stage.size_bytes.count else "-",
                text.duration(latency.quantile(0.5)),
                text.duration(latency.quantile(0.99)),
                text.duration(stage.self_seconds),
            )
        )
        for name, group in stage.groups.items():
            size = text.size(group.size_bytes) if stage.size_bytes.count else "-"
            counts = text.count(group.elements), text.count(group.rows)
            rows.append((f"  {text.printable(name)}", *counts, size, "", "", ""))
        if remarks := ", ".join(_remarks(stage)):
            notes += text.wrap(f"{text.printable(tag)}: {remarks}", "  ")
    return "\n".join(text.columns(rows) + notes)


def _remarks(stage: StageStats) -> Iterator[str]:
    for number, name in (
        (stage.nan, "NaN"),
        (stage.inf, "Inf"),
        (stage.unsized, "unsized"),
        (stage.unscanned, "unscanned"),
    ):
        if number:
            yield f"{number:,} {name}"
    for number, name in (
        (stage.nulls, "null"),
        (stage.errors, "error"),
        (stage.failures, "measuring failure"),
    ):
        if number:
            yield text.plural(number, name)
    if stage.buffer:
        yield f"buffer {text.percent(stage.buffer.utilization)} full on average"
    if finding := stage.first_nonfinite:
        yield f"first {finding.label} at {finding.place}"
