"""`size="sampled"`: payload sizes, for as many elements as the budget allows."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from pipestats.clock import now
from pipestats.measure import QUICK_SIZES, sizeof
from pipestats.measure.registry import MAX_CACHED_TYPES, RULES
from pipestats.measure.rule import Parts
from pipestats.store import SKIPPED
from pipestats.wrap.budget import Spender

_FEW_VALUES = 32  # An element with no more values in all is cheap, and is always sized,
_CHEAP_SECONDS = 100e-6  # unless sizing its type has never taken less than this.


class SampledSizes:
    def __init__(self, spender: Spender) -> None:
        self._spender = spender
        self.table: dict[type, Callable[[Any], int]] = {}  # The hot path takes sizes from here.
        self._least: weakref.WeakKeyDictionary[type, float] = weakref.WeakKeyDictionary()
        self.timed_seconds = 0.0  # The latest `size` spent this long on a costly element.

        def untimed(element: Any) -> int:
            if spender.free > 0:
                spender.free -= 1
                return QUICK_SIZES[type(element)](element)
            if spender.skips > 0:
                spender.skips -= 1
                return SKIPPED
            raise LookupError  # The hot path then falls back to `size`.

        self._untimed = untimed

    def skips(self) -> bool:
        """Whether the next element is left out. If not, `size` has to be asked."""
        if is_skipped := self._spender.skips > 0:
            self._spender.skips -= 1
        return is_skipped

    def size(self, element: Any) -> int | None:
        """The element's payload, or None if it is left out."""
        spender, cls, self.timed_seconds = self._spender, type(element), 0.0
        known = cls in QUICK_SIZES and len(self.table) < MAX_CACHED_TYPES
        if known:
            self.table[cls] = self._untimed
        if self.skips():
            return None
        if spender.free > 0:
            spender.free -= 1
            return sizeof(element)
        start, few = now(), False
        try:
            size = sizeof(element)
            few = True
        finally:
            seconds = now() - start
            least = self._least[cls] = min(seconds, self._least.get(cls, seconds))
            few = few and least < _CHEAP_SECONDS and _has_few(element)
            spender.charge(seconds, cheap=few)
            self.timed_seconds = 0.0 if few else seconds
        if known and few and spender.is_settled:  # The general path's next call looks again.
            self.table[cls], spender.free = QUICK_SIZES[cls], 0
        return size


def _has_few(element: Any) -> bool:
    """Counting values, unlike timing them, gives the same answer on a busy machine."""
    values = [element]
    for value in values:
        rule = RULES[type(value)]
        parts = None if rule.rows or rule.quick else rule.size(value)
        if rule.rows or (
            type(parts) is Parts and len(values) + len(parts.values) > _FEW_VALUES + 1
        ):
            return False
        values += parts.values if type(parts) is Parts else ()
    return True
