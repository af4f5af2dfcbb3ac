"""One field's values in one element, in the form that all libraries are brought to."""

from __future__ import annotations

import datetime
import decimal
import math
import struct
import uuid
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from operator import attrgetter
from pathlib import PurePath
from typing import Any

import numpy as np

from pipestats.measure.blocks import Array
from pipestats.measure.registry import MAX_CACHED_TYPES

_TIMES = frozenset({datetime.datetime, datetime.date, datetime.timedelta})
NUMBERS = _TIMES | {bool, int, float}
SCALARS = NUMBERS | {str, bytes, type(None)}
_EPOCH = datetime.datetime(1970, 1, 1)
_CODES = {"d": np.float64, "q": np.int64, "?": np.bool_}  # of the struct module
_USUAL = {np.dtype(name): name for name in ("float32", "float64", "int64", "uint8")}
_zone = attrgetter("tzinfo")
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
    holder: tuple[Any, str] | None = None  # a pandas or polars value, and this one's path in it
    is_finite: bool = False  # It has no numbers to read, and is known to hold no NaN or null.

    @property
    def count(self) -> int:
        return self.nulls + self.others + (0 if self.numbers is None else self.numbers.size)


def plain(value: Any) -> Any:
    """One of SCALARS in place of another kind of scalar. Anything else is returned as it is."""
    cls: Any = type(value)
    convert = converter(cls)
    return convert(value) if convert else value


@lru_cache(MAX_CACHED_TYPES)
def converter(cls: type) -> Callable[[Any], Any] | None:
    if cls in SCALARS:
        return None
    if cls.__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return lambda _: None
    return next((how for base, how in _CONVERTERS if issubclass(cls, base)), None)


def _numpy_time(value: Any) -> Any:
    return value.astype("M8[us]" if value.dtype.kind == "M" else "m8[us]").item()


_CONVERTERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (Enum, lambda member: plain(member._value_)),
    (np.datetime64 | np.timedelta64, _numpy_time),
    (np.floating, float),
    (np.integer | np.bool_, lambda number: number.item()),
    (int, int.__int__),
    (float, float.__float__),
    (str, str.__str__),
    (bytes | bytearray, lambda data: bytes(memoryview(data))),
    (PurePath | uuid.UUID, str),
    (decimal.Decimal, lambda number: math.nan if number.is_nan() else float(number)),
    (datetime.datetime, lambda time: datetime.datetime.combine(time.date(), time.timetz())),
    (datetime.date, lambda day: datetime.date(day.year, day.month, day.day)),
    (datetime.timedelta, lambda span: datetime.timedelta(seconds=span.total_seconds())),
]


def _seconds(x: Any) -> Any:
    """A time without a zone is taken for UTC. A number is returned as it is."""
    cls = type(x)
    if cls is datetime.datetime:
        return x.timestamp() if x.tzinfo else (x - _EPOCH).total_seconds()
    if cls is datetime.date:
        x -= _EPOCH.date()
    return x.total_seconds() if cls in _TIMES else x


def from_scalars(items: Sequence[Any], kinds: set[type] | None = None) -> Values:
    """`kinds` are the items' types, which must all be in SCALARS."""
    kinds = set(map(type, items)) if kinds is None else kinds
    numbers: Sequence[Any] = items
    texts: Sequence[Any] = ()
    if not kinds <= NUMBERS:
        numbers, texts = _only(NUMBERS, items, kinds), _only({str, bytes}, items, kinds)
    values = Values("", nulls=len(items) - len(numbers) - len(texts))
    if numbers:
        if kinds & _TIMES:  # Only a time with a zone can give its own seconds.
            zoned = kinds == {datetime.datetime} and all(map(_zone, numbers))
            convert: Any = datetime.datetime.timestamp if zoned else _seconds
            numbers = list(map(convert, numbers))
        is_float = float in kinds or kinds & _TIMES
        code = "d" if is_float else "q" if int in kinds else "?"
        try:  # This takes a third of numpy's own time.
            values.numbers = np.frombuffer(
                struct.pack(f"{len(numbers)}{code}", *numbers), _CODES[code]
            )
        except (OverflowError, struct.error):
            clipped = [max(min(x, 1e308), -1e308) if type(x) is int else x for x in numbers]
            values.numbers = np.array(clipped, np.float64)
    named = kinds - {type(None)}
    if float in kinds and len(named) > 1:  # pandas marks a gap with NaN in a column of any type.
        gaps_only = not any(type(x) is float and x == x for x in items) and int not in kinds
        named -= {float} if gaps_only else {int}
    values.dtype = "|".join(sorted(kind.__name__ for kind in named)) or "null"
    if texts:
        values.others, values.texts = len(texts), set(texts)
        values.lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return values


def _only(wanted: Set[type], items: Sequence[Any], kinds: set[type]) -> Sequence[Any]:
    if not kinds & wanted:
        return ()
    if kinds - wanted == {type(None)}:  # This usual case takes half the time.
        return [x for x in items if x is not None]
    return items if kinds <= wanted else [x for x in items if type(x) in wanted]


def from_array(array: Array) -> Values:
    dtype, nulls, shape = array.dtype, 0, array.shape
    if type(array) is np.ndarray and dtype in _USUAL:
        return Values(_USUAL[dtype], array, shape=shape)
    if type(array) is not np.ndarray:
        mask = getattr(array, "mask", None)
        array = np.asarray(array)
        if mask is not None and np.any(mask):
            array, nulls = array[~mask], int(np.count_nonzero(mask))
    if dtype.kind in "mM":
        kept = array[~np.isnat(array)]
        if np.datetime_data(dtype)[0] in ("Y", "M"):  # These have no fixed length in seconds.
            kept = kept.astype(f"{dtype.kind}8[s]")
        seconds = (kept - np.datetime64(0, "s") if dtype.kind == "M" else kept) / _SECOND
        return Values(_name(dtype), seconds, nulls + array.size - kept.size, shape=shape)
    if dtype.kind == "c" or issubclass(dtype.type, np.void):
        return Values(_name(dtype), None, nulls, array.size, shape)
    if not (dtype.kind in "biu" or dtype in (np.float32, np.float64)):
        array = array.astype(np.float64 if dtype.itemsize > 2 else np.float32)
    return Values(_name(dtype), array, nulls, shape=shape)


@lru_cache(MAX_CACHED_TYPES)
def _name(dtype: np.dtype[Any]) -> str:
    """numpy takes microseconds to work a name out."""
    return dtype.name
