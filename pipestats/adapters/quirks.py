"""The adapters of libraries that `run` doesn't patch. Each says one thing that wrappers need."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from pipestats.adapters.base import Adapter


class Arrow(Adapter):
    def native_reader(self, source: Any, watched: Callable[[], Iterator[Any]]) -> Any:
        reader: Any = getattr(sys.modules.get("pyarrow"), "RecordBatchReader", ())
        is_reader = issubclass(type(source), reader)
        return reader.from_batches(source.schema, watched()) if is_reader else None


class Dask(Adapter):
    def is_fingerprinting(self, module: str, function: str) -> bool | None:
        return (module in ("dask.base", "dask.tokenize") and function == "tokenize") or None


class Grain(Adapter):
    def composes(self, method: Any) -> bool | None:
        if getattr(method, "__module__", None) != "grain._src.python.dataset.dataset":
            return None
        name: str = getattr(method, "__qualname__", "")
        return name.startswith(("MapDataset.", "IterDataset.", "_Dataset.")) and "._" not in name


class Pandas(Adapter):
    def reads_callers_frame(self, method: Any) -> bool | None:
        """`query("a > @limit")` looks for `limit` there."""
        return str(method.__module__).startswith("pandas.") or None
