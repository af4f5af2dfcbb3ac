"""Instruments every DataLoader that a script iterates, once the script has imported torch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter
from pipestats.adapters.steps import inner_options
from pipestats.adapters.torch import around, fetchers, passes
from pipestats.adapters.torch.parts import is_staged, staged_parts
from pipestats.adapters.torch.tags import Tags
from pipestats.notices import private_api
from pipestats.wrap import watch


class Loaders:
    """The script keeps its real loaders, datasets and collate_fn: only iterators get wrappers."""

    def __init__(self, adapter: Adapter, tags: Tags) -> None:
        self._adapter, self._tags = adapter, tags

    def patch(self, module: ModuleType, name: str) -> None:
        with private_api(name, "it isn't measured: wrap it with watch()"):
            cls = getattr(module, name)
            self._patch(cls, cls.__iter__, cls._get_iterator)

    def _patch(self, cls: type, begin: Callable[[Any], Any], make: Callable[[Any], Any]) -> None:
        options, tags, create = self._adapter.options, self._tags, cls.__init__  # type: ignore[misc]

        @functools.wraps(create)
        def initialize(loader: Any, /, *args: Any, **kwargs: Any) -> None:
            tags.made(loader)
            create(loader, *args, **kwargs)
            tags.built(loader)

        @functools.wraps(begin)
        def iterate(loader: Any) -> Any:
            if is_staged(loader.dataset):  # the script has instrumented it itself
                return begin(loader)
            return iter(watch(_Pass(loader, begin), tags.of(loader), **inner_options(options)))

        @functools.wraps(make)
        def make_iterator(loader: Any) -> Any:
            attributes = vars(loader)
            if not {"dataset", "collate_fn"} <= attributes.keys() or is_staged(loader.dataset):
                return make(loader)
            parts = staged_parts(attributes, tags.of(loader), options | {"fields": False}, options)
            originals = {name: attributes[name] for name in parts}
            try:
                attributes.update(parts)
                return make(loader)
            finally:
                attributes.update(originals)

        initialize.__signature__ = inspect.signature(create)  # type: ignore[attr-defined]
        around.intercept(self._adapter.replace)
        fetchers.intercept(self._adapter.replace)
        passes.intercept(self._adapter.replace)
        self._adapter.replace(cls, "__init__", initialize)
        self._adapter.replace(cls, "__iter__", iterate)
        self._adapter.replace(cls, "_get_iterator", make_iterator)


class _Pass:
    """A loader as `watch` sees it, with the `__iter__` that it had before the patch."""

    def __init__(self, loader: Any, begin: Callable[[Any], Any]) -> None:
        self._loader, self._begin = loader, begin

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._loader.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Any:
        return self._begin(self._loader)
