"""How many samples a torch DataLoader's batch holds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from pipestats.wrap.cursor import Cursor


def is_loader(value: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return isinstance(value, getattr(data, "DataLoader", ()))


def row_counter(loader: Any, cursor: Cursor) -> Callable[[Any, int], int | None] | None:
    """A function from a batch and its position to its samples, if the loader batches."""
    data, sampler = sys.modules["torch.utils.data"], getattr(loader, "batch_sampler", None)
    if sampler is None:
        return None

    def count(batch: Any, position: int) -> int | None:
        try:
            # A user's collate may put any dimension first, so the sampler is the better witness.
            if loader.collate_fn is not data.default_collate and type(sampler) is data.BatchSampler:
                if sampler.drop_last:
                    return int(sampler.batch_size)
                if hasattr(sampler.sampler, "__len__") and getattr(loader, "in_order", True):
                    # A resumed loader doesn't start at 0.
                    before = getattr(cursor.target, "_num_yielded", position + 1) - 1
                    left = len(sampler.sampler) - before * sampler.batch_size
                    if left > 0:
                        return int(min(sampler.batch_size, left))
            return _leading(batch, loader.collate_fn is data.default_collate)
        except Exception:
            return None

    return count


def _leading(batch: Any, transposed: bool) -> int | None:
    """The length of the batch's first column."""
    if isinstance(batch, Mapping):
        lengths = (_leading(column, transposed) for column in batch.values())
        return next((length for length in lengths if length is not None), None)
    if isinstance(batch, list | tuple):
        if not batch or isinstance(batch[0], str | bytes):
            return len(batch) or None
        is_columns = transposed or isinstance(batch, tuple)
        return _leading(batch[0], transposed) if is_columns else len(batch)
    shape: Any = getattr(batch, "shape", ())
    return int(shape[0]) if len(shape) else None
