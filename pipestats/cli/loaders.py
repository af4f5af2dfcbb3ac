"""Instruments every DataLoader that a script iterates, once the script has imported torch."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pipestats.integrations.torch import is_staged, staged_parts
from pipestats.notices import warn
from pipestats.wrap import watch

_CLASSES = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
}
_LIBRARIES = tuple(
    os.sep + name + os.sep
    for name in ("site-packages", "dist-packages", "pipestats" + os.sep + "cli")
)


@dataclass
class Known:
    """A loader's tag, and what tells the user which loader that is."""

    tag: str
    description: str
    settings: tuple[object, ...]
    holder: Callable[[], Any]


class Loaders:
    """The script keeps its real loaders, datasets and collate_fn: only iterators get stand-ins."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.known: list[Known] = []
        self._options = options

    def install(self) -> None:
        # Importing torch here would come before the script sets its environment variables.
        for module, name in _CLASSES.items():
            _after_import(module, functools.partial(self._patch, name))

    def _patch(self, name: str, module: ModuleType) -> None:
        cls: Any = getattr(module, name, None)
        if not hasattr(cls, "_get_iterator"):
            warn(f"pipestats can't instrument this version of {name}; wrap it with watch().")
            return
        begin, make = cls.__iter__, cls._get_iterator

        @functools.wraps(begin)
        def iterate(loader: Any) -> Any:
            if is_staged(loader.dataset):  # the script has instrumented it itself
                return begin(loader)
            return iter(watch(_Pass(loader, begin), self._tag(loader), **self._options))

        @functools.wraps(make)
        def make_iterator(loader: Any) -> Any:
            attributes = vars(loader)
            if not {"dataset", "collate_fn"} <= attributes.keys() or is_staged(loader.dataset):
                return make(loader)
            parts = staged_parts(attributes, self._tag(loader), self._options)
            originals = {name: attributes[name] for name in parts}
            try:
                attributes.update(parts)
                return make(loader)
            finally:
                attributes.update(originals)

        cls.__iter__, cls._get_iterator = iterate, make_iterator

    def _tag(self, loader: Any) -> str:
        for known in self.known:
            if known.holder() is loader:
                return known.tag
        description = _describe(loader)
        settings = tuple(getattr(loader, name, None) for name in ("batch_size", "num_workers"))
        for known in self.known:
            # A loader that is made anew for each epoch carries on under its predecessor's tag.
            if (known.description, known.settings, known.holder()) == (description, settings, None):
                known.holder = weakref.ref(loader)
                return known.tag
        tag = f"loader{len(self.known) + 1 if self.known else ''}"
        self.known.append(Known(tag, description, settings, weakref.ref(loader)))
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


def _after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder:
    """Lets the usual finders find one module, and calls back when it has been executed."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._asking = name, then, False
        self._spec: Any = None
        self._loader: Any = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            self._spec = spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
