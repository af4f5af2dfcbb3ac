"""Monitors, the Run that drives them, and what else looks at a live pipeline."""

from pipestats.monitors.base import BaseMonitor, EveryN
from pipestats.monitors.data import DataError, DataMonitor
from pipestats.monitors.live import report
from pipestats.monitors.log import LogMonitor
from pipestats.monitors.nan import NaNMonitor
from pipestats.monitors.run import Run
from pipestats.monitors.terminate import TerminateOnNaN
from pipestats.monitors.throughput import ThroughputError, ThroughputMonitor
from pipestats.monitors.watchdog import Watchdog

__all__ = [
    "BaseMonitor",
    "DataError",
    "DataMonitor",
    "EveryN",
    "LogMonitor",
    "NaNMonitor",
    "Run",
    "TerminateOnNaN",
    "ThroughputError",
    "ThroughputMonitor",
    "Watchdog",
    "report",
]
