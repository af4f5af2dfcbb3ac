"""The payload of Arrow data: the values and offsets of its own rows, without validity bitmaps.

`nbytes` won't do: for a slice it counts a dictionary's or a view's whole parent, and it is slow.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from pipestats.measure.blocks import Array
from pipestats.measure.libraries.arrow import layout

# Schemas met lately, each with its bits per row and the columns whose rows differ in size.
# Comparing schemas is quick, while hashing one or listing its types is not.
_plans: list[tuple[Any, int, list[int]]] = []
_MAX_PLANS = 16
_PLAIN_TEXT = {
    pa.StringArray: 32,
    pa.BinaryArray: 32,
    pa.LargeStringArray: 64,
    pa.LargeBinaryArray: 64,
}


def table_size(table: Any) -> int:
    row_bits, varying = _plan(table.schema)
    rows = table.num_rows
    bits = row_bits * rows
    for index in varying:
        column = table.column(index)
        width = _PLAIN_TEXT.get(type(column))
        if width and rows and not column.null_count:  # the usual case, without the detours
            bits += rows * width + 8 * layout.offset_span(column, width)
        else:
            bits += _bits(layout.chunks_of(column), offsets=True)
    return int(bits + 7) // 8


def column_size(chunks: list[Any], offsets: bool = True) -> int:
    return (_bits(chunks, offsets) + 7) // 8


def _plan(schema: Any) -> tuple[int, list[int]]:
    for known, row_bits, varying in _plans:
        if schema.equals(known):
            return row_bits, varying
    widths = [_fixed_bits(dtype) for dtype in schema.types]
    row_bits = sum(width or 0 for width in widths)
    varying = [index for index, width in enumerate(widths) if width is None]
    _plans[:] = [(schema, row_bits, varying), *_plans[: _MAX_PLANS - 1]]
    return row_bits, varying


def _fixed_bits(dtype: Any) -> int | None:
    """The bits in each row, for a type where they are all alike."""
    if dtype.id in layout.TEXT_OFFSET_BITS or pa.types.is_dictionary(dtype):
        return None
    if isinstance(dtype, pa.BaseExtensionType):
        return _fixed_bits(dtype.storage_type)
    if pa.types.is_null(dtype):
        return 0
    if pa.types.is_fixed_size_list(dtype):
        item = _fixed_bits(dtype.value_type)
        return None if item is None else item * int(dtype.list_size)
    if pa.types.is_struct(dtype):
        widths = [_fixed_bits(field.type) for field in dtype]
        return None if None in widths else sum(width or 0 for width in widths)
    return None if dtype.num_fields else int(dtype.bit_width)


def _bits(chunks: list[Any], offsets: bool) -> int:
    """All of a column's chunks go down together, so that a dictionary they share counts once."""
    chunks = list(filter(len, chunks))
    if not chunks:
        return 0
    rows = sum(map(len, chunks))
    dtype = chunks[0].type
    kind = dtype.id
    if kind in layout.TEXT_OFFSET_BITS:
        bits = rows * offsets * layout.TEXT_OFFSET_BITS[kind]
        for chunk in chunks:
            bits += 8 * _text_bytes(chunk, kind)
        return bits
    if (width := _fixed_bits(dtype)) is not None:
        return rows * width
    if isinstance(dtype, pa.BaseExtensionType):
        return _bits([chunk.storage for chunk in chunks], offsets)
    if kind in layout.LIST_OFFSET_BITS:
        items = [items for chunk in chunks for _, _, items in layout.list_items(chunk)]
        return rows * offsets * layout.LIST_OFFSET_BITS[kind] + _bits(items, offsets)
    if pa.types.is_struct(dtype):
        fields = zip(*map(layout.struct_fields, chunks), strict=True)
        return sum(_bits(list(field), offsets) for field in fields)
    if pa.types.is_dictionary(dtype):
        return rows * int(dtype.index_type.bit_width) + _used_entry_bits(chunks)
    if pa.types.is_run_end_encoded(dtype):
        values = [layout.run_values(chunk) for chunk in chunks]
        return sum(map(len, values)) * int(dtype.run_end_type.bit_width) + _bits(values, offsets)
    if pa.types.is_union(dtype):
        members = [values for chunk in chunks for _, values in layout.union_members(chunk)]
        return 8 * rows + sum(_bits([values], offsets) for values in members)
    raise TypeError("unknown Arrow type")


def _text_bytes(array: Any, kind: int, rows: Array | None = None) -> int:
    """The bytes of all the rows, or of those listed."""
    if kind in layout.TEXT_VIEWS:
        # Each view is 16 bytes, and starts with its length.
        lengths = layout.buffer_rows(array, 1, "4i4")[:, 0]
        lengths = lengths if rows is None else lengths[rows]
    elif rows is None and not array.null_count:
        return layout.offset_span(array, layout.TEXT_OFFSET_BITS[kind])
    else:
        ends = layout.buffer_rows(array, 1, f"i{layout.TEXT_OFFSET_BITS[kind] // 8}", extra=1)
        lengths = np.diff(ends) if rows is None else ends[rows + 1] - ends[rows]
    if array.null_count:
        # A null may have bytes under it.
        valid = layout.validity(array)
        lengths = lengths[valid if rows is None else valid[rows]]
    return int(lengths.sum(dtype=np.int64))


def _used_entry_bits(chunks: list[Any]) -> int:
    used: dict[Any, tuple[Any, list[Array]]] = {}
    for chunk in chunks:
        entries, indices = chunk.dictionary, chunk.indices
        addresses = (buffer.address for buffer in entries.buffers() if buffer is not None)
        _, rows = used.setdefault((entries.offset, len(entries), *addresses), (entries, []))
        rows.append(np.unique(layout.integers(indices)[layout.validity(indices)]))
    total = 0
    for entries, rows in used.values():
        distinct = np.unique(np.concatenate(rows)).astype(np.int64)
        if not len(distinct):
            continue
        if entries.type.id in layout.TEXT_OFFSET_BITS:
            total += 8 * _text_bytes(entries, entries.type.id, distinct)
        else:
            total += _bits([layout.take(entries, distinct)], offsets=False)
    return total
