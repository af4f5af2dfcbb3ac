"""The rows and batches that `datasets` hands to a mapped function.

Looking a key up decodes its column, and makes `datasets` write that column anew. So a column that
the user has neither read nor set is measured as the Arrow data that it still is.
"""

from __future__ import annotations

from typing import Any

from pipestats.measure.libraries.arrow.layout import chunks_of
from pipestats.measure.libraries.arrow.size import column_size
from pipestats.measure.rule import Parts, Rule, never, unmeasurable
from pipestats.notices import private_api


def _split(x: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Every key in order with what it holds so far, and the Arrow columns of the unread keys."""
    with private_api("datasets", "its rows and batches are not measured"):
        return x.data, {key: x.pa_table.column(key) for key in x.keys_to_format}
    raise unmeasurable(x, "this version of datasets stores it in another way")


def _size(x: Any) -> Parts:
    held, unread = _split(x)
    stored = sum(column_size(chunks_of(column), offsets=False) for column in unread.values())
    return Parts(held.values(), held, own_bytes=stored)  # An unread key holds None, of size 0.


def _scan_row(x: Any) -> Parts:
    held, unread = _split(x)
    return Parts([unread[key][0] if key in unread else held[key] for key in held], held)


def _scan_batch(x: Any) -> Parts:
    held, unread = _split(x)
    return Parts({**held, **unread}.values(), held)


def rule_for(cls: type) -> Rule | None:
    scans = {"LazyRow": _scan_row, "LazyBatch": _scan_batch}
    for base in cls.__mro__:
        if scan := scans.get(base.__name__):
            return Rule(_size, scan, may_serialize=never)
    return None
