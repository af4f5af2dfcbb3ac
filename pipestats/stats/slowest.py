"""A stage's slowest few elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipestats.stats.sections import Section
from pipestats.stats.text import place

KEPT = 5
_LONGEST = 1e12


@dataclass(frozen=True)
class SlowElement:
    index: int | str | None  # as in a `Finding`
    key: int | str | None
    worker: str
    seconds: float  # upstream included
    own: float = field(default=0.0, repr=False)  # its self time, or 0 if it was part of start-up
    mark: float = field(default=0.0, repr=False)  # the clock at its end, which identifies it
    counted: bool = field(default=False, repr=False)  # Its index comes from its place in a ring.

    @property
    def place(self) -> str:
        return place(self.key, self.index, self.worker)


@dataclass(frozen=True)
class Slowest(Section, name="slowest"):
    items: tuple[SlowElement, ...] = ()

    @property
    def floor(self) -> float:
        """The seconds that an element must take to be among them."""
        return self.items[-1].seconds if len(self.items) == KEPT else 0.0

    @classmethod
    def merged(cls, parts: Sequence[Slowest]) -> Slowest:
        if len(parts) == 1:
            return parts[0]
        # An element may come twice: its ring has its self time, and its wrapper has its name.
        distinct: dict[float, SlowElement] = {}
        for part in parts:
            for one in part.items:
                other = distinct.setdefault(one.mark, one)
                if other is not one:
                    named = min(other, one, key=lambda either: either.counted)
                    distinct[one.mark] = replace(named, own=max(one.own, other.own))
        ordered = sorted(distinct.values(), key=lambda one: (-one.seconds, one.mark))
        return cls(tuple(ordered[:KEPT]))

    def since(self, earlier: Slowest) -> Slowest:
        old = {one.mark for one in earlier.items}
        return Slowest(tuple(one for one in self.items if one.mark not in old))

    def renamed(self, rename: Callable[[str], str]) -> Slowest:
        return Slowest(tuple(replace(one, worker=rename(one.worker)) for one in self.items))

    def encode(self) -> object:
        """Rows, which take half the room, since each process keeps these for each stage."""
        return [list(vars(one).values()) for one in self.items]

    @classmethod
    def decode(cls, data: Any, where: str) -> Slowest:
        if type(data) is not list or not all(map(_is_row, data)):
            raise ValueError(f"{where} has a wrong type or value")
        return cls(tuple(SlowElement(*row) for row in data))


def _is_row(row: Any) -> bool:
    """The codec would check the same, but takes as long as the rest of a snapshot."""
    return (
        type(row) is list
        and [*map(type, row[2:])] == [str, float, float, float, bool]
        and {type(row[0]), type(row[1])} <= {int, str, type(None)}
        and all(0 <= seconds < _LONGEST for seconds in row[3:6])
    )
