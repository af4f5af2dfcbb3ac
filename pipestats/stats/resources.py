"""A worker process's memory and threads over its life."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipestats.stats.sections import Section

_GENERATIONS, _MOST_LIVES = 2, 64


class Reading(NamedTuple):
    time: float  # seconds since the epoch
    allocated_bytes: int  # its resident memory, without mapped files
    shared_bytes: int  # the part of that which it still shares with the process that forked it
    free_bytes: int  # the part that the allocator keeps for later
    # How long its threads have run or waited for a core, in all.
    python_seconds: float
    native_seconds: float
    native_threads: int

    @property
    def private_bytes(self) -> int:
        return max(self.allocated_bytes - self.shared_bytes, 0)


class Life(NamedTuple):
    worker: str
    readings: tuple[Reading, ...]

    @property
    def start(self) -> float:
        return self.readings[0].time

    @property
    def end(self) -> float:
        return self.readings[-1].time


@dataclass(frozen=True)
class Resources(Section, name="resources"):
    """The lives of a stage's latest workers, and of those before them, such as last epoch's."""

    lives: tuple[Life, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence[Resources]) -> Resources:
        every = [life for part in parts for life in part.lives if life.readings]
        lives = {(a.worker, a.start): a for a in sorted(every, key=lambda a: a.end)}.values()
        # A worker may go a while between readings, so its age alone doesn't remove a life.
        kept = sorted(lives, key=lambda life: -life.end)[:_MOST_LIVES]
        names = [life.worker for life in kept]
        return cls(tuple(a for n, a in enumerate(kept) if names[:n].count(a.worker) < _GENERATIONS))

    def renamed(self, rename: Callable[[str], str]) -> Resources:
        return replace(self, lives=tuple(Life(rename(a.worker), a.readings) for a in self.lives))
