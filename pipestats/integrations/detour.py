"""Sends an object's calls through a stage, while the object stays what and where it is.

A stand-in in a transform's place would fail `type(t) is Normalize`, and leak into pickles.
"""

from __future__ import annotations

import threading
from typing import Any

_HEAP, _IMMUTABLE = 1 << 9, 1 << 8  # type flags


class _Routes(threading.local):
    stages: dict[int, Any] = {}  # noqa: RUF012 (by the object's id; replaced, and never changed)


routes = _Routes()


def can_detour(cls: type) -> bool:
    return cls.__flags__ & (_HEAP | _IMMUTABLE) == _HEAP


class Detour:
    """While open, a class's `__call__`: the original, but for objects in this thread's `routes`."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._own: Any = None  # the class's own `__call__`, if it doesn't inherit it

    def open(self) -> None:
        own = vars(self._cls).get("__call__")
        if type(own) is Detour:  # another thread's, which serves this one as well
            self._own = own._own
        else:
            self._own = own
            type.__setattr__(self._cls, "__call__", self)

    def close(self) -> None:
        """Outside a fetch the class is as it was: torch.compile can't trace through this."""
        if vars(self._cls).get("__call__") is self:
            if self._own is None:
                type.__delattr__(self._cls, "__call__")
            else:
                type.__setattr__(self._cls, "__call__", self._own)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if type(instance) is self._cls and (stage := routes.stages.get(id(instance))) is not None:
            return stage
        return self._original(instance, owner)

    def _original(self, instance: Any, owner: Any) -> Any:
        if self._own is None:
            return super(self._cls, owner if instance is None else instance).__call__  # type: ignore[arg-type]
        bind = getattr(type(self._own), "__get__", None)
        return bind(self._own, instance, owner) if bind else self._own

    def call(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._original(instance, self._cls)(*args, **kwargs)
