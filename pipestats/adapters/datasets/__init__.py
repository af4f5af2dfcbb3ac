"""Hugging Face `datasets`: its streams, and its fingerprints."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter


class Datasets(Adapter):
    modules = ("datasets.iterable_dataset",)  # Many projects have a `datasets` of their own.

    def patch(self, module: ModuleType) -> None:
        if hasattr(module, "IterableDataset"):
            from pipestats.adapters.datasets.passes import Passes

            Passes(self, module).patch()

    def shards(self, stream: Any) -> int | None:
        if isinstance(stream, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
            return getattr(stream, "num_shards", None) or getattr(stream, "n_shards", None)
        return None

    def is_fingerprinting(self, module: str, function: str) -> bool | None:
        return (module, function) == ("datasets.fingerprint", "hash") or None
