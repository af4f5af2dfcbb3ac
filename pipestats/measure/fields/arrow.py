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


def column_fields(path: str, column: Any) -> Iterator[tuple[str, Values]]:
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        chunks = [chunk.storage for chunk in getattr(column, "chunks", [column])]
        yield from column_fields(path, pa.chunked_array(chunks, kind.storage_type))
    elif pa.types.is_dictionary(kind):
        yield from column_fields(path, column.cast(kind.value_type))
    elif pa.types.is_struct(kind):
        for child, values in zip(kind, column.flatten(), strict=True):
            yield from column_fields(path + key_step(child.name), values)
    elif (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    ):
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
    else:
        values.others = len(column) - column.null_count
        is_text = "string" in values.dtype
        if is_text or "binary" in values.dtype:
            if values.dtype.endswith("_view"):  # Few functions take views.
                column = column.cast(pa.large_string() if is_text else pa.large_binary())
            values.dtype = "string" if is_text else "binary"
            values.lengths = _numpy((pc.utf8_length if is_text else pc.binary_length)(column))
            values.texts = _numpy(pc.unique(column)).tolist()
    return values
