"""Sections that tie a failure to its element: incidents, and the loop's last batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pipestats.stats.sections import Section
from pipestats.stats.text import place, printable

_FIRST_SIGHTINGS = 3  # An incident keeps these, and its latest.
_MOST_INCIDENTS = 64  # A stage keeps this many, the oldest.
_LISTED = 64  # A sentence lists this many of a batch's samples.


@dataclass(frozen=True)
class Batch:
    """The samples of a batch that the loop received."""

    tag: str
    number: int  # It counts the loader's batches from 1, across passes. It is 0 if it never came.
    indices: tuple[int | str | None, ...]
    stream_of: str | None = None  # If set, `indices` are positions in this worker's stream.
    batches: int = 1  # If more, the loop took this many at once, and `number` is the last.

    def __str__(self) -> str:
        if self.stream_of and self.indices:
            return f"elements {self.indices[0]} to {self.indices[-1]} of {self.stream_of}'s stream"
        listed = ", ".join(map(str, self.indices[:_LISTED]))
        more = f" and {len(self.indices) - _LISTED:,} more" if len(self.indices) > _LISTED else ""
        return printable(f"sample{'s' * (len(self.indices) != 1)} {listed}{more}")


@dataclass(frozen=True)
class LastBatch(Section, name="last_batch"):
    batch: Batch | None = None
    time: float = 0.0
    receiver: str = ""  # the worker that took it from the loader
    trains: bool = False  # Gradients were on as a batch was taken.

    @classmethod
    def merged(cls, parts: Sequence[LastBatch]) -> LastBatch:
        latest = max(reversed(parts), key=lambda part: part.time, default=cls())
        return replace(latest, trains=any(part.trains for part in parts))

    def renamed(self, rename: Callable[[str], str]) -> LastBatch:
        return replace(self, receiver=rename(self.receiver))


@dataclass(frozen=True)
class Sighting:
    """One element at which something went wrong. It never holds the element's contents."""

    time: float
    worker: str | None = None
    index: int | str | None = None
    key: int | str | None = None
    detail: str = ""
    batch: Batch | None = None

    @property
    def place(self) -> str:
        return place(self.key, self.index, self.worker)


@dataclass(frozen=True)
class Incident:
    """All the times that one thing went wrong in one stage."""

    # A stage has "error", and "relayed error" for one from another process. It has
    # "skipped" and "stopped" for one that a library's error handler has hidden. The program has
    # "crash", "loss" and "logged loss". In "raised from", `field` is the type of the cause.
    kind: str
    cause: str  # such as an exception's type
    sightings: tuple[Sighting, ...]
    field: str | None = None
    count: int = 1

    def __post_init__(self) -> None:
        if not self.sightings:
            raise ValueError("an incident has no sighting")

    @property
    def identity(self) -> tuple[object, ...]:
        return self.kind, self.cause, self.field


@dataclass(frozen=True)
class Incidents(Section, name="incidents"):
    items: tuple[Incident, ...] = ()

    def of(self, kind: str) -> list[Incident]:
        return [incident for incident in self.items if incident.kind == kind]

    @classmethod
    def merged(cls, parts: Sequence[Incidents]) -> Incidents:
        found: dict[object, Incident] = {}
        for new in (incident for part in parts for incident in part.items):
            if old := found.get(new.identity):
                ordered = sorted(old.sightings + new.sightings, key=lambda one: one.time)
                kept = (*ordered[:_FIRST_SIGHTINGS], *ordered[_FIRST_SIGHTINGS:][-1:])
                new = Incident(new.kind, new.cause, kept, new.field, old.count + new.count)
            found[new.identity] = new
        oldest = sorted(found.values(), key=lambda incident: incident.sightings[0].time)
        return cls(tuple(oldest[:_MOST_INCIDENTS]))

    def since(self, earlier: Incidents) -> Incidents:
        before, items = {one.identity: one for one in earlier.items}, []
        for one in self.items:
            if (old := before.get(one.identity)) is None:
                items.append(one)
            elif one.count > old.count:
                new = tuple(s for s in one.sightings if s.time > old.sightings[-1].time)
                count = one.count - old.count
                items.append(replace(one, sightings=new or one.sightings[-1:], count=count))
        return Incidents(tuple(items))

    def renamed(self, rename: Callable[[str], str]) -> Incidents:
        def moved(one: Incident) -> Incident:
            sightings = (replace(s, worker=s.worker and rename(s.worker)) for s in one.sightings)
            return replace(one, sightings=tuple(sightings))

        return Incidents(tuple(map(moved, self.items)))
