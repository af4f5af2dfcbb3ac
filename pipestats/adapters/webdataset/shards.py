"""How many shards a pipeline shares out among its workers."""

from __future__ import annotations

import sys
from typing import Any

from pipestats.notices import private_api


def is_shuffle(step: Any) -> bool:
    wds = sys.modules["webdataset"]
    curried = type(step) is wds.filters.FilterFunction
    return bool(step.f is wds.shuffle.f if curried else type(step) is wds.detshuffle)


@private_api("webdataset", "its shards aren't counted")
def count(pipeline: Any) -> int | None:
    """It is known only where a fixed list goes straight to the library's own splitters."""
    wds = sys.modules["webdataset"]
    first, *rest = pipeline.pipeline or [None]
    shards = len(first.urls) if type(first) is wds.SimpleShardList else 0
    for step in rest if shards else ():
        if step is wds.split_by_worker:
            return shards
        if step is wds.split_by_node:
            rank, ranks, *_ = wds.utils.pytorch_worker_info()
            shards = len(range(rank, shards, ranks))
        elif not (step is wds.single_node_only or is_shuffle(step)):
            break
    return None
