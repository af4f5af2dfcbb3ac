"""Describes an epoch's order: where it began, and whether anything waits for `set_epoch`."""

from __future__ import annotations

import sys
from collections.abc import Container
from typing import Any

from pipestats.adapters.torch import generators
from pipestats.measure.fingerprint import digest
from pipestats.notices import private_api
from pipestats.stats.repeats import CHECKED_PASSES, ORDERED, Order
from pipestats.wrap.wrapper import innermost, is_wrapper

_RANK_COUNTS = ("num_replicas", "num_processes", "world_size")


def graph_nodes() -> int:
    """It grows with each operation on this thread that records a gradient."""
    with private_api("autograd", "a missing set_epoch shows only in the third epoch"):
        return int(sys.modules["torch"].autograd._get_sequence_nr())
    return 0


def order_of(
    iterator: Any, rank: int | None, number: int, indices: list[Any], told: Container[Any]
) -> Order:
    """`told` holds the samplers on which torch's `set_epoch` has been called."""
    dataset, outer = iterator._dataset, iterator._index_sampler
    samplers = [outer, getattr(outer, "sampler", None)]
    begun = getattr(dataset._pipestats, "index", None) if is_wrapper(dataset) else None
    return Order(
        rank,
        number,
        pass_id=begun[1] * CHECKED_PASSES if type(begun) is tuple else None,
        seed=digest(repr(iterator._base_seed).encode()),
        indices=digest(repr(indices).encode()) if len(indices) >= ORDERED else None,
        is_sharded=any(hasattr(one, name) for one in samplers for name in _RANK_COUNTS),
        untold=_untold_sampler(samplers, told) or _untold_stream(innermost(dataset)),
    )


def _is_at_first_epoch(value: Any, default: int | None) -> bool:
    epoch: Any = getattr(value, "epoch", default) if hasattr(type(value), "set_epoch") else None
    return type(epoch) is int and epoch == 0


def _untold_sampler(samplers: list[Any], told: Container[Any]) -> str | None:
    torchs = sys.modules["torch.utils.data"].DistributedSampler.set_epoch
    for one in map(innermost, samplers):
        if _is_at_first_epoch(one, 0) and getattr(one, "shuffle", None) is True:
            if type(one).set_epoch is not torchs or not one.__hash__:
                return "sampler"
            return None if one in told else "DistributedSampler"
    return None


def _untold_stream(dataset: Any) -> str | None:
    is_stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    if not (is_stream and _is_at_first_epoch(dataset, None)):
        return None
    # Every Hugging Face stream has both methods, and only a shuffled one holds a generator.
    shuffle = getattr(dataset, "shuffle", True)
    return "dataset" if (generators.owned(dataset) if callable(shuffle) else shuffle) else None
