"""A torch DataLoader's settings, and how many samples each of its batches holds."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping
from typing import Any

from pipestats.adapters.base import RowCounter
from pipestats.hooks import ask
from pipestats.notices import pass_signal, private_api


def is_loader(value: object) -> bool:
    """Whether it is a DataLoader, or the iterator of one."""
    module = sys.modules.get("torch.utils.data.dataloader")
    names = ("DataLoader", "_BaseDataLoaderIter")
    return isinstance(value, tuple(getattr(module, name, ()) for name in names))


def is_subset(dataset: Any) -> bool:
    return type(dataset) is getattr(sys.modules.get("torch.utils.data"), "Subset", None)


def settings(loader: Any) -> Any:
    # These load numpy, which `run` must not do early.
    from pipestats.stats.settings import LoaderSettings
    from pipestats.wrap.wrapper import innermost

    loader, data = innermost(loader), sys.modules["torch.utils.data"]

    def read(name: str) -> Any:
        """An iterator has its loader's settings under private names."""
        return getattr(loader, name if isinstance(loader, data.DataLoader) else f"_{name}", None)

    def count(value: Any) -> int | None:
        return int(value) if isinstance(value, numbers.Integral) and int(value) >= 0 else None

    dataset, workers = innermost(read("dataset")), count(read("num_workers"))
    is_stream = isinstance(dataset, data.IterableDataset)
    return LoaderSettings(
        workers,
        count(getattr(getattr(loader, "_index_sampler", None), "batch_size", None)),
        count(read("prefetch_factor")) if workers else None,
        bool(read("persistent_workers")),
        bool(read("pin_memory")),
        is_stream,
        count(ask("shards", dataset)) if is_stream else None,
        gpu=_uses_gpu(),
    )


def _uses_gpu() -> bool:
    """`is_initialized` reads a flag, where `is_available` would load the driver."""
    backends = map(sys.modules.get, ("torch.cuda", "torch.xpu"))
    return any(getattr(backend, "is_initialized", bool)() for backend in backends)


def length(loader: Any) -> int:
    """torch's own samplers ask for their dataset's length in any case. Others may do more."""
    sampler, batcher = loader.sampler, loader.batch_sampler
    plain = all(
        type(one).__module__.startswith("torch.") for one in (sampler, batcher) if one is not None
    )
    is_stream = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    return len(sampler if batcher is None else batcher) if plain and not is_stream else 0


def first_length(batch: Any, position: int) -> int:
    """For batches that have no sampler to ask."""
    first: Any = batch[0] if type(batch) is list and batch else None
    if type(first) is sys.modules["torch"].Tensor and (shape := first.shape):  # the usual batch
        return int(shape[0])
    return _lengths(batch, columns=True)[0]


@private_api("DataLoader", "a batch counts as one row")
def row_counter(loader: Any, iterator: Any) -> RowCounter | None:
    from pipestats.wrap.wrapper import innermost  # It loads numpy, which `run` must not do early.

    data, sampler = sys.modules["torch.utils.data"], loader._index_sampler
    if not (loader._auto_collation or isinstance(sampler, data.BatchSampler)):
        return None
    collate = loader._collate_fn if loader is iterator else loader.collate_fn
    if innermost(collate) is data.default_collate:
        return first_length
    # A user's collate may put any dimension first, so the sampler knows better.
    size = getattr(sampler, "batch_size", None)
    standard = type(sampler).__name__ == "BatchSampler" and isinstance(sampler, data.BatchSampler)
    if standard and is_loader(iterator):  # else something between may skip or split batches
        if sampler.drop_last:
            return lambda *_: int(sampler.batch_size)
        if getattr(iterator, "_in_order", True) and (total := _length(sampler.sampler)):
            # A resumed loader doesn't start at 0.
            return _by_position(sampler.batch_size, total, iterator._num_yielded)
    return _by_shape(size if type(size) is int else None, bounded=standard)


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except Exception as error:
        pass_signal(error)
        return None


def _by_position(size: int, total: int, done: int) -> RowCounter:
    def count(batch: Any, position: int) -> int:
        left = total - (done + position) * size
        return left if 0 < left < size else size

    return count


def _by_shape(size: int | None, bounded: bool) -> RowCounter:
    """Reads the dimension that held `size` in the pass's first batch, else the leading one."""
    axis: int | None = None

    def count(batch: Any, position: int) -> int:
        nonlocal axis
        lengths = _lengths(batch, columns=False)
        if axis is None:
            axis = lengths.index(size) if size is not None and size in lengths else 0
        return min([*lengths[axis : axis + 1], size]) if bounded and size else lengths[axis]

    return count


def _lengths(batch: Any, columns: bool) -> list[int]:
    """The dimensions of the batch's first column. With `columns`, a list holds columns too."""
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif not isinstance(batch, list | tuple):
        return list(getattr(batch, "shape", ()))
    elif batch and isinstance(batch[0], str | bytes):
        return [len(batch)]
    elif not columns and type(batch) is tuple and set(map(type, batch)) == {tuple}:
        return [len(batch[0]), *_lengths(batch[0], columns)]  # as `tuple(zip(*samples))` makes
    elif columns or isinstance(batch, tuple):
        parts = list(batch)
    else:
        return [len(batch), *(_lengths(batch[0], columns) if batch else ())]
    return next(filter(None, (_lengths(part, columns) for part in parts)), [])
