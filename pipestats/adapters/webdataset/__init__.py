"""webdataset: its pipelines, their shards, and its samples' keys."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter
from pipestats.adapters.webdataset import shards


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
        return shards.count(stream) if _is_pipeline(stream) else None

    def key_in(self, element: Any) -> str | None:
        key = element.get("__key__") if type(element) is dict else None
        return key if type(key) is str else None
