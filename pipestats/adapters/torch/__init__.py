"""torch and torchdata: DataLoaders, their datasets and their transforms."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter, RowCounter
from pipestats.adapters.torch import batches

_LOADERS = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
}


class Torch(Adapter):
    modules = tuple(_LOADERS)

    def install(self, options: dict[str, Any]) -> None:
        self._tags: Any = None
        super().install(options)

    def patch(self, module: ModuleType) -> None:
        from pipestats.adapters.torch.loaders import Loaders
        from pipestats.adapters.torch.tags import Tags

        self._tags = self._tags or Tags(self.found)
        Loaders(self, self._tags).patch(module, _LOADERS[module.__name__])

    def worker_number(self) -> int | None:
        info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
        return None if info is None else int(info.id)

    def is_loader(self, value: object) -> bool | None:
        return batches.is_loader(value) or None

    def row_counter(self, loader: Any, iterator: Any) -> RowCounter | None:
        return batches.row_counter(loader, iterator) if batches.is_loader(loader) else None

    def composes(self, method: Any) -> bool | None:
        is_torchs = getattr(method, "__module__", None) == "torch.utils.data.dataset"
        return (is_torchs and getattr(method, "__qualname__", "").endswith(".__add__")) or None

    def only_loops(self, dataset: Any) -> bool | None:
        if not batches.is_subset(dataset):
            return None
        return self.only_loops(dataset.dataset) or not hasattr(dataset.dataset, "__getitems__")

    def is_cast_unchecked(self, cls: type) -> bool | None:
        return ("torch", "Tensor") in [(b.__module__, b.__name__) for b in cls.__mro__] or None
