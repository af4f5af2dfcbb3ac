"""Stream statistics for data pipelines: why is it slow, where is it stuck, what was bad?"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from pipestats import adapters as _adapters  # noqa: F401 (importing it lists them)
from pipestats import hooks as _hooks
from pipestats import integrations as _integrations
from pipestats.aggregators import (
    Accumulator,
    InMemoryAggregator,
    StatsAggregator,
    default_aggregator,
    snapshot,
)
from pipestats.measure import count_nonfinite, register_type, sizeof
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


def _renderer() -> object:
    from pipestats import render

    return render


_hooks.renderer = _renderer
_hooks.on_default_store.append(_integrations.join_engine)

# These load on first use: a worker process needs none of them.
_LATER = ("diagnosis", "monitors", "export.prometheus")

if _TYPE_CHECKING:
    from pipestats.diagnosis import Report, Stall
    from pipestats.export.prometheus import PrometheusAggregator, push, serve, write_textfile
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
else:

    def __getattr__(name: str) -> object:
        for package in _LATER if name in __all__ else ():
            module = _import_module(f"pipestats.{package}")
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'pipestats' has no attribute {name!r}")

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
