"""webdataset: its pipelines, their shards, and its samples' keys."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter
from pipestats.notices import private_api


def _is_pipeline(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("webdataset"), "DataPipeline", ()))


class WebDataset(Adapter):
    modules = ("webdataset",)

    def patch(self, module: ModuleType) -> None:
        if hasattr(module, "DataPipeline"):
            from pipestats.adapters.webdataset.passes import Passes

            Passes(self, module).patch()

    def stages_itself(self, dataset: Any) -> bool | None:
        return (bool(self.options) and _is_pipeline(dataset)) or None

    def shards(self, stream: Any) -> int | None:
        """It is known only where a fixed list goes straight to the library's own splitters."""
        if not _is_pipeline(stream):
            return None
        wds = sys.modules["webdataset"]
        with private_api("webdataset", "its shards aren't counted"):
            first, *rest = stream.pipeline or [None]
            count = len(first.urls) if type(first) is wds.SimpleShardList else 0
            for step in rest if count else ():
                if step is wds.split_by_worker:
                    return count
                if step is wds.split_by_node:
                    rank, ranks, *_ = wds.utils.pytorch_worker_info()
                    count = len(range(rank, count, ranks))
                elif not (step is wds.single_node_only or is_shuffle(step)):
                    break
        return None

    def key_in(self, element: Any) -> str | None:
        key = element.get("__key__") if type(element) is dict else None
        return key if type(key) is str else None


def is_shuffle(step: Any) -> bool:
    wds = sys.modules["webdataset"]
    curried = type(step) is wds.filters.FilterFunction
    return step.f is wds.shuffle.f if curried else type(step) is wds.detshuffle
