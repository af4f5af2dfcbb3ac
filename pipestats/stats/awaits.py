"""Where tasks were last seen to wait. A signal can't show another process that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipestats.stats.sections import Section

_KEPT = 16
_SAME_SECONDS = 1e-5  # Each process turns the clock into a date with a rounding of its own.


@dataclass(frozen=True)
class Await:
    start: float  # the clock's reading as its call began
    stack: str


@dataclass(frozen=True)
class Awaits(Section, name="awaits"):
    """The one that was seen last comes last."""

    items: tuple[Await, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence[Awaits]) -> Awaits:
        found: dict[float, Await] = {}
        for one in (one for part in parts for one in part.items):
            found.pop(one.start, None)
            found[one.start] = one
        return cls(tuple(found.values())[-_KEPT:])

    def stack(self, start: float) -> str | None:
        return next((a.stack for a in self.items if abs(a.start - start) < _SAME_SECONDS), None)
