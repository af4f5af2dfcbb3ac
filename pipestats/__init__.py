"""Stream statistics for data pipelines: why is it slow, where is it stuck, what was bad?"""

import os as _os
import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from pipestats import hooks as _hooks
from pipestats import integrations as _integrations
from pipestats.adapters.following import follow as _follow  # Importing it lists the adapters.

__version__ = "0.1.0"


def _renderer() -> object:
    from pipestats import render

    return render


_hooks.renderer = _renderer
_hooks.on_default_store.append(_integrations.join_engine)

# Each public name is looked for in these, in order. Those after `wrap` load on first use.
_HOMES = (
    "notices",
    "stats",
    "measure",
    "aggregators",
    "wrap",
    "adapters.block",
    "diagnosis",
    "monitors",
    "exporters.function",
    "prometheus",
)


def _is_command() -> bool:
    """Whether this process was started as `pipestats` or `python -m pipestats`."""
    first = (getattr(_sys, "argv", None) or [""])[0]
    name = _sys.orig_argv[-len(_sys.argv)] if first == "-m" else _os.path.basename(first)
    return name in ("pipestats", "-mpipestats", "pipestats.exe")


# A process that has run out of descriptors can import nothing, and `watch` must still work there.
# But the wrappers load numpy, which a program under `pipestats run` has yet to configure.
if not _is_command() and not _follow(__version__):
    _import_module("pipestats.wrap")
    _import_module("pipestats.store").join_job()

if "IPython" in _sys.modules:
    _import_module("pipestats.integrations._ipython").register_if_running()


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext pipestats`. Importing pipestats in a notebook does the same."""
    _import_module("pipestats.integrations._ipython").register(shell)


if _TYPE_CHECKING:
    from pipestats.adapters.block import auto
    from pipestats.aggregators import (
        Accumulator,
        InMemoryAggregator,
        StatsAggregator,
        default_aggregator,
        reset,
        snapshot,
    )
    from pipestats.diagnosis import Problem, Report, Stall
    from pipestats.exporters.function import export
    from pipestats.exporters.prometheus import PrometheusAggregator, push, serve, write_textfile
    from pipestats.measure import count_nonfinite, register_type, sizeof
    from pipestats.monitors import (
        BaseMonitor,
        DataError,
        DataMonitor,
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
    from pipestats.stats import (
        FieldStats,
        Finding,
        Histogram,
        Measurement,
        NonFiniteError,
        Snapshot,
        StageStats,
    )
    from pipestats.wrap import (
        Expect,
        bytes_produced_stats,
        latency_stats,
        prefetch,
        span,
        stage,
        unwrap,
        watch,
    )
else:

    def __getattr__(name: str) -> object:
        for package in _HOMES if name in __all__ else ():
            module = _import_module(f"pipestats.{package}")
            if name in getattr(module, "__all__", ("PipestatsWarning",)):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'pipestats' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Accumulator",
    "BaseMonitor",
    "DataError",
    "DataMonitor",
    "EveryN",
    "Expect",
    "FieldStats",
    "Finding",
    "Histogram",
    "InMemoryAggregator",
    "LogMonitor",
    "Measurement",
    "NaNMonitor",
    "NonFiniteError",
    "PipestatsWarning",
    "Problem",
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
    "auto",
    "bytes_produced_stats",
    "count_nonfinite",
    "default_aggregator",
    "export",
    "latency_stats",
    "prefetch",
    "push",
    "register_type",
    "report",
    "reset",
    "serve",
    "sizeof",
    "snapshot",
    "span",
    "stage",
    "unwrap",
    "watch",
    "write_textfile",
]
