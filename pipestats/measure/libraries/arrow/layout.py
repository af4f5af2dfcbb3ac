"""Reading Arrow's memory layouts in place, with regard for slices and nulls."""

from __future__ import annotations

from collections.abc import Iterator
from struct import Struct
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
_READ_OFFSET = {32: Struct("i").unpack_from, 64: Struct("q").unpack_from}


def chunks_of(column: Any) -> list[Any]:
    return column.chunks if isinstance(column, pa.ChunkedArray) else [column]


def windows(array: Any) -> Iterator[tuple[int, Any]]:
    for start in range(0, len(array), WINDOW):
        yield start, array.slice(start, WINDOW)


def buffer_rows(array: Any, index: int, dtype: Any, extra: int = 0) -> Array:
    """A view of the part of a buffer that holds this array's rows, null or not."""
    dtype = np.dtype(dtype)
    start = array.offset * dtype.itemsize
    return np.frombuffer(_host_buffer(array, index), dtype, len(array) + extra, start)


def _host_buffer(array: Any, index: int) -> Any:
    buffer = array.buffers()[index]
    if not buffer.is_cpu:
        raise TypeError("the buffer is on a device")
    return buffer


def offset_span(array: Any, bits: int) -> int:
    """From the start of the first row to the end of the last; quicker than a numpy view."""
    read, buffer, first = _READ_OFFSET[bits], _host_buffer(array, 1), array.offset
    span: int = (
        read(buffer, (first + len(array)) * bits // 8)[0] - read(buffer, first * bits // 8)[0]
    )
    return span


def validity(array: Any) -> Array:
    """True at each row that is not null."""
    if not array.null_count:
        return np.ones(len(array), bool)
    byte, bit = divmod(array.offset, 8)
    packed = np.frombuffer(_host_buffer(array, 0), np.uint8, (bit + len(array) + 7) // 8, byte)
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


def run_values(array: Any) -> Any:
    """The value of each run that a run-end array's rows touch."""
    return array.values.slice(array.find_physical_offset(), array.find_physical_length())


def run_of_each_row(array: Any) -> Array:
    """Indices into `run_values`."""
    ends = integers(
        array.run_ends.slice(array.find_physical_offset(), array.find_physical_length())
    )
    rows: Array = array.offset + np.arange(len(array))
    return np.searchsorted(ends, rows, side="right")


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
