"""The length of an Arrow IPC stream that holds an element, without writing the stream.

pyarrow converts whatever it is given by iterating it, and crashes on a cycle. So it gets only
values that have been rebuilt here from types that are safe to read.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from pipestats.measure.registry import RULES
from pipestats.measure.rule import Parts, failure, no_step, unmeasurable
from pipestats.measure.walk import MAX_DEPTH, Walk, too_deep

_SCALARS = (type(None), bool, int, float, str, bytes, bytearray, date, time, timedelta, Decimal)
_COLUMNS = (pa.Array, pa.ChunkedArray, list)


def ipc_size(x: object) -> int:
    try:
        table = _as_table(_Rebuilder().rebuild(x, 0))
        sink = pa.MockOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
        return int(sink.size())
    except Exception as error:
        raise failure(x, error) from None


class _Rebuilder(Walk[Any]):
    """Turns an element into scalars, lists, dicts and Arrow data, within a walk's leaf limit."""

    def rebuild(self, x: Any, depth: int) -> Any:
        cls = type(x)
        if issubclass(cls, (pa.RecordBatch, pa.Table, pa.Array, pa.ChunkedArray, pa.Scalar)):
            return x
        if depth > MAX_DEPTH:
            raise too_deep()
        rule = RULES[cls]
        if not rule.may_serialize(x):
            raise unmeasurable(x, "converting it would load, consume or copy it from a device")
        if issubclass(cls, _SCALARS) or issubclass(cls, np.generic):
            return x
        if rule.to_arrow is not None:
            x = rule.to_arrow(x)
            if not isinstance(x, np.ndarray):
                return self.rebuild(x, depth + 1)
            if x.dtype.names:
                return self.rebuild({name: x[name] for name in x.dtype.names}, depth + 1)
            if x.dtype.kind not in "OT":
                return _from_numpy(x)
            self.spend(x.size)
            return self.rebuild(x.tolist(), depth + 1)
        parts = rule.size(x)
        if not isinstance(parts, Parts):
            raise unmeasurable(x, "it has no Arrow form")
        return self.rebuild_parts(parts, depth)

    def rebuild_parts(self, parts: Parts, depth: int) -> Any:
        self.spend(len(parts.values))
        values = [self.rebuild(value, depth + 1) for value in parts.values]
        if parts.step is no_step:
            return values[0]
        if parts.keys is None:
            return values
        names = [key if type(key) is str else parts.step(key).strip(".[]") for key in parts.keys]
        fields = dict(zip(names, values, strict=True))
        if len(fields) != len(values):
            raise ValueError("field names repeat")
        return fields


def _from_numpy(a: Any) -> Any:
    """One row for each index of the first axis, with a fixed-size list for each later axis."""
    if a.ndim == 0:
        return pa.array(a.reshape(1))[0]
    column = pa.array(a.reshape(prod(a.shape)))
    for width in reversed(a.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, width)
    return column


def _as_table(x: Any) -> Any:
    if isinstance(x, (pa.RecordBatch, pa.Table)):
        return x
    if isinstance(x, Mapping):
        lengths = {len(value) if isinstance(value, _COLUMNS) else None for value in x.values()}
        if len(lengths) == 1 and None not in lengths:
            return pa.table({name: _as_column(values) for name, values in x.items()})
        return pa.table({name: _as_column([value]) for name, value in x.items()})
    column = _as_column(x if isinstance(x, _COLUMNS) else [x])
    if isinstance(x, list) and x and all(isinstance(row, dict) for row in x):
        return pa.RecordBatch.from_struct_array(column)
    return pa.table({"values": column})


def _as_column(values: Any) -> Any:
    if not isinstance(values, list):
        return values
    kinds = set(map(type, values))
    if kinds == {dict}:
        names = list(dict.fromkeys(name for row in values for name in row))
        if names:
            fields = [_as_column([row.get(name) for row in values]) for name in names]
            return pa.StructArray.from_arrays(fields, names)
    if kinds and all(issubclass(kind, _COLUMNS) for kind in kinds):
        offsets = pa.array(np.cumsum([0, *map(len, values)]), pa.int32())
        if kinds == {list}:
            return pa.ListArray.from_arrays(offsets, _as_column([v for row in values for v in row]))
        columns = [_as_column(row) for row in values]
        chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
        items = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
        return pa.ListArray.from_arrays(offsets, items)
    return pa.array(values)
