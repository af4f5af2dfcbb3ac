"""The consumers of a stream with a backlog that have not come back for the work that waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pipestats.stats.backlog import CURRENT_SECONDS
from pipestats.stats.sections import Section


@dataclass(frozen=True)
class Absent:
    """A thread or task that is inside its loop and in no stage, or that has died there."""

    tag: str  # the stream that it reads. Behind prefetch(), it is not the one with the backlog.
    worker: str
    thread: str  # as in its lanes' owner
    index: int | None
    since: float  # when it last did anything, in seconds since the epoch
    waited: float  # For this many seconds since then, work is known to have waited for it.
    stack: str
    longest: float = 0.0  # of the stream's earlier pauses, in the last day
    # The rest is for one that has died.
    error: str | None = None  # the exception's type, and where it was raised
    amount: float | None = None  # what waits in its queue, if that can still be read
    has_peers: bool = False  # whether its process has other consumers of the stream


@dataclass(frozen=True)
class Look:
    time: float
    items: tuple[Absent, ...] = ()


@dataclass(frozen=True)
class Absences(Section, name="absences"):
    """Each process's latest look at its consumers."""

    by_process: dict[str, Look] = field(default_factory=dict)

    @classmethod
    def merged(cls, parts: Sequence[Absences]) -> Absences:
        looks = sorted((one for part in parts for one in part.by_process.items()), key=_time)
        return cls(dict(one for one in looks if _time(looks[-1]) - _time(one) < CURRENT_SECONDS))

    def renamed(self, rename: Callable[[str], str]) -> Absences:
        def moved(look: Look) -> Look:
            return Look(look.time, tuple(replace(a, worker=rename(a.worker)) for a in look.items))

        return Absences({rename(pid): moved(look) for pid, look in self.by_process.items()})

    def current(self, moment: float) -> list[Absent]:
        """Of an old look only the deaths hold, and not what it says of their queues."""
        found: list[Absent] = []
        for look in self.by_process.values():
            old = (replace(one, waited=0.0, amount=None) for one in look.items if one.error)
            found += look.items if moment - look.time < CURRENT_SECONDS else old
        return found


def _time(entry: tuple[str, Look]) -> float:
    return entry[1].time
