"""A Problem: one thing that is wrong, with the first element that shows it."""

from __future__ import annotations

from dataclasses import dataclass

from pipestats.stats.incidents import Incident, Sighting


@dataclass(frozen=True)
class Problem:
    kind: str
    message: str  # the evidence, then what to do
    tag: str | None = None  # the first stage in pipeline order that shows it
    field: str | None = None
    index: int | str | None = None  # These three are None where it is about the whole stream.
    key: int | str | None = None
    worker: str | None = None
    count: int = 1
    time: float = 0.0  # when it was first seen, in seconds since the epoch

    @classmethod
    def of(
        cls, kind: str, message: str, tag: str | None, one: Incident, at: Sighting | None = None
    ) -> Problem:
        """The problem with an incident's figures, and its first element unless `at` is given."""
        at, time = at or one.sightings[0], one.sightings[0].time
        return cls(kind, message, tag, one.field, at.index, at.key, at.worker, one.count, time)

    def __str__(self) -> str:
        return f"{self.kind.upper()}: {self.message}"
