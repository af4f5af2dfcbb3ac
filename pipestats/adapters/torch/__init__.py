"""torch and torchdata: DataLoaders, their datasets and their transforms."""

from __future__ import annotations

import bisect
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
    modules = (*_LOADERS, "torch.autograd")

    def install(self, options: dict[str, Any]) -> None:
        self._tags: Any = None
        super().install(options)

    def patch(self, module: ModuleType) -> None:
        if module.__name__ == "torch.autograd":
            if self.options.get("on_nonfinite", "off") != "off":
                from pipestats.adapters.torch.losses import scanning

                self.replace(module, "backward", scanning(module.backward))
            return
        from pipestats.adapters.torch.loaders import Loaders
        from pipestats.adapters.torch.tags import Tags

        self._tags = self._tags or Tags(self.describe)
        Loaders(self, self._tags).patch(module, _LOADERS[module.__name__])

    def worker_number(self) -> int | None:
        info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
        return None if info is None else int(info.id)

    def is_loader(self, value: object) -> bool | None:
        return batches.is_loader(value) or None

    def row_counter(self, loader: Any, iterator: Any) -> RowCounter | None:
        return batches.row_counter(loader, iterator) if batches.is_loader(loader) else None

    def settings(self, loader: Any) -> Any:
        return batches.settings(loader) if batches.is_loader(loader) else None

    def length(self, source: Any) -> int | None:
        return batches.length(source) if batches.is_loader(source) else None

    def before_pass(self, loader: Any) -> None:
        if batches.is_loader(loader):
            from pipestats.adapters.torch import passes

            passes.intercept()

    def follower(self, iterator: Any, probe: Any) -> Any:
        passes = sys.modules.get("pipestats.adapters.torch.passes")
        return passes and passes.follower(iterator, probe)

    def parts_of(self, dataset: Any) -> Any:
        if batches.is_subset(dataset):
            return [dataset.dataset], lambda index: (0, dataset.indices[index])
        if type(dataset) is not getattr(sys.modules.get("torch.utils.data"), "ConcatDataset", None):
            return None

        def locate(index: int) -> tuple[int, int]:
            index += len(dataset) if index < 0 else 0
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            return part, index - (dataset.cumulative_sizes[part - 1] if part else 0)

        return dataset.datasets, locate

    def is_capturing(self) -> bool | None:
        cuda = sys.modules.get("torch.cuda")
        return (cuda and cuda.is_initialized() and cuda.is_current_stream_capturing()) or None

    def relays_errors(self, module: str) -> bool | None:
        return module == "torch._utils" or None

    def composes(self, method: Any) -> bool | None:
        is_torchs = getattr(method, "__module__", None) == "torch.utils.data.dataset"
        return (is_torchs and getattr(method, "__qualname__", "").endswith(".__add__")) or None

    def only_loops(self, dataset: Any) -> bool | None:
        if not batches.is_subset(dataset):
            return None
        return self.only_loops(dataset.dataset) or not hasattr(dataset.dataset, "__getitems__")

    def is_cast_unchecked(self, cls: type) -> bool | None:
        return ("torch", "Tensor") in [(b.__module__, b.__name__) for b in cls.__mro__] or None
