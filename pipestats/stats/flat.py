"""A snapshot as flat names and finite numbers, for experiment trackers and logs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipestats.stats.backlog import Backlog
from pipestats.stats.histogram import NANO
from pipestats.stats.stage import StageStats

if TYPE_CHECKING:
    from pipestats.stats.snapshot import Snapshot

_MOST_FIELDS = 100  # of a stage, since each has four names
_HALF = 110  # A long name keeps this much of each end, since MLflow refuses one over 250.
# MLflow refuses other characters, and a name that a path would read differently.
_REFUSED = re.compile(r"[^\w\-. :/]|^/|/(?=/|$)|(?<![^/])\.(?=\.?(?:/|$))|^\.(?=\.)")

Figures = Iterator[tuple[str, float]]


def flat(snapshot: Snapshot) -> dict[str, float]:
    found: dict[str, float] = {}
    figures = [
        (f"{tag}/{name}", value)
        for tag, stage in snapshot.items()
        for name, value in _of_stage(stage, snapshot)
    ]
    figures += [(f"steps/{mode}", count) for mode, count in snapshot.run.steps.items()]
    for mode, values in snapshot.run.values.items():
        figures += [(f"logged/{mode}/{name}", float(value)) for name, value in values.items()]
    for given, value in figures:
        name = given if len(given) <= 2 * _HALF else f"{given[:_HALF]}_{given[-_HALF:]}"
        name = _REFUSED.sub("_", name)
        while name in found:
            name += "_"
        found[name] = value
    return {name: value for name, value in found.items() if math.isfinite(value)}


def _of_stage(stage: StageStats, snapshot: Snapshot) -> Figures:
    counts = {"elements": stage.elements, "rows": stage.rows}
    # Elements that the budget left unsized are taken to be like the others.
    if sized := stage.size_bytes.count:
        counts["bytes"] = round(stage.size_bytes.sum * (1 + stage.skipped / sized))
    for name, count in counts.items():
        yield name, count
        if snapshot.seconds > 0:
            yield f"{name}_per_second", count / snapshot.seconds
    yield from (("errors", stage.errors), ("self_seconds", stage.self_seconds))
    yield "wait_seconds", sum(lane.covered_ns for lane in stage.lanes) / NANO
    if stage.elements:
        yield from (
            (f"latency_p{n}_seconds", stage.latency_seconds.quantile(n / 100)) for n in (50, 99)
        )
    if stage.scans:
        yield from (("nan", stage.nan), ("inf", stage.inf), ("nulls", stage.nulls))
    if readings := stage.section(Backlog).readings(snapshot.end):
        yield "backlog", readings[-1][1]
    for group, stats in stage.groups.items():
        yield f"groups/{group}/rows", stats.rows
    for path, field in list(stage.fields.items())[:_MOST_FIELDS]:
        for name in ("missing", "mean", "min", "max"):
            yield f"fields/{path or 'value'}/{name}", getattr(field, name)
