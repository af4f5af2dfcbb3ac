"""The Report, and its text and JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from typing import Literal

from pipestats.diagnosis.rows import StageRow
from pipestats.diagnosis.stalls import Stall
from pipestats.diagnosis.trace import trace
from pipestats.stats import Finding, Snapshot, codec, text

Verdict = Literal["input-bound", "consumer-bound", "stalled", "unknown"]

HEADINGS = ("stage", "where", "in", "out", "rate", "self/elem", "cpu", "share")
_STACK_LINES = 8


@dataclass(frozen=True, repr=False)
class Report:
    """The verdict on a pipeline, its evidence, and the next step."""

    root: str | None  # the stage that the verdict is about
    verdict: Verdict
    bottleneck: str | None
    wait_fraction: float | None  # of the loop's time in steady state; None if it isn't known
    max_speedup: float | None  # if the bottleneck, or without one all input, took no time
    nonfinite_origin: Finding | None
    stalls: tuple[Stall, ...]
    straggler: str | None  # a worker or host that is much slower than its peers
    startup_seconds: float | None  # before a pass's first element, on average
    measuring_seconds: float  # an estimate of what pipestats itself took, in all workers
    headline: str
    stages: tuple[StageRow, ...]
    advice: tuple[str, ...]
    snapshot: Snapshot = field(compare=False)

    def __str__(self) -> str:
        lines = text.wrap(f"{self.verdict.upper()}: {self.headline}", "  ")
        for stall in [stall for stall in self.stalls if stall.stack][:1]:
            stack = (stall.stack or "").splitlines()[-_STACK_LINES:]
            lines += [text.clip(text.printable(line), text.COLUMNS) for line in stack]
        if self.stages:
            table: list[tuple[str, ...]] = [(*HEADINGS, "")]
            for row in self.stages:
                name, *figures = cells(row)
                mark = "<-" if row.tag == self.bottleneck else ""
                table.append(("  " * min(row.depth, 6) + name, *figures, mark))
            for line in text.columns(table, left=2):
                fits = line.endswith("<-") and text.width(line) + 11 <= text.COLUMNS
                lines.append(line + " bottleneck" if fits else line)
        for sentence in self.advice:
            lines += text.wrap(sentence, "  ")
        return "\n".join(lines)

    __repr__ = __str__

    def to_json(self) -> str:
        names = [spec.name for spec in fields(self) if spec.name != "snapshot"]
        return json.dumps({name: codec.encode(getattr(self, name)) for name in names}, indent=2)

    def to_html(self) -> str:
        """One self-contained page."""
        from pipestats.diagnosis.html import page

        return page(self)

    def _repr_html_(self) -> str:
        from pipestats.diagnosis.html import fragment

        return fragment(self)

    def to_trace(self) -> str:
        """The latest elements of every stage and worker, as a Chrome trace that Perfetto opens."""
        return trace(self.snapshot)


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
