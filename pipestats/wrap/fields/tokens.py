"""Counts padding, truncation and ignored labels in the fields that tokenizers make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipestats.measure.fields.values import Values
from pipestats.wrap.fields.field import Field

_IGNORED = -100  # torch's losses pass over this label.
ENDINGS = ("attention_mask", "labels", "attention_mask[]", "labels[]")  # of the paths that count


def note(path: str, values: Values, field: Field, others: Mapping[str, Values]) -> str | None:
    """Returns where in the element a sample has only ignored labels, if one has."""
    name = path.removesuffix("[]").rpartition(".")[2]
    if name not in ("attention_mask", "labels") or values.numbers is None:
        return None
    lengths = _lengths(values)
    if lengths is None:
        return None
    wanted = values.numbers.ravel() != (0 if name == "attention_mask" else _IGNORED)
    ends = np.append(0, wanted.cumsum())[lengths.cumsum()]
    used = np.diff(ends, prepend=0)
    if name == "attention_mask":
        longest = int(lengths.max())
        field.tallies.update(tokens=int(used.sum()), slots=int(lengths.sum()), rows=len(used))
        # Only the greatest length of all can be a limit, so shorter ones need no count.
        if longest >= field.longest:
            field.longest = longest
            field.tallies[f"full {longest}"] += int(np.count_nonzero(used == longest))
        return None
    is_text = any("input_ids" in other for other in others)
    empty = np.flatnonzero((used == 0) & (lengths > 0))
    if not is_text or not len(empty):
        return None
    return "it" if len(used) == 1 else f"its row {empty[0]}"


def _lengths(values: Values) -> Any:
    """Each sample's number of values, for a batch, a single sample or a column of lists."""
    assert values.numbers is not None
    if values.shape and len(values.shape) <= 2:
        lengths = np.full(values.shape[0] if len(values.shape) == 2 else 1, values.shape[-1])
    else:
        lengths = np.asarray(values.lengths, np.int64)
    return lengths if len(lengths) and lengths.sum() == values.numbers.size else None
