"""Every metric: its name, its help text and how it follows from a snapshot."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, get_args

from prometheus_client.utils import floatToGoString

from pipestats.diagnosis import services
from pipestats.diagnosis.report import Verdict
from pipestats.exporters.outcome import OUTCOMES
from pipestats.exporters.state import State, oldest_by_tag
from pipestats.stats import FieldStats, Histogram, Snapshot, StageStats
from pipestats.stats.counters import COUNTERS, Counter
from pipestats.stats.histogram import NANO
from pipestats.stats.progress import Progress
from pipestats.stats.signs import Signs

# Powers of two and their midpoints are edges of the store's own buckets, so counts are exact.
SIZE_BOUNDS = (0, *(2**n for n in range(3, 33)))
LATENCY_BOUNDS_NS = (
    *(2**n for n in (10, 12, 14, 15, 16)),
    *(step * 2**n for n in range(16, 30) for step in (2, 3)),
    *(2**n for n in range(31, 38)),
)
MOST_FIELDS = 100  # of a stage, since each costs five series
LAST_SUCCESS = "pipestats_last_success_timestamp_seconds"

Row = tuple[tuple[str, ...], float | Histogram]  # label values, and the series' value


class Reading(NamedTuple):
    snapshot: Snapshot
    state: State
    outcome: str = "running"
    sent: float | None = None  # when it was pushed or written, in seconds since the epoch
    last_success: float | None = None


class Metric(NamedTuple):
    name: str
    type: str
    help: str
    labels: tuple[str, ...]
    rows: Callable[[Reading], Iterable[Row]]
    bounds: tuple[int, ...] = ()  # of a histogram, in whole bytes or nanoseconds


def _metric(
    name: str, help: str, labels: tuple[str, ...], rows: Callable[[Reading], Iterable[Row]]
) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(f"pipestats_{name}", kind, help, labels, rows)


def _stage(name: str, help: str, value: Callable[[StageStats], float | Histogram | None]) -> Metric:
    """A series for each stage, but for those of which `value` is None: it isn't measured there."""

    def rows(reading: Reading) -> Iterator[Row]:
        for tag, stage in reading.snapshot.items():
            if (found := value(stage)) is not None:
                yield (tag,), found

    return _metric(name, help, ("tag",), rows)


def _histogram(name: str, help: str, bounds: tuple[int, ...], field: str) -> Metric:
    return _stage(name, help, lambda s: getattr(s, field))._replace(type="histogram", bounds=bounds)


def _counter(counter: Counter) -> Metric:
    def value(stage: StageStats) -> float | None:
        if counter.needs and not getattr(stage, counter.needs):
            return None
        parts = stage.lanes if counter.scope == "lane" else (stage,)
        total = sum([part.counts.get(counter.name, 0) for part in parts])
        return total / NANO if counter.name.endswith("_ns") else total

    return _stage(str(counter.metric), counter.help, value)


def _group(name: str, help: str, field: str) -> Metric:
    def rows(reading: Reading) -> Iterator[Row]:
        for tag, stage in reading.snapshot.items():
            for group, stats in stage.groups.items():
                yield (tag, group), getattr(stats, field)

    return _metric(name, help, ("tag", "group"), rows)


def _field(name: str, help: str, attribute: str) -> Metric:
    def rows(reading: Reading) -> Iterator[Row]:
        for tag, stage in reading.snapshot.items():
            for path, stats in _first_fields(stage):
                if not math.isnan(value := getattr(stats, attribute)):
                    yield (tag, path), value

    return _metric(name, help, ("tag", "field"), rows)


def _first_fields(stage: StageStats) -> list[tuple[str, FieldStats]]:
    """The oldest are kept, so that the series don't depend on which worker is read first."""
    if len(fields := stage.fields) <= MOST_FIELDS:
        return list(fields.items())
    signs = stage.section(Signs).by_path

    def first_seen(item: tuple[str, FieldStats]) -> float:
        present = signs[item[0]].forms.get("present") if item[0] in signs else None
        return present.first.time if present else math.inf

    return sorted(fields.items(), key=first_seen)[:MOST_FIELDS]


def _loop(name: str, help: str, field: str) -> Metric:
    def rows(reading: Reading) -> Iterator[Row]:
        root, value = reading.state.root, getattr(reading.state, field)
        if root is not None and value is not None:
            yield (root,), value

    return _metric(name, help, ("tag",), rows)


def _single(name: str, help: str, value: Callable[[Reading], float | None]) -> Metric:
    return _metric(name, help, (), lambda r: [((), n) for n in [value(r)] if n is not None])


def _progress(name: str, help: str, value: Callable[[Progress], float | None]) -> Metric:
    return _stage(name, help, lambda stage: value(p) if (p := Progress.of(stage)) else None)


def _backlog(reading: Reading) -> Iterator[Row]:
    for tag in reading.snapshot:
        if found := services.readings(reading.snapshot, tag):
            yield (tag,), found[-1][1]


def _nonfinite(reading: Reading) -> Iterator[Row]:
    for tag, stage in reading.snapshot.items():
        if stage.scans or stage.nan or stage.inf:
            yield (tag, "nan"), stage.nan
            yield (tag, "inf"), stage.inf


