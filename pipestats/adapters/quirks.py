"""The adapters of libraries that `run` doesn't patch. Each says one thing that wrappers need."""

from __future__ import annotations

from pipestats.adapters.base import Adapter


class Dask(Adapter):
    def is_fingerprinting(self, module: str, function: str) -> bool | None:
        return (module in ("dask.base", "dask.tokenize") and function == "tokenize") or None
