"""The descent into containers that both measurements share, with its limits."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from pipestats.measure.columns import CONTAINERS, Column, as_columns
from pipestats.measure.results import UnmeasurableError
from pipestats.measure.rule import Parts
from pipestats.notices import pass_signal

MAX_DEPTH = 64
MAX_LEAVES = 5_000_000

# From this many records, measuring them by columns beats walking each.
_FEWEST_RECORDS = 4

# Records are taken this many at a time, which keeps their columns within a few MiB.
_RECORDS_AT_ONCE = 1024

# Reading ahead in these runs no code. Another collection might load each value as it is read.
_IN_MEMORY: tuple[type, ...] = (list, tuple, type({}.values()))

# Below this many values, walking a shared container again is cheaper than remembering them all.
_WORTH_REMEMBERING = 256

T = TypeVar("T")


def too_deep() -> UnmeasurableError:
    message = f"can't measure an element nested deeper than the depth limit of {MAX_DEPTH}"
    return UnmeasurableError(message, "depth limit")


def too_many_leaves() -> UnmeasurableError:
    message = f"can't measure an element past the leaf limit of {MAX_LEAVES:,} Python objects"
    return UnmeasurableError(message, "leaf limit")


def holds_records(values: Collection[Any]) -> bool:
    """Whether `Walk.by_columns` is worth trying."""
    return (
        len(values) >= _FEWEST_RECORDS
        and type(values) in _IN_MEMORY
        and type(next(iter(values))) in CONTAINERS
    )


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

    def by_columns(
        self, values: Collection[Any], measure: Callable[[list[Column]], T | None]
    ) -> Iterator[tuple[int, Iterable[Any], T | None]]:
        """Cut `values` into runs. Yield each one's start, its values, and its result or None.

        A run without a result must be walked. That is so wherever a cycle, a limit or an error
        could bear on the result, so that only the walk decides those.
        """
        rest, start = iter(values), 0
        while not self.cycles and (run := list(islice(rest, _RECORDS_AT_ONCE))):
            yield start, run, self._measure_run(run, measure)
            start += len(run)
        yield start, rest, None

    def _measure_run(self, run: list[Any], measure: Callable[[list[Column]], T | None]) -> T | None:
        # Larger records are left to the walk, which reads a part that they share only once.
        most = min(self.leaves_left, _WORTH_REMEMBERING * len(run))
        try:
            found = as_columns(run, MAX_DEPTH - self.depth, most)
            if found and (result := measure(found[0])) is not None:
                self.leaves_left -= found[1]
                return result
        except Exception as error:
            pass_signal(error)
        return None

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
