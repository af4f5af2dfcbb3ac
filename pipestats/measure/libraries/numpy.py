"""numpy arrays and scalars, with the dtypes of ml_dtypes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipestats.measure.blocks import BLOCK, Array, blocks, scan_numbers, unravel
from pipestats.measure.libraries.python import scan_float, text_size
from pipestats.measure.results import CLEAN, Found, NonFinite, only_nulls
from pipestats.measure.rule import LAZY, Parts, Rule, fixed, leaf, position_step, type_name
from pipestats.measure.walk import MAX_LEAVES, too_many_leaves

PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
"""The common dtypes whose payload is `nbytes`."""


def array_size(a: Array) -> int | Parts:
    dtype = a.dtype
    if dtype in PLAIN_DTYPES:
        return a.nbytes
    if dtype.names is not None:
        return Parts([a[name] for name in dtype.names])
    if dtype.kind == "O":
        return _objects(a)
    if dtype.kind in "US":
        return _padded_text_size(a)
    if dtype.kind == "T":
        return sum(text_size(text) for text in _strings(a) if type(text) is str)
    return a.nbytes


def scan_array(a: Array, mask: Array | None = None) -> Found | Parts:
    """`mask` is true at the values to leave out; the caller counts those."""
    dtype = a.dtype
    kind = dtype.kind
    if kind in "iubUS":
        return CLEAN
    if dtype.names is not None:
        return Parts([a[name] for name in dtype.names], dtype.names)
    if kind == "O":
        return _objects(a)
    if kind in "mM":
        return only_nulls(sum(_count(np.isnat(a[i]), mask, i) for i in blocks(a.shape)))
    if kind == "T":
        if not hasattr(dtype, "na_object"):
            return CLEAN
        return only_nulls(sum(type(text) is not str for text in _strings(a)))
    return scan_numbers(a, mask)


def _count(flags: Array, mask: Array | None, index: tuple[Any, ...]) -> int:
    return int(np.count_nonzero(flags if mask is None else flags & ~mask[index]))


def _objects(a: Array, mask: Array | None = None) -> Parts:
    if a.size > MAX_LEAVES:
        raise too_many_leaves()
    values: Any = _Flat(a)
    if mask is not None:
        values = [None if hide else value for value, hide in zip(a.flat, mask.flat, strict=True)]
    return Parts(values, step=lambda flat: position_step(unravel(flat, a.shape)))


class _Flat:
    """An array's values in row-major order. `ravel` may copy, and `flat` iterates only once."""

    def __init__(self, a: Array) -> None:
        self.a = a

    def __len__(self) -> int:
        return self.a.size

    def __iter__(self) -> Iterator[Any]:
        return iter(self.a.flat)


def _strings(a: Array) -> Iterator[Any]:
    if a.size > MAX_LEAVES:
        raise too_many_leaves()
    return iter(a.flat)


def _padded_text_size(a: Array) -> int:
    if not a.nbytes:
        return 0
    total = 0
    for index in blocks(a.shape, max(1, 4 * BLOCK // a.itemsize)):
        block = np.ascontiguousarray(a[index], a.dtype.newbyteorder("="))
        total += int(np.char.str_len(block).sum())
        if a.dtype.kind == "U":
            points = block.view(np.uint32)
            # UTF-8 takes one more byte from each of these code points on.
            total += sum(int(np.count_nonzero(points >= at)) for at in (0x80, 0x800, 0x10000))
    return total


def _masked_size(a: Any) -> Parts:
    mask = np.ma.getmask(a)
    return Parts([np.asarray(a)], own_bytes=0 if mask is np.ma.nomask else mask.nbytes)


def scan_masked(data: Array, mask: Array) -> Found | Parts:
    names = data.dtype.names
    if names is not None:
        return Parts([np.ma.MaskedArray(data[name], mask[name]) for name in names], names)
    if data.dtype.kind in "OT":
        return _objects(data, mask)
    found = scan_array(data, mask)
    assert isinstance(found, NonFinite)
    hidden = int(np.count_nonzero(mask))
    return replace(found, nulls=found.nulls + hidden) if hidden else found


def _scan_masked_array(a: Any) -> Found | Parts:
    mask: Any = np.ma.getmask(a)
    data = np.asarray(a)
    return scan_array(data) if mask is np.ma.nomask else scan_masked(data, np.asarray(mask))


# A plain view keeps a subclass's own indexing and ufuncs (matrix, memmap, units) out of the way.
_VIEWED = Rule(
    lambda x: array_size(np.asarray(x)), lambda x: scan_array(np.asarray(x)), to_arrow=np.asarray
)


def rule_for(cls: type) -> Rule | None:
    if cls is np.ndarray:
        return Rule(array_size, scan_array, to_arrow=np.asarray)
    if issubclass(cls, np.ndarray):
        if issubclass(cls, np.ma.MaskedArray):
            return Rule(_masked_size, _scan_masked_array, to_arrow=np.ma.asarray)
        return _VIEWED
    if issubclass(cls, (str, bytes)):
        return None
    if issubclass(cls, (np.float16, np.float32, np.float64)):
        return fixed(np.dtype(cls).itemsize, scan_float)
    if issubclass(cls, (np.integer, np.bool_)) and not issubclass(cls, np.timedelta64):
        return leaf(lambda number: int(number.itemsize))
    if issubclass(cls, np.generic):
        return _VIEWED
    if type_name(cls).endswith(".NpzFile"):
        return LAZY
    return None
