"""Stream statistics for data pipelines: why is it slow, where is it stuck, what was bad?"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from pipestats.aggregators import (
    Accumulator,
    InMemoryAggregator,
    StatsAggregator,
    default_aggregator,
    snapshot,
)
from pipestats.diagnosis import Report, Stall
from pipestats.measure import count_nonfinite, register_type, sizeof
from pipestats.monitors import (
    BaseMonitor,
    EveryN,
    LogMonitor,
    NaNMonitor,
    Run,
    TerminateOnNaN,
    ThroughputError,
    ThroughputMonitor,
    Watchdog,
    report,
)
from pipestats.notices import PipestatsWarning
from pipestats.stats import Finding, Histogram, Measurement, NonFiniteError, Snapshot, StageStats
from pipestats.wrap import (
    bytes_produced_stats,
    latency_stats,
    prefetch,
    span,
    stage,
    unwrap,
    watch,
)

__version__ = "0.1.0"

# Loaded on first use, so that importing pipestats doesn't import what they need.
_LAZY = dict.fromkeys(("PrometheusAggregator", "push", "serve", "write_textfile"), "prometheus")

if _TYPE_CHECKING:
    from pipestats.prometheus import PrometheusAggregator, push, serve, write_textfile
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'pipestats' has no attribute {name!r}")
        return getattr(_import_module(f"pipestats.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Accumulator",
    "BaseMonitor",
    "EveryN",
    "Finding",
    "Histogram",
    "InMemoryAggregator",
    "LogMonitor",
    "Measurement",
    "NaNMonitor",
    "NonFiniteError",
    "PipestatsWarning",
    "PrometheusAggregator",
    "Report",
    "Run",
    "Snapshot",
    "StageStats",
    "Stall",
    "StatsAggregator",
    "TerminateOnNaN",
    "ThroughputError",
    "ThroughputMonitor",
    "Watchdog",
    "bytes_produced_stats",
    "count_nonfinite",
    "default_aggregator",
    "latency_stats",
    "prefetch",
    "push",
    "register_type",
    "report",
    "serve",
    "sizeof",
    "snapshot",
    "span",
    "stage",
    "unwrap",
    "watch",
    "write_textfile",
]
