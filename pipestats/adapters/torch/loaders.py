"""Instruments every DataLoader that a script iterates, once the script has imported torch."""

from __future__ import annotations

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter
from pipestats.adapters.torch.parts import is_staged, staged_parts
from pipestats.notices import private_api
from pipestats.wrap import watch

_LIBRARIES = tuple(
    os.sep + name + os.sep
    for name in ("site-packages", "dist-packages", "pipestats" + os.sep + "adapters")
)


class Loaders:
    """The script keeps its real loaders, datasets and collate_fn: only iterators get wrappers."""

    def __init__(self, adapter: Adapter, tags: dict[str, Any]) -> None:
        """`tags` gives each tag's settings, and a weak reference to its loader."""
        self._adapter, self._tags = adapter, tags

    def patch(self, module: ModuleType, name: str) -> None:
        with private_api(name, "it isn't measured: wrap it with watch()"):
            cls = getattr(module, name)
            self._patch(cls, cls.__iter__, cls._get_iterator)

    def _patch(self, cls: type, begin: Callable[[Any], Any], make: Callable[[Any], Any]) -> None:
        options = self._adapter.options

        @functools.wraps(begin)
        def iterate(loader: Any) -> Any:
            if is_staged(loader.dataset):  # the script has instrumented it itself
                return begin(loader)
            return iter(watch(_Pass(loader, begin), self._tag(loader), **options))

        @functools.wraps(make)
        def make_iterator(loader: Any) -> Any:
            attributes = vars(loader)
            if not {"dataset", "collate_fn"} <= attributes.keys() or is_staged(loader.dataset):
                return make(loader)
            parts = staged_parts(attributes, self._tag(loader), options)
            originals = {name: attributes[name] for name in parts}
            try:
                attributes.update(parts)
                return make(loader)
            finally:
                attributes.update(originals)

        self._adapter.replace(cls, "__iter__", iterate)
        self._adapter.replace(cls, "_get_iterator", make_iterator)

    def _tag(self, loader: Any) -> str:
        tags = self._tags
        for tag, (_, holder) in tags.items():
            if holder() is loader:
                return tag
        names = ("batch_size", "num_workers")
        settings = _describe(loader), *(getattr(loader, name, None) for name in names)
        # A loader that is made anew for each epoch carries on under its predecessor's tag.
        free = (tag for tag, (old, holder) in tags.items() if (old, holder()) == (settings, None))
        tag = next(free, f"loader{len(tags) + 1 if tags else ''}")
        tags[tag], self._adapter.found[tag] = (settings, weakref.ref(loader)), str(settings[0])
        return tag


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


def _describe(loader: Any) -> str:
    """Such as "Photos of 50,000, first read at train.py:88"."""
    what: str = loader.dataset.__class__.__name__
    data = sys.modules["torch.utils.data"]
    if type(getattr(loader, "sampler", None)) in (data.RandomSampler, data.SequentialSampler):
        try:  # noqa: SIM105 (these samplers ask for the length anyway, and will raise themselves)
            what += f" of {len(loader.dataset):,}"
        except Exception:
            pass
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not any(library in frame.f_code.co_filename for library in _LIBRARIES):
            return f"{what}, first read at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return what
