"""polars frames and series.

They are read through Arrow, which shares their memory. polars' own expressions would run on its
thread pool, which hangs in a forked worker.
"""

from __future__ import annotations

from typing import Any

import polars as pl

from pipestats.measure.libraries.arrow.scan import scan_column
from pipestats.measure.libraries.arrow.size import column_size
from pipestats.measure.results import Found, only_nulls
from pipestats.measure.rule import LAZY, Parts, Rule, same_as

# By name, since the set of types differs between versions.
_WIDTHS = {
    **{f"{sign}Int{8 * width}": width for sign in ("", "U") for width in (1, 2, 4, 8, 16)},
    **{"Float16": 2, "Float32": 4, "Float64": 8, "Decimal": 16, "Null": 0},
    **{"Date": 4, "Time": 8, "Datetime": 8, "Duration": 8},
}


def _name(dtype: Any) -> str:
    return str(dtype.base_type().__name__)


def chunks(series: Any) -> list[Any]:
    # The newest level keeps string views as they are; any other copies the text.
    level = {"compat_level": pl.CompatLevel.newest()} if hasattr(pl, "CompatLevel") else {}
    parts = series.get_chunks() if series.n_chunks() > 1 else [series]
    return [chunk.to_arrow(**level) for chunk in parts]


def _series_size(series: Any) -> int | Parts:
    name = _name(series.dtype)
    if name in _WIDTHS:
        return _WIDTHS[name] * len(series)
    if name == "Object":
        return same_as(series.to_list())
    return column_size(chunks(series), offsets=False)


def _scan_series(series: Any) -> Found | Parts:
    name = _name(series.dtype)
    if name == "Object":
        return same_as(series.to_list())
    if name.startswith("Float") or name in ("List", "Array", "Struct", "Extension"):
        return scan_column(chunks(series))
    return only_nulls(series.null_count())


def _frame_size(frame: Any) -> Parts:
    # By the schema, since taking a constant column out of the frame would expand it.
    widths = [_WIDTHS.get(_name(dtype)) for dtype in frame.dtypes]
    others = [frame.to_series(index) for index, width in enumerate(widths) if width is None]
    return Parts(others, own_bytes=frame.height * sum(width or 0 for width in widths))


def _frame_parts(frame: Any) -> Parts:
    return Parts(frame.get_columns(), frame.columns)


def _series_to_arrow(series: Any) -> Any:
    if _name(series.dtype) == "Object":
        raise TypeError("Arrow would get the objects' addresses")
    # On a clone, since the export joins a series' chunks in place.
    return series.clone().to_arrow()


def _frame_columns(frame: Any) -> dict[str, Any]:
    return {series.name: series for series in frame.get_columns()}


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, pl.DataFrame):
        return Rule(_frame_size, _frame_parts, rows=len, to_arrow=_frame_columns)
    if issubclass(cls, pl.Series):
        return Rule(_series_size, _scan_series, to_arrow=_series_to_arrow)
    if issubclass(cls, pl.LazyFrame):
        return LAZY
    return None
