"""Reading Arrow's memory layouts in place, with regard for slices and nulls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipestats.measure.blocks import Array

# Rows handled at a time wherever memory is needed for each.
WINDOW = 1 << 16

_T = pa.lib
TEXT_OFFSET_BITS = {
    _T.Type_STRING: 32,
    _T.Type_BINARY: 32,
    _T.Type_LARGE_STRING: 64,
    _T.Type_LARGE_BINARY: 64,
    # Views are sized as the plain layout of the same values.
    _T.Type_STRING_VIEW: 32,
    _T.Type_BINARY_VIEW: 32,
}
TEXT_VIEWS = (_T.Type_STRING_VIEW, _T.Type_BINARY_VIEW)
LIST_OFFSET_BITS = {
    _T.Type_LIST: 32,
    _T.Type_MAP: 32,
    _T.Type_LIST_VIEW: 32,
    _T.Type_LARGE_LIST: 64,
    _T.Type_LARGE_LIST_VIEW: 64,
    _T.Type_FIXED_SIZE_LIST: 0,
}
LIST_VIEWS = (_T.Type_LIST_VIEW, _T.Type_LARGE_LIST_VIEW)


def chunks_of(column: Any) -> list[Any]:
    return column.chunks if isinstance(column, pa.ChunkedArray) else [column]


def windows(array: Any) -> Iterator[tuple[int, Any]]:
    for start in range(0, len(array), WINDOW):
        yield start, array.slice(start, WINDOW)


def buffer_rows(array: Any, index: int, dtype: Any, extra: int = 0) -> Array:
    """A view of the part of a buffer that holds this array's rows, null or not."""
    dtype = np.dtype(dtype)
    buffer = array.buffers()[index]
    if not buffer.is_cpu:
        raise TypeError("the buffer is on a device")
    return np.frombuffer(buffer, dtype, len(array) + extra, array.offset * dtype.itemsize)


def validity(array: Any) -> Array:
    """True at each row that is not null."""
    if not array.null_count:
        return np.ones(len(array), bool)
    byte, bit = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[0], np.uint8, (bit + len(array) + 7) // 8, byte)
    return np.unpackbits(packed, bitorder="little")[bit : bit + len(array)].view(bool)


def integers(array: Any) -> Array:
    sign = "i" if pa.types.is_signed_integer(array.type) else "u"
    return buffer_rows(array, 1, f"{sign}{array.type.byte_width}")


def take(array: Any, rows: Array) -> Any:
    # pa.array() would import pandas.
    indices = np.ascontiguousarray(rows, np.int64)
    if len(rows) and (np.diff(indices) == 1).all():
        return array.slice(int(rows[0]), len(rows))
    try:
        return array.take(
            pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(indices)])
        )
    except pa.ArrowNotImplementedError:
        # Views and run-end arrays have no `take` in many versions.
        return pa.concat_arrays([array.slice(0, 0), *(array.slice(i, 1) for i in rows.tolist())])


def list_lengths(array: Any) -> Array:
    """The items in each row of any list type; 0 for a null."""
    kind = array.type.id
    dtype = f"i{LIST_OFFSET_BITS[kind] // 8}"
    lengths: Any
    if kind == _T.Type_FIXED_SIZE_LIST:
        lengths = array.type.list_size
    elif kind in LIST_VIEWS:
        lengths = buffer_rows(array, 2, dtype)
    else:
        lengths = np.diff(buffer_rows(array, 1, dtype, extra=1))
    return np.where(validity(array), lengths, 0)


def list_items(array: Any) -> Iterator[tuple[int, Any, Any]]:
    """A list array in pieces: each one's first row, its rows, and their items.

    Flattening copies where rows are null or out of order, so those pieces are kept small.
    """
    if array.type.id == _T.Type_MAP:
        # A map's own flatten() raises.
        entries = array.values
        array = pa.Array.from_buffers(
            pa.list_(entries.type), len(array), array.buffers()[:2], -1, array.offset, [entries]
        )
    todo = list(windows(array))[::-1]
    while todo:
        start, rows = todo.pop()
        copies = rows.null_count or rows.type.id in LIST_VIEWS
        if copies and len(rows) > 1 and list_lengths(rows).sum() > WINDOW:
            half = len(rows) // 2
            todo += [(start + half, rows.slice(half)), (start, rows.slice(0, half))]
        else:
            yield start, rows, rows.flatten()


def runs(array: Any) -> tuple[Array, Any]:
    """A run-end array's own runs: where each ends, counting from its first row, and the values."""
    first, count = array.find_physical_offset(), array.find_physical_length()
    ends = integers(array.run_ends)[first : first + count].astype(np.int64) - array.offset
    return np.minimum(ends, len(array)), array.values.slice(first, count)


def union_members(array: Any) -> Iterator[tuple[Array, Any]]:
    """For each member of a union: the rows that hold it, and their values."""
    codes = buffer_rows(array, 1, np.int8)
    for member, code in enumerate(array.type.type_codes):
        rows = np.flatnonzero(codes == code)
        if len(rows):
            at = buffer_rows(array, 2, np.int32)[rows] if array.type.mode == "dense" else rows
            yield rows, take(array.field(member), at)


def struct_fields(array: Any) -> list[Any]:
    """A struct's fields, each null wherever the struct is."""
    if array.null_count and any(_has_no_bitmap(field.type) for field in array.type):
        raise TypeError("these fields can't be given their parent's nulls")
    return list(array.flatten())


def _has_no_bitmap(dtype: Any) -> bool:
    if isinstance(dtype, pa.BaseExtensionType):
        return _has_no_bitmap(dtype.storage_type)
    return bool(pa.types.is_union(dtype) or pa.types.is_run_end_encoded(dtype))