def _in_flight(reading: Reading) -> Iterator[Row]:
    oldest = dict.fromkeys(reading.snapshot, 0.0) | oldest_by_tag(reading.snapshot.in_flight)
    return (((tag,), seconds) for tag, seconds in oldest.items())


def _steps(reading: Reading) -> Iterator[Row]:
    return (((mode,), count) for mode, count in reading.snapshot.run.steps.items())


def _nested(values: Mapping[str, Mapping[str, float]]) -> Iterator[Row]:
    return (((a, b), value) for a, inner in values.items() for b, value in inner.items())


def buckets(metric: Metric, histogram: Histogram) -> Iterator[tuple[str, int]]:
    """Each upper edge as Prometheus writes it, and the count up to there."""
    counts = [*histogram.at_most(metric.bounds), histogram.count]
    return zip(_edges(metric.bounds, histogram.scale), counts, strict=True)


@functools.cache
def _edges(bounds: tuple[int, ...], scale: int) -> list[str]:
    return [*(floatToGoString(bound / scale) for bound in bounds), "+Inf"]  # type: ignore[no-untyped-call]


def metrics() -> list[Metric]:
    return [*(_counter(row) for row in COUNTERS.values() if row.metric), *_DERIVED]


_DERIVED = [
    _stage("elements_total", "Elements produced.", lambda s: s.elements),
    _histogram("element_size_bytes", "Size of an element.", SIZE_BOUNDS, "size_bytes"),
    _histogram(
        "latency_seconds",
        "Time to produce an element, upstream included.",
        LATENCY_BOUNDS_NS,
        "latency_seconds",
    ),
    _metric("nonfinite_values_total", "NaN and Inf values found.", ("tag", "kind"), _nonfinite),
    _metric("in_flight_seconds", "Age of the oldest unfinished call, or 0.", ("tag",), _in_flight),
    _metric(
        "stalled_seconds",
        "Age of the oldest call that is overdue and waits for no other stage, or 0.",
        ("tag",),
        lambda r: (((tag,), r.state.stalled_seconds.get(tag, 0)) for tag in r.snapshot),
    ),
    _metric(
        "bottleneck",
        "1 for the stage that has lately held the loop back, else 0.",
        ("tag",),
        lambda r: (((tag,), int(tag == r.state.bottleneck)) for tag in r.snapshot),
    ),
    _metric(
        "loop_bottleneck",
        "1 for the stage that has lately taken most of the loop's own time.",
        ("tag",),
        lambda r: [((tag,), 1) for tag in [r.state.loop_bottleneck] if tag],
    ),
    _metric("backlog", "Work that waits for the stage, as `backlog=` tells.", ("tag",), _backlog),
    _progress(
        "progress_ratio", "Share of its pass that the stage has done.", lambda p: p.done / p.total
    ),
    _progress(
        "time_left_seconds", "Until the pass ends, at the mean pace.", lambda p: p.seconds_left
    ),
    _metric(
        "verdict",
        "1 for the verdict on the recent past, else 0.",
        ("verdict",),
        lambda r: (((name,), int(name == r.state.verdict)) for name in get_args(Verdict)),
    ),
    _metric(
        "problems",
        "How often each kind of problem has shown since the start.",
        ("kind", "tag"),
        lambda r: r.state.problems.items(),
    ),
    _loop("loop_wait_ratio", "Share of the recent past that the loop waited.", "wait_fraction"),
    _loop("loop_max_speedup_ratio", "Most that fixing the input could gain.", "max_speedup"),
    _group("group_elements_total", "Elements of the group.", "elements"),
    _group("group_rows_total", "Rows of the group.", "rows"),
    _group("group_size_bytes_total", "Bytes of the group.", "size_bytes"),
    _field("field_values_total", "Values of the field, missing ones included.", "count"),
    _field("field_missing_values_total", "Nulls and NaN in the field.", "missing"),
    _field("field_mean", "Mean of the field's finite values since the start.", "mean"),
    _field("field_min", "The field's least finite value since the start.", "min"),
    _field("field_max", "The field's greatest finite value since the start.", "max"),
    _metric("steps_total", "Steps of a Run.", ("mode",), _steps),
    _metric(
        "logged_value",
        "The latest value given to Run.log.",
        ("mode", "name"),
        lambda r: _nested(r.snapshot.run.values),
    ),
    _metric(
        "monitor_events_total",
        "Times that a monitor fired.",
        ("monitor", "event"),
        lambda r: _nested(r.snapshot.run.events),
    ),
    _metric(
        "live_workers",
        "Living processes that record, beside the main one.",
        (),
        lambda r: [((), r.snapshot.live_workers)],
    ),
    _metric(
        "running",
        "0 in the final push or textfile of a job, else 1.",
        (),
        lambda r: [((), int(r.outcome == "running"))],
    ),
    _metric(
        "outcome",
        "1 for how the job stands, else 0.",
        ("outcome",),
        lambda r: (((name,), int(name == r.outcome)) for name in OUTCOMES),
    ),
    _single("sent_timestamp_seconds", "When this was pushed or written.", lambda r: r.sent),
    _single(
        LAST_SUCCESS.removeprefix("pipestats_"),
        "When the job last succeeded.",
        lambda r: r.last_success,
    ),
    _single("process_id", "The process to give to `pipestats report`.", lambda r: os.getpid()),
]
