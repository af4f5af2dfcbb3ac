"""The descent into containers that both measurements share, with its limits."""

from __future__ import annotations

from typing import Generic, TypeVar

from pipestats.measure.results import UnmeasurableError
from pipestats.measure.rule import Parts

MAX_DEPTH = 64
MAX_LEAVES = 5_000_000

# From this length, checking a container in C loops beats a Python loop over it.
BULK_LENGTH = 16

# Below this many values, walking a shared container again is cheaper than remembering them all.
_WORTH_REMEMBERING = 256

T = TypeVar("T")


def too_deep() -> UnmeasurableError:
    message = f"can't measure an element nested deeper than the depth limit of {MAX_DEPTH}"
    return UnmeasurableError(message, "depth limit")


def too_many_leaves() -> UnmeasurableError:
    message = f"can't measure an element past the leaf limit of {MAX_LEAVES:,} Python objects"
    return UnmeasurableError(message, "leaf limit")


class Walk(Generic[T]):
    """One measurement of one element.

    A container that appears twice counts twice, unless it leads to a cycle: then it counts once,
    which keeps the walk of a densely linked graph linear.
    """

    __slots__ = ("cycles", "depth", "entered", "known", "leaves_left")

    nothing: T

    def __init__(self) -> None:
        self.depth = 0
        self.cycles = 0
        self.leaves_left = MAX_LEAVES
        # Both are keyed by id, and hold the container so that its id is not reused.
        self.entered: dict[int, object] = {}
        self.known: dict[int, tuple[object, T, int]] = {}

    def measure(self, parts: Parts) -> T:
        raise NotImplementedError

    def descend(self, x: object, parts: Parts) -> T:
        key = id(x)
        if key in self.entered:
            self.cycles += 1
            return self.nothing
        if key in self.known:
            _, result, leaves = self.known[key]
            self.spend(leaves)
            return result
        if self.depth >= MAX_DEPTH:
            # A scan goes on with the other parts. This charge stops it if they are all too deep.
            self.leaves_left -= MAX_LEAVES // 100
            raise too_deep()

        leaves_before, cycles_before = self.leaves_left, self.cycles
        self.spend(len(parts.values))
        self.entered[key] = x
        self.depth += 1
        try:
            result = self.measure(parts)
        finally:
            self.depth -= 1
            if self.cycles == cycles_before:
                del self.entered[key]
        leaves = leaves_before - self.leaves_left
        if leaves >= _WORTH_REMEMBERING:
            self.known[key] = (x, result, leaves)
        return result

    def spend(self, leaves: int) -> None:
        if leaves > self.leaves_left:
            raise too_many_leaves()
        self.leaves_left -= leaves
