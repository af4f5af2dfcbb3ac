"""One field's values in one element, in the form that all libraries are brought to."""

from __future__ import annotations

import datetime
import decimal
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipestats.measure.blocks import Array

NUMBERS = frozenset({bool, int, float})
SCALARS = NUMBERS | {str, bytes, type(None)}
_SECOND = np.timedelta64(1, "s")


@dataclass(slots=True)
class Values:
    dtype: str
    numbers: Array | None = None  # those that aren't null; times are seconds since the epoch
    nulls: int = 0
    others: int = 0  # values that are neither numbers nor null, such as texts
    shape: tuple[int, ...] | None = None  # A table's column has none, since its rows may vary.
    lengths: Any = ()
    texts: Collection[str | bytes] = ()  # each distinct one at least once, to be hashed and dropped
    source: Any = None  # what the element itself holds, for a user's predicate

    @property
    def count(self) -> int:
        return self.nulls + self.others + (0 if self.numbers is None else self.numbers.size)


def plain(value: Any) -> Any:
    """A number, text or None in place of a library's scalar. Anything else is returned as it is."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        seconds = from_array(np.asarray(value)).numbers
        return float(seconds.item()) if seconds is not None and seconds.size else None
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.number | np.bool_ | np.str_ | np.bytes_):
        return value.item()
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=value.tzinfo or datetime.timezone.utc).timestamp()
    if isinstance(value, datetime.date):
        return float((value - datetime.date(1970, 1, 1)).total_seconds())
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return float(value) if isinstance(value, decimal.Decimal) else value


def from_scalars(items: Sequence[Any], kinds: set[type] | None = None) -> Values:
    """`kinds` are the items' types, which must all be in SCALARS."""
    kinds = set(map(type, items)) if kinds is None else kinds
    numbers: Sequence[Any] = items
    texts: Sequence[Any] = ()
    if not kinds <= NUMBERS:
        numbers = [x for x in items if type(x) in NUMBERS] if kinds & NUMBERS else ()
        is_text = kinds <= {str, bytes}
        texts = items if is_text else [x for x in items if type(x) in (str, bytes)]
    names = sorted(
        kind.__name__ for kind in kinds - {type(None)} - ({int} if float in kinds else set())
    )
    values = Values("|".join(names) or "null", nulls=len(items) - len(numbers) - len(texts))
    if numbers:
        dtype: Any = np.float64 if float in kinds else np.int64 if int in kinds else np.bool_
        try:
            values.numbers = np.array(numbers, dtype)
        except OverflowError:
            values.numbers = np.array([max(min(x, 1e308), -1e308) for x in numbers], np.float64)
    if texts:
        values.others, values.texts = len(texts), set(texts)
        values.lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return values


def from_array(array: Array) -> Values:
    dtype, nulls, shape = array.dtype, 0, array.shape
    if type(array) is not np.ndarray:
        mask = getattr(array, "mask", None)
        array = np.asarray(array)
        if mask is not None and np.ndim(mask):
            array, nulls = array[~mask], int(np.count_nonzero(mask))
    if dtype.kind in "mM":
        kept = array[~np.isnat(array)]
        seconds = (kept - np.datetime64(0, "s") if dtype.kind == "M" else kept) / _SECOND
        return Values(dtype.name, seconds, nulls + array.size - kept.size, shape=shape)
    if dtype.kind in "OUST":
        items = list(map(plain, array.ravel().tolist()))
        values = from_scalars([item for item in items if type(item) in SCALARS])
        values.others += len(items) - values.count
        values.nulls, values.shape = values.nulls + nulls, shape
        return values
    if dtype.kind == "c" or dtype.names:
        return Values(dtype.name, None, nulls, array.size, shape)
    ordinary = dtype.kind in "biu" or dtype in (np.float32, np.float64)
    wide = np.float64 if dtype.itemsize > 2 else np.float32
    return Values(dtype.name, array if ordinary else array.astype(wide), nulls, shape=shape)
