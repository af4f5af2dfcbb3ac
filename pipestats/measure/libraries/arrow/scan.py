"""The NaN, Inf and null values of Arrow data: those that `to_pylist()` would show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipestats.measure.blocks import scan_numbers
from pipestats.measure.libraries.arrow import layout
from pipestats.measure.results import CLEAN, Kind, NonFinite, add_up
from pipestats.measure.rule import failure, key_step

_T = pa.lib
_FLOATS = {_T.Type_HALF_FLOAT: "f2", _T.Type_FLOAT: "f4", _T.Type_DOUBLE: "f8"}


class _First(NamedTuple):
    row: int
    within: str
    """The path inside that row's value."""
    kind: Kind


class _Counts(NamedTuple):
    nan: int = 0
    inf: int = 0
    nulls: int = 0
    first: _First | None = None

    def at(self, row: int, step: str = "") -> _Counts:
        """The same counts, with the first one's place as the parent array sees it."""
        assert self.first is not None
        return self._replace(first=_First(int(row), step + self.first.within, self.first.kind))

    def after(self, rows: int) -> _Counts:
        return self.at(rows + self.first.row) if self.first else self


def _total(parts: Iterable[_Counts]) -> _Counts:
    nan = inf = nulls = 0
    first = None
    for part in parts:
        nan, inf, nulls = nan + part.nan, inf + part.inf, nulls + part.nulls
        if part.first and (first is None or part.first.row < first.row):
            first = part.first
    return _Counts(nan, inf, nulls, first)


def scan_table(table: Any) -> NonFinite:
    parts = []
    for index, column in enumerate(table.columns):
        try:
            found = scan_column(layout.chunks_of(column))
        except Exception as error:
            found = NonFinite(unscanned=failure(column, error).cause)
        if found is not CLEAN:
            parts.append((key_step(table.field(index).name) if found.path else "", found))
    return add_up(parts)


def scan_column(chunks: list[Any]) -> NonFinite:
    parts, start = [], 0
    for chunk in chunks:
        parts.append(_scan(chunk).after(start))
        start += len(chunk)
    nan, inf, nulls, first = parts[0] if len(parts) == 1 else _total(parts)
    if first is None:
        return NonFinite(nulls=nulls) if nulls else CLEAN
    return NonFinite(nan, inf, nulls, f"[{first.row}]{first.within}", first.kind)


def _scan(array: Any) -> _Counts:
    dtype = array.type
    kind = dtype.id
    if not len(array):
        return _Counts()
    if kind in _FLOATS:
        return _scan_floats(array, _FLOATS[kind])
    if isinstance(dtype, pa.BaseExtensionType):
        return _scan(array.storage)
    if kind in layout.LIST_OFFSET_BITS:
        return _total(_scan_lists(array))
    if kind == _T.Type_STRUCT:
        scan = _scan_structs
    elif kind == _T.Type_DICTIONARY:
        scan = _scan_dictionary
    elif kind == _T.Type_RUN_END_ENCODED:
        if _scan(layout.run_values(array)) == _Counts():
            return _Counts()
        scan = _scan_runs
    elif dtype.num_fields:
        scan = _scan_union
    else:
        return _Counts(nulls=array.null_count)
    return _total(_total(scan(rows)).after(start) for start, rows in layout.windows(array))


def _scan_floats(array: Any, dtype: str) -> _Counts:
    nulls = array.null_count
    if nulls == len(array):
        return _Counts(nulls=nulls)
    values = layout.buffer_rows(array, 1, dtype)
    found = scan_numbers(values, locate=_row)
    if found.path is None or not nulls:
        return _from_numpy(found, nulls)
    # The buffer may hold anything under a null, so count again without those rows.
    return _total(
        _from_numpy(
            scan_numbers(values[start : start + len(rows)], ~layout.validity(rows), _row),
            rows.null_count,
        ).after(start)
        for start, rows in layout.windows(array)
    )


def _row(at: tuple[int, ...]) -> str:
    return str(at[0])


def _from_numpy(found: NonFinite, nulls: int) -> _Counts:
    first = _First(int(found.path), "", found.kind) if found.path and found.kind else None
    return _Counts(found.nan, found.inf, nulls, first)


def _scan_lists(array: Any) -> Iterator[_Counts]:
    yield _Counts(nulls=array.null_count)
    for start, rows, items in layout.list_items(array):
        counts = _scan(items)
        if counts.first:
            ends = np.cumsum(layout.list_lengths(rows), dtype=np.int64)
            row = int(np.searchsorted(ends, counts.first.row, side="right"))
            item = counts.first.row - (ends[row - 1] if row else 0)
            counts = counts.at(start + row, f"[{item}]")
        yield counts


def _scan_structs(array: Any) -> Iterator[_Counts]:
    # A null struct is one null, though each of its fields shows it too.
    yield _Counts(nulls=array.null_count * (1 - array.type.num_fields))
    for field, values in zip(array.type, layout.struct_fields(array), strict=True):
        counts = _scan(values)
        yield counts.at(counts.first.row, key_step(field.name)) if counts.first else counts


def _scan_dictionary(array: Any) -> Iterator[_Counts]:
    entries, indices = array.dictionary, array.indices
    yield _Counts(nulls=indices.null_count)
    if _scan(entries) != _Counts():
        # Only the entries in use count, once for each use.
        rows = np.flatnonzero(layout.validity(indices))
        yield from _scan_picked(entries, layout.integers(indices)[rows], rows)


def _scan_runs(array: Any) -> Iterator[_Counts]:
    return _scan_picked(layout.run_values(array), layout.run_of_each_row(array), range(len(array)))


def _scan_picked(values: Any, picks: Any, rows: Any) -> Iterator[_Counts]:
    """Scan `values[picks]`, which stand at `rows` of their parent."""
    if values.type.id in _FLOATS:
        counts = _scan(layout.take(values, picks))
        yield counts.at(rows[counts.first.row]) if counts.first else counts
        return
    # Any other value may be large: scan each once in place, rather than copy it for every use.
    distinct, firsts, uses = np.unique(picks, return_index=True, return_counts=True)
    for pick, first, times in zip(distinct.tolist(), firsts, uses.tolist(), strict=True):
        nan, inf, nulls, found = _scan(values.slice(pick, 1))
        counts = _Counts(nan * times, inf * times, nulls * times, found)
        yield counts.at(rows[first]) if found else counts


def _scan_union(array: Any) -> Iterator[_Counts]:
    for rows, values in layout.union_members(array):
        counts = _scan(values)
        yield counts.at(rows[counts.first.row]) if counts.first else counts
