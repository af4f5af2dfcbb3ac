"""PrometheusAggregator: the store, listed in an application's own registry."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.core import Metric as Family

from pipestats.aggregators import Aggregators, InMemoryAggregator, readable
from pipestats.aggregators.memory import steady
from pipestats.exporters.prometheus.exporter import Exporter, Labels, check_labels, families
from pipestats.notices import check_name
from pipestats.stats import Snapshot


class PrometheusAggregator(InMemoryAggregator):
    """An `InMemoryAggregator` that shows in `registry`, by default prometheus-client's global one.

    `labels` go on all of its series. Those in one registry that have the same labels are added
    up, so that making another, as a notebook cell does when run again, is no error.
    """

    def __init__(
        self,
        registry: CollectorRegistry | None = None,
        *,
        prefix: str = "",
        labels: Labels | None = None,
    ) -> None:
        if registry is not None and not isinstance(registry, CollectorRegistry):
            raise TypeError(
                "registry must be a prometheus_client.CollectorRegistry or None, "
                f"not {type(registry).__name__}"
            )
        self._labels = check_labels(labels)
        super().__init__(prefix)
        # The registry refers to the aggregator and not the reverse, so it never goes to a worker.
        _collector_in(REGISTRY if registry is None else registry).add(self)


def exporter_of(
    aggregator: Aggregators, labels: Labels | None, root: str | None = None
) -> Exporter:
    """For a function's `aggregator=`, `labels=` and `root=` arguments."""
    root = None if root is None else check_name("root", root)
    source = readable(aggregator)
    own = source._labels if isinstance(source, PrometheusAggregator) else {}
    return Exporter(steady(source, whole=True).snapshot, {**own, **check_labels(labels)}, root)


class _Collector:
    """All the aggregators of one registry, which lets only one collector own a metric's name."""

    def __init__(self) -> None:
        self._by_labels: dict[frozenset[object], tuple[list[InMemoryAggregator], Exporter]] = {}

    def add(self, aggregator: PrometheusAggregator) -> None:
        members: list[InMemoryAggregator] = [aggregator]
        exporter = Exporter(lambda: _sum(members), aggregator._labels)
        key = frozenset(aggregator._labels.items())
        known, _ = self._by_labels.setdefault(key, (members, exporter))
        if known is not members:
            known.append(aggregator)

    def describe(self) -> Iterator[Family]:
        return families([])

    def collect(self) -> Iterator[Family]:
        return families([exporter for _, exporter in list(self._by_labels.values())])


def _sum(members: list[InMemoryAggregator]) -> Snapshot:
    # The newest comes first, so that its root and logged values win.
    parts = [member.snapshot() for member in members[::-1]]
    return parts[0] if len(parts) == 1 else Snapshot.merged(parts)


# Only the registry keeps a collector alive, so one that a test suite unregisters is made anew.
_collectors: weakref.WeakKeyDictionary[CollectorRegistry, weakref.ref[_Collector]]
_collectors = weakref.WeakKeyDictionary()


def _collector_in(registry: CollectorRegistry) -> _Collector:
    known = _collectors.get(registry)
    collector = (known and known()) or _Collector()
    try:
        registry.register(collector)
    except ValueError:
        if not (known and known()):
            raise
    _collectors[registry] = weakref.ref(collector)
    return collector
