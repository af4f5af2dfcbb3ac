"""What every aggregator is."""

from __future__ import annotations

from abc import ABC, abstractmethod

from pipestats.stats import Measurement, Snapshot


class StatsAggregator(ABC):
    """Receives measurements. Your own needs only `record`, and sees its own process only."""

    @abstractmethod
    def record(self, measurement: Measurement) -> None:
        """Take one element's measurement, on the thread that produced the element."""

    def record_error(self, tag: str) -> None:  # noqa: B027 (optional)
        """Note that the pipeline raised an exception through the stage."""

    def snapshot(self) -> Snapshot:
        """Read back everything recorded so far. Reading resets nothing."""
        raise NotImplementedError(
            f"{type(self).__name__} can't be read back: give it a snapshot() method, "
            "for instance by subclassing pipestats.Accumulator"
        )
