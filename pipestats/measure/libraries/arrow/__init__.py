"""Arrow arrays, batches, tables and scalars."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyarrow as pa

from pipestats.measure.blocks import scan_numbers
from pipestats.measure.libraries.arrow.layout import chunks_of
from pipestats.measure.libraries.arrow.scan import scan_column, scan_table
from pipestats.measure.libraries.arrow.size import column_size, table_size
from pipestats.measure.results import NULL, NonFinite
from pipestats.measure.rule import LAZY, Rule, itself, leaf


def _as_array(scalar: Any) -> Any:
    # Older versions can't repeat an extension scalar.
    return pa.repeat(scalar.value if isinstance(scalar, pa.ExtensionScalar) else scalar, 1)


def _scalar_size(scalar: Any) -> int:
    return column_size([_as_array(scalar)], offsets=False) if scalar.is_valid else 0


def _scan_scalar(scalar: Any) -> NonFinite:
    if not scalar.is_valid:
        return NULL
    found = scan_column([_as_array(scalar)])
    return found if found.path is None else replace(found, path=found.path.removeprefix("[0]"))


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, (pa.RecordBatch, pa.Table)):
        return Rule(table_size, scan_table, table_size, rows=len, to_arrow=itself)
    if issubclass(cls, (pa.Array, pa.ChunkedArray)):
        rule = leaf(lambda x: column_size(chunks_of(x)), lambda x: scan_column(chunks_of(x)))
        return rule._replace(to_arrow=itself)
    if issubclass(cls, pa.Scalar):
        return leaf(_scalar_size, _scan_scalar)
    if issubclass(cls, pa.Buffer):
        return leaf(len)
    if issubclass(cls, pa.Tensor):
        return leaf(lambda x: int(x.to_numpy().nbytes), lambda x: scan_numbers(x.to_numpy()))
    if issubclass(cls, pa.RecordBatchReader):
        return LAZY
    return None
