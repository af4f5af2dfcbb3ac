"""Plain values: they merge, subtract, print and round-trip through JSON."""

from pipestats.stats import (  # noqa: F401 (for their sections)
    absences,
    awaits,
    description,
    history,
    incidents,
    lines,
    repeats,
    resources,
    settings,
    signs,
)
from pipestats.stats.fields import FieldStats
from pipestats.stats.histogram import Histogram
from pipestats.stats.snapshot import Snapshot
from pipestats.stats.stage import Buffer, GroupStats, Lane, StageStats
from pipestats.stats.values import Finding, InFlight, Measurement, NonFiniteError, RunStats
from pipestats.stats.worker import Kind, Role, Worker

__all__ = [
    "Buffer",
    "FieldStats",
    "Finding",
    "GroupStats",
    "Histogram",
    "InFlight",
    "Kind",
    "Lane",
    "Measurement",
    "NonFiniteError",
    "Role",
    "RunStats",
    "Snapshot",
    "StageStats",
    "Worker",
]
