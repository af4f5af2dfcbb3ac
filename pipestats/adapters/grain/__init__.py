"""Grain. The rest is imported once the program uses it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter
from pipestats.notices import private_api


class Grain(Adapter):
    modules = ("grain",)
    pipelines: Any = None
    number: int | None = None  # It is set in the workers of `mp_prefetch`.

    def patch(self, module: ModuleType) -> None:
        from pipestats.adapters.grain.pipelines import GrainPipelines

        self.pipelines = GrainPipelines(self)
        with private_api("Grain", "it isn't measured: wrap it with watch()"):
            self.pipelines.install(module)

    def worker_number(self) -> int | None:
        return self.number

    def composes(self, method: Any) -> bool | None:
        if getattr(method, "__module__", None) != "grain._src.python.dataset.dataset":
            return None
        name: str = getattr(method, "__qualname__", "")
        return name.startswith(("MapDataset.", "IterDataset.", "_Dataset.")) and "._" not in name
