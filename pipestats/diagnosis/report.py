"""The Report: a plain value. `render` gives it its forms."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Literal

from pipestats import hooks
from pipestats.diagnosis.lines import Line, lines
from pipestats.diagnosis.problems import Problem
from pipestats.diagnosis.rows import StageRow
from pipestats.diagnosis.speed.loop import slowest_loop
from pipestats.diagnosis.speed.workers import loader_model
from pipestats.diagnosis.stalls import Stall
from pipestats.stats import Finding, Snapshot

Verdict = Literal["input-bound", "consumer-bound", "stalled", "unknown", "idle"]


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
    problems: tuple[Problem, ...] = ()  # The gravest comes first.
    last_batch: tuple[int | str | None, ...] | None = None  # its samples' indices in the dataset
    loop_bottleneck: str | None = None  # the stage or span with most of the loop's own work

    def speedup_with(self, *, workers: int) -> float | None:
        """The whole run's speed with that many loader workers, over today's; None if unknown."""
        if isinstance(workers, bool) or not isinstance(workers, Integral):
            raise TypeError(f"workers must be a whole number, not {type(workers).__name__}")
        if workers < 0:
            raise ValueError(f"workers must be 0 or more, not {workers}")
        # Workers that repeat each other's elements would give a run of another length.
        if self.verdict == "unknown" or any(one.kind == "duplicates" for one in self.problems):
            return None
        loader = loader_model(self.snapshot, *slowest_loop(self.snapshot, self.root)[:2])
        return loader.speedup(int(workers)) if loader else None

    @cached_property
    def lines(self) -> tuple[Line, ...]:
        """Where the stages with `lines=True` spend their own time, the costliest line first."""
        return lines(self.snapshot)

    def __str__(self) -> str:
        return _rendered("as_text", self)

    __repr__ = __str__

    def to_json(self) -> str:
        return _rendered("as_json", self)

    def to_html(self) -> str:
        """One self-contained page."""
        return _rendered("page", self)

    def _repr_html_(self) -> str:
        return _rendered("fragment", self)

    def to_trace(self) -> str:
        """The latest elements of every stage and worker, as a Chrome trace that Perfetto opens."""
        return _rendered("trace", self.snapshot)


def _rendered(form: str, value: object) -> str:
    return str(getattr(hooks.renderer(), form)(value))
