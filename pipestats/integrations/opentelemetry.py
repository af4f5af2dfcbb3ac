"""The metrics that Prometheus gets, as OpenTelemetry's observable instruments."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from opentelemetry import metrics as otel

from pipestats.aggregators import Aggregators, StatsAggregator, readable
from pipestats.aggregators.memory import steady
from pipestats.exporters.metrics import Metric, Reading, buckets, metrics
from pipestats.exporters.state import Recent
from pipestats.notices import disabled
from pipestats.stats import Histogram, Snapshot

__all__ = ["register"]

_UNITS = {"seconds": "s", "bytes": "By", "ratio": "1"}

_sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()


def register(meter_provider: Any = None, aggregator: Aggregators = None) -> None:
    """Let a meter provider, by default the global one, read the aggregator whenever it collects.

    The aggregators of one provider are added up.
    """
    provider = otel.get_meter_provider() if meter_provider is None else meter_provider
    if not isinstance(provider, otel.MeterProvider):
        raise TypeError(
            f"meter_provider must be a MeterProvider or None, not {type(provider).__name__}"
        )
    given = readable(aggregator)
    if not disabled():
        if provider not in _sources:
            _sources[provider] = _Source(provider.get_meter("pipestats"))
        _sources[provider].aggregators.setdefault(id(given), (given, steady(given, whole=True)))


class _Source:
    def __init__(self, meter: Any) -> None:
        # Each is kept beside what is read for it, so that its id stays its own.
        self.aggregators: dict[int, tuple[StatsAggregator, StatsAggregator]] = {}
        self._recent = Recent()
        self._reading: Reading | None = None
        self._asked: set[str] = set()
        for metric in metrics():
            # There is no observable histogram, so one is given as Prometheus's three counters.
            for part in ("_bucket", "_count", "_sum") if metric.type == "histogram" else ("",):
                self._add(meter, metric, part)

    def _add(self, meter: Any, metric: Metric, part: str) -> None:
        name, is_gauge = metric.name + part, metric.type == "gauge"
        counts = part in ("_bucket", "_count")
        unit = (
            "" if counts else _UNITS.get(metric.name.removesuffix("_total").rpartition("_")[2], "")
        )
        make = meter.create_observable_gauge if is_gauge else meter.create_observable_counter
        make(name, [lambda _: list(self._observe(metric, part))], unit, metric.help)

    def _observe(self, metric: Metric, part: str) -> Iterator[Any]:
        # A collection asks each instrument once, and all of them share one snapshot.
        if self._reading is None or metric.name + part in self._asked:
            taken = Snapshot.merged([one.snapshot() for _, one in list(self.aggregators.values())])
            self._reading, self._asked = Reading(taken, self._recent.state(taken)), set()
        self._asked.add(metric.name + part)
        for values, value in metric.rows(self._reading):
            labels = dict(zip(metric.labels, values, strict=True))
            if not isinstance(value, Histogram):
                yield otel.Observation(value, labels)
            elif part == "_bucket":
                yield from (
                    otel.Observation(n, {**labels, "le": le}) for le, n in buckets(metric, value)
                )
            else:
                yield otel.Observation(value.count if part == "_count" else value.sum, labels)
