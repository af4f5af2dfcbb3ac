"""Lets a staged dataset do its set-up once for each batch, rather than for each sample.

A DataLoader reads a batch through a *fetcher*, in its own process or in a worker. Other datasets'
fetchers stay as torch makes them.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from pipestats.notices import private_api
from pipestats.process import loader_worker


def intercept(replace: Callable[[Any, str, Any], None] = setattr) -> None:
    if (module := sys.modules.get("torch.utils.data.dataloader")) is None:
        return
    with private_api("DataLoader", "measuring its transforms costs more"):
        kinds = module._DatasetKind
        if not hasattr(kinds.create_fetcher, "_pipestats"):
            replace(kinds, "create_fetcher", staticmethod(_creator(kinds.create_fetcher)))


def _creator(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_fetcher(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        staged: Any = dataset._pipestats if hasattr(type(dataset), "_pipestats_style") else None
        if not hasattr(staged, "take_over"):
            return create(kind, dataset, *args, **kwargs)
        if loader_worker() is not None:
            _freeze_once(os.getpid())
        fetcher = create(kind, dataset, *args, **kwargs)
        staged.take_over(fetcher)
        cls: type = type(fetcher)
        fetcher._pipestats, fetcher.__class__ = staged, _subclass(cls)
        return fetcher

    create_fetcher._pipestats = True  # type: ignore[attr-defined]
    return create_fetcher


@functools.cache
def _freeze_once(pid: int) -> None:
    """Our allocations could set off a full collection, which would read all that is inherited."""
    gc.freeze()


@functools.cache
def _subclass(cls: Any) -> type:
    def fetch(self: Any, indices: Any) -> Any:
        staged = self._pipestats
        return staged.transforms.call(staged.fetch, self, MethodType(cls.fetch, self), indices)

    return type(cls.__name__, (cls,), {"fetch": fetch})
