"""The adapters of libraries that `run` doesn't patch. Each says one thing that wrappers need."""

from __future__ import annotations

from typing import Any

from pipestats.adapters.base import Adapter


class Dask(Adapter):
    def is_fingerprinting(self, module: str, function: str) -> bool | None:
        return (module in ("dask.base", "dask.tokenize") and function == "tokenize") or None


class Grain(Adapter):
    def composes(self, method: Any) -> bool | None:
        if getattr(method, "__module__", None) != "grain._src.python.dataset.dataset":
            return None
        name: str = getattr(method, "__qualname__", "")
        return name.startswith(("MapDataset.", "IterDataset.", "_Dataset.")) and "._" not in name
