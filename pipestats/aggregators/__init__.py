"""The aggregator contract, and the aggregators that keep statistics in memory."""

from pipestats.aggregators.base import StatsAggregator
from pipestats.aggregators.memory import (
    Accumulator,
    Aggregators,
    InMemoryAggregator,
    default_aggregator,
    readable,
    reset,
    resolve,
    snapshot,
)

__all__ = [
    "Accumulator",
    "Aggregators",
    "InMemoryAggregator",
    "StatsAggregator",
    "default_aggregator",
    "readable",
    "reset",
    "resolve",
    "snapshot",
]
