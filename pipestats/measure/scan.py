"""An element's NaN, Inf and null values."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice
from math import isfinite
from operator import countOf
from typing import Any

from pipestats.measure.columns import BULK_LENGTH, Column
from pipestats.measure.libraries.python import scan_float
from pipestats.measure.registry import RULES
from pipestats.measure.results import (
    CLEAN,
    Found,
    NonFinite,
    PendingScan,
    combine,
    only_nulls,
    wait_for,
)
from pipestats.measure.rule import Parts, clean, failure
from pipestats.measure.walk import Walk, holds_records

_ALWAYS_FINITE = frozenset({int, bool, str, bytes})


def count_nonfinite(x: object) -> NonFinite:
    """Count the NaN, Inf and null values in `x`, and find the first NaN or Inf.

    It never raises: a part that can't be scanned is named in `.unscanned`. It waits for a tensor
    on an accelerator.
    """
    if type(x) is float and isfinite(x):
        return CLEAN
    return wait_for(scan_later(x))


def scan_later(x: object) -> NonFinite | PendingScan:
    """Like `count_nonfinite`, but gives a `PendingScan` rather than wait for an accelerator."""
    try:
        found = RULES[type(x)].scan(x)
        if isinstance(found, Parts):
            found = _ScanWalk().descend(x, found)
    except Exception as error:
        return NonFinite(unscanned=failure(x, error).cause)
    if found is CLEAN:
        return found
    if isinstance(found, NonFinite):
        return _without_first_dot(found)
    return PendingScan(found.ready, lambda: _without_first_dot(found.result()))


def _without_first_dot(found: NonFinite) -> NonFinite:
    if found.path and found.path[0] == ".":
        return replace(found, path=found.path[1:])
    return found


class _ScanWalk(Walk[Found]):
    __slots__ = ()
    nothing = CLEAN

    def measure(self, parts: Parts) -> Found:
        values = parts.values
        if len(values) >= BULK_LENGTH and _uniform_and_finite(values):
            return CLEAN
        if not holds_records(values):
            summed = self.one_by_one(parts, values, 0, None)
        else:
            summed = None
            for start, run, found in self.by_columns(values, _scan_columns):
                if found is None:
                    summed = self.one_by_one(parts, run, start, summed)
                elif found is not CLEAN:
                    summed = summed or _ContainerScan(parts)
                    summed.add(start, found)
        return CLEAN if summed is None else summed.total()

    def one_by_one(
        self, parts: Parts, values: Iterable[Any], start: int, summed: _ContainerScan | None
    ) -> _ContainerScan | None:
        for index, value in enumerate(values, start):
            cls = type(value)
            try:
                if cls in _ALWAYS_FINITE or (cls is float and isfinite(value)):
                    continue
                found = RULES[cls].scan(value)
                if isinstance(found, Parts):
                    found = self.descend(value, found)
            except Exception as error:
                found = NonFinite(unscanned=failure(value, error).cause)
            if found is not CLEAN:
                summed = summed or _ContainerScan(parts)
                summed.add(index, found)
        return summed


def _scan_columns(columns: list[Column]) -> Found | None:
    """The nulls among plain, finite values. Otherwise None, as only the walk can give a path."""
    nulls = 0
    for cls, values in columns:
        scan = RULES[cls].scan
        if values[0] is None:
            nulls += len(values)
        elif scan is scan_float:
            if not (isfinite(sum(values)) if cls is float else all(map(isfinite, values))):
                return None
        elif scan is not clean:
            return None
    return only_nulls(nulls)


def _uniform_and_finite(values: Collection[Any]) -> bool:
    cls = type(next(iter(values)))
    if cls not in (int, float, str, bytes) or countOf(map(type, values), cls) != len(values):
        return False
    return cls is not float or isfinite(sum(values))


class _ContainerScan:
    """Sums one container's findings, keeping only those that may supply the path."""

    __slots__ = ("inf", "kept", "located", "nan", "nulls", "parts", "unscanned")

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.kept: list[tuple[str, Found]] = []
        self.located = False
        self.nan = self.inf = self.nulls = 0
        self.unscanned: str | None = None

    def add(self, index: int, found: Found) -> None:
        if isinstance(found, NonFinite) and (self.located or found.path is None):
            self.nan += found.nan
            self.inf += found.inf
            self.nulls += found.nulls
            self.unscanned = self.unscanned or found.unscanned
        else:
            keys = self.parts.keys
            key = index if keys is None else next(islice(keys, index, None))
            self.kept.append((self.parts.step(key), found))
            self.located = self.located or isinstance(found, NonFinite)

    def total(self) -> Found:
        rest = NonFinite(self.nan, self.inf, self.nulls, unscanned=self.unscanned)
        return combine([*self.kept, ("", rest)]) if self.kept else rest
