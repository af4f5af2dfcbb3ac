"""Where a library's own dispatch needs more of a wrapper than plain forwarding."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any, TypeGuard


def is_plain_function(value: object) -> TypeGuard[FunctionType]:
    """Whether it is Python code that does its work when called, unlike a generator or coroutine."""
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return type(value) is FunctionType and not value.__code__.co_flags & suspends


def _bare(value: Any) -> Any:
    """Arguments with their wrappers replaced by what these wrap."""
    if hasattr(type(value), "_pipestats_style"):
        return _bare(value._pipestats.target)
    if type(value) in (list, tuple):
        return type(value)(map(_bare, value))
    return {key: _bare(item) for key, item in value.items()} if type(value) is dict else value


def _function(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return function(*_bare(args), **_bare(kwargs or {}))


def _ufunc(self: Any, ufunc: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(ufunc, method)(*_bare(args), **_bare(kwargs))


# An array's own versions of these refuse, or call back forever, when an operand is a wrapper.
PROTOCOLS = {
    "__array_function__": _function,
    "__array_ufunc__": _ufunc,
    "__torch_function__": classmethod(_function),
}
