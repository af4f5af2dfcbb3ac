"""The values of an Arrow column."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipestats.measure.fields.values import Values
from pipestats.measure.rule import key_step

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_PLAIN = {
    "string_view": pa.large_string(),
    "binary_view": pa.large_binary(),
}  # Few functions take views.


def arrow_fields(path: str, data: Any) -> Iterator[tuple[str, Values]]:
    """The fields of a table, a batch or a column."""
    if hasattr(data, "schema"):
        for name, column in zip(data.schema.names, data.columns, strict=True):
            yield from arrow_fields(path + key_step(name), column)
        return
    try:
        found = list(column_fields(path, data))
    except pa.ArrowException:  # A type that Arrow can't compute on must not cost the other columns.
        found = [(path, _unread(data))]
    yield from found


def column_fields(path: str, column: Any) -> Iterator[tuple[str, Values]]:
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        chunks = [chunk.storage for chunk in _chunks(column)]
        yield from column_fields(path, pa.chunked_array(chunks, kind.storage_type))
    elif pa.types.is_dictionary(kind):
        flat = _PLAIN.get(str(kind.value_type), kind.value_type)
        chunks = [_without_views(c.dictionary).take(c.indices) for c in _chunks(column)]
        yield from column_fields(path, pa.chunked_array(chunks, flat))
    elif pa.types.is_run_end_encoded(kind):
        yield from column_fields(path, pc.run_end_decode(column))
    elif pa.types.is_map(kind):
        entries = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        yield from column_fields(path, column.cast(entries))
    elif pa.types.is_struct(kind):
        for child, values in zip(kind, column.flatten(), strict=True):
            yield from arrow_fields(path + key_step(child.name), values)
    elif hasattr(kind, "value_field"):  # any kind of list
        items, nested = pc.list_flatten(column), pa.types.is_nested(kind.value_type)
        if nested or pa.types.is_dictionary(kind.value_type):
            yield from column_fields(f"{path}[]", items)
            values = Values("list", others=len(column) - column.null_count)
        else:
            values = _values(items)
        values.dtype = "list" if nested else f"list[{values.dtype}]"
        values.lengths = _numpy(pc.list_value_length(column))
        values.nulls, values.source = values.nulls + column.null_count, column
        yield path, values
    else:
        yield path, _values(column)


def _chunks(column: Any) -> list[Any]:
    return list(getattr(column, "chunks", [column]))


def _without_views(column: Any) -> Any:
    if (plain := _PLAIN.get(str(column.type))) is None:
        return column
    try:
        return column.cast(plain)
    except pa.ArrowNotImplementedError:  # Old releases of pyarrow can't cast a view.
        return pa.array(column.to_pylist(), plain)


def _unread(column: Any) -> Values:
    nulls = column.null_count
    return Values(str(column.type), nulls=nulls, others=len(column) - nulls, source=column)


def _numpy(column: Any) -> Any:
    """Its values that aren't null."""
    return (column.drop_null() if column.null_count else column).to_numpy(zero_copy_only=False)


def _values(column: Any) -> Values:
    kind, types = column.type, pa.types
    values = Values(str(kind), nulls=column.null_count, source=column)
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_floating(kind):
        numbers = _numpy(column)
        values.dtype = numbers.dtype.name
        values.numbers = numbers.astype(np.float32) if types.is_float16(kind) else numbers
    elif types.is_timestamp(kind) or types.is_duration(kind):
        values.numbers = _numpy(column.cast(pa.int64())) / _PER_SECOND[kind.unit]
    elif types.is_date(kind):
        values.numbers = _numpy(column.cast(pa.date64()).cast(pa.int64())) / 1e3
    elif types.is_decimal(kind):
        values.numbers = _numpy(column.cast(pa.float64(), safe=False))
    elif pa.types.is_nested(kind) or not ("string" in values.dtype or "binary" in values.dtype):
        return _unread(column)
    else:
        is_text = "string" in values.dtype
        column = _without_views(column)
        values.dtype, values.others = "string" if is_text else "binary", len(column) - values.nulls
        values.lengths = _numpy((pc.utf8_length if is_text else pc.binary_length)(column))
        # As bytes, they are hashed without being decoded and encoded again.
        values.texts = _numpy(pc.unique(column).cast(pa.large_binary())).tolist()
    return values
