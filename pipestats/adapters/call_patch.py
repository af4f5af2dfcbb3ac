"""Sends an object's calls through a stage, while the object stays what and where it is.

A wrapper in a transform's place would fail `type(t) is Normalize`, and leak into pickles.
"""

from __future__ import annotations

import contextlib
import weakref
from threading import get_ident
from types import FunctionType
from typing import Any

from pipestats.store import thread_local
from pipestats.wrap.dispatch import is_plain_function
from pipestats.wrap.hot_path import hot_stage

Stages = dict[int, Any]  # by the object's id

_patches: weakref.WeakValueDictionary[type, CallPatch] = weakref.WeakValueDictionary()


def call_of(cls: type) -> FunctionType | None:
    """The plain Python function that a call of an instance runs, if it can be patched."""
    if type(cls).__setattr__ is not type.__setattr__:  # as in pybind11
        return None
    for base in cls.__mro__:
        call = vars(base).get("__call__")
        if (call := call.own if type(call) is CallPatch else call) is not None:
            return call if is_plain_function(call) else None
    return None


class CallPatch:
    """While open, a class's `__call__`: the original, but for objects that have a stage."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self.own: Any = None  # the class's own `__call__`, if it doesn't inherit it
        self._fetches: dict[int, Stages] = {}  # by thread
        self.stages: Stages = {}  # those of one of the open fetches

    @classmethod
    def of(cls, transform_class: type) -> CallPatch:
        return _patches.get(transform_class) or _patches.setdefault(
            transform_class, cls(transform_class)
        )

    def open(self, stages: Stages) -> None:
        """`stages` are those of objects of exactly this class."""
        self._fetches[get_ident()] = self.stages = stages
        if (own := vars(self._cls).get("__call__")) is not self:
            self.own = own
            self._cls.__call__ = self  # type: ignore[method-assign,assignment]

    def close(self, restore: bool) -> None:
        """Without `restore`, the class keeps an idle patch, which torch.compile can't trace."""
        self._fetches.pop(get_ident(), None)
        self.stages = {}
        if restore and not self._fetches and vars(self._cls).get("__call__") is self:
            if self.own is not None:
                self._cls.__call__ = self.own
            else:
                with contextlib.suppress(AttributeError):  # another thread was quicker
                    del self._cls.__call__

    def _elsewhere(self, instance: Any) -> Any:
        """A thread that isn't fetching may be one of the dataset's own pool."""
        found = (stages.get(id(instance)) for stages in list(self._fetches.values()))
        return next((stage for stage in found if stage is not None), None)

    __get__ = hot_stage

    def choose(self, instance: Any, owner: Any) -> Any:
        if type(instance) is self._cls:
            stages = self._fetches.get(get_ident())
            stage = stages.get(id(instance)) if stages else self._elsewhere(instance)
            if stage is not None:
                try:
                    context = thread_local.state.context
                except AttributeError:
                    return stage
                # A transform that calls itself on a sample's parts still makes one element.
                if context.tag != stage._pipestats.probe.tag:
                    return stage
        if self.own is not None:
            return self.own.__get__(instance, owner)
        return super(self._cls, owner if instance is None else instance).__call__  # type: ignore[arg-type]
