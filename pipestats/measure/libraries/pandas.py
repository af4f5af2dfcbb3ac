"""pandas frames, series, indexes and arrays. A frame's or series' index is left out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pipestats.measure.blocks import BLOCK, Array, scan_blocks, scan_numbers
from pipestats.measure.libraries.numpy import PLAIN_DTYPES, scan_masked
from pipestats.measure.results import NULL, Found, NonFinite, add_up, only_nulls
from pipestats.measure.rule import UNKNOWN, Parts, Rule, container, fixed, leaf, same_as

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_TIMES = (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray, pd.arrays.PeriodArray)
# Renamed in pandas 2.1.
_NUMPY_BACKED = getattr(pd.arrays, "NumpyExtensionArray", None) or pd.arrays.PandasArray


def _column(frame: Any, index: int) -> Any:
    # The private method takes a tenth of the time of making a Series.
    if hasattr(pd.DataFrame, "_get_column_array"):
        return frame._get_column_array(index)
    return frame.iloc[:, index].array


def _frame_size(frame: Any) -> Parts:
    row_bytes, others = 0, []
    for index, dtype in enumerate(frame.dtypes.tolist()):
        if isinstance(dtype, np.dtype) and dtype in PLAIN_DTYPES:
            row_bytes += dtype.itemsize
        else:
            others.append(_column(frame, index))
    return Parts(others, own_bytes=row_bytes * len(frame))


def _frame_parts(frame: Any) -> Parts:
    return Parts([_column(frame, index) for index in range(frame.shape[1])], frame.columns)


def _frame_columns(frame: Any) -> dict[str, Any]:
    parts = _frame_parts(frame)
    columns = dict(zip(map(str, frame.columns), parts.values, strict=True))
    if len(columns) != frame.shape[1]:
        raise ValueError("column names repeat")
    return columns


def _level_parts(index: Any) -> Parts:
    return Parts([index.get_level_values(level) for level in range(index.nlevels)])


def _windows(array: Any) -> list[tuple[int, Any]]:
    if len(array) <= BLOCK:
        return [(0, array)]
    return [(start, array[start : start + BLOCK]) for start in range(0, len(array), BLOCK)]


def _count_missing(array: Any) -> NonFinite:
    return only_nulls(sum(int(np.count_nonzero(part.isna())) for _, part in _windows(array)))


def _nbytes(array: Any) -> int:
    return int(array.nbytes)


def _arrow_backed_rule() -> Rule:
    from pipestats.measure.libraries.arrow.size import column_size

    # Without offsets, a column weighs the same whichever storage pandas chose for it.
    return leaf(
        lambda array: column_size(array.__arrow_array__().chunks, offsets=False),
        lambda array: same_as(array.__arrow_array__()),
    )


def _text_size(array: Any) -> Parts:
    return same_as(np.asarray(array)[~array.isna()])


def _categorical_size(array: Any) -> Parts:
    codes = array.codes
    used = np.unique(np.concatenate([np.unique(part) for _, part in _windows(codes)]))
    return Parts([array.categories.take(used[used >= 0])], own_bytes=codes.nbytes)


def _scan_categorical(array: Any) -> Found | Parts:
    categories, codes = array.categories, array.codes
    if categories.dtype == object and categories.inferred_type != "string":
        # The code of a missing value is -1, which picks the item added at the end.
        return same_as(np.append(categories.to_numpy(), np.array([None]))[codes])
    missing = _count_missing(array)
    if categories.dtype.kind not in "fc":
        return missing
    values = np.append(np.asarray(categories.tolist()), 0)
    nan = np.isnan(values)
    inf = np.isinf(values) & ~nan
    return replace(scan_blocks(codes, lambda part: (nan[part], inf[part])), nulls=missing.nulls)


def _sparse_size(array: Any) -> Parts:
    return Parts([array.sp_values], own_bytes=int(array.sp_index.nbytes))


def _scan_sparse(array: Any) -> Found | Parts:
    if array.dtype.subtype.kind not in "fc" or array.fill_value is pd.NA:
        return same_as(np.asarray(array))

    def scan(start: int, part: Any) -> NonFinite:
        return scan_numbers(np.asarray(part), locate=lambda at: f"[{start + at[0]}]")

    return add_up([("", scan(start, part)) for start, part in _windows(array)])


def _scan_nullable(array: Any) -> Found | Parts:
    # The public conversions copy, and all but one of them confuse NaN with NA.
    data: Array = array._data
    return scan_masked(data, array._mask)


def _to_arrow(array: Any) -> Any:
    import pyarrow as pa

    if isinstance(array, pd.Categorical) and array.categories.inferred_type.startswith("mixed"):
        raise TypeError("pyarrow would iterate the categories, whatever they are")
    return pa.array(array)


def _array_rule(cls: type) -> Rule:
    if issubclass(cls, pd.arrays.ArrowExtensionArray):
        return _arrow_backed_rule()
    if issubclass(cls, pd.arrays.StringArray):
        return Rule(_text_size, _count_missing)
    if issubclass(cls, _MASKED):
        return leaf(_nbytes, _scan_nullable)
    if issubclass(cls, (*_TIMES, pd.arrays.IntervalArray)):
        return leaf(_nbytes, _count_missing)
    if issubclass(cls, pd.Categorical):
        return Rule(_categorical_size, _scan_categorical)
    if issubclass(cls, pd.arrays.SparseArray):
        return Rule(_sparse_size, _scan_sparse)
    return UNKNOWN


_THROUGH_ARRAY = container(lambda x: same_as(x.array))._replace(to_arrow=lambda x: x.array)


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, pd.DataFrame):
        return Rule(_frame_size, _frame_parts, rows=len, to_arrow=_frame_columns)
    if issubclass(cls, pd.RangeIndex):
        return leaf(lambda index: 8 * len(index))
    if issubclass(cls, pd.MultiIndex):
        return container(_level_parts)
    if issubclass(cls, (pd.Series, pd.Index)):
        return _THROUGH_ARRAY
    if issubclass(cls, _NUMPY_BACKED) and not issubclass(cls, pd.arrays.StringArray):
        return container(lambda array: same_as(np.asarray(array)))._replace(to_arrow=np.asarray)
    if issubclass(cls, pd.api.extensions.ExtensionArray):
        rule = _array_rule(cls)
        return rule if rule is UNKNOWN else rule._replace(to_arrow=_to_arrow)
    if cls is type(pd.NA) or cls is type(pd.NaT):
        return fixed(0, lambda _: NULL)
    if issubclass(cls, pd.Period):
        return fixed(8)
    if issubclass(cls, pd.Interval):
        # An infinite bound is an open end, not a bad value.
        return Rule(lambda interval: Parts((interval.left, interval.right)))
    return None
