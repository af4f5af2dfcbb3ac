"""Where a library's own dispatch needs more of a stand-in than plain forwarding."""

from __future__ import annotations

import inspect
import sys
from types import FunctionType
from typing import Any, TypeGuard


def only_composes(function: Any) -> bool:
    """Whether a method just makes a dataset that reads from `self`, which can be the stand-in."""
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    if module == "grain._src.python.dataset.dataset":
        return name.startswith(("MapDataset.", "IterDataset.", "_Dataset.")) and "._" not in name
    return module == "torch.utils.data.dataset" and name.endswith(".__add__")


def is_plain_function(value: object) -> TypeGuard[FunctionType]:
    """Whether it is Python code that does its work when called, unlike a generator or coroutine."""
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return type(value) is FunctionType and not value.__code__.co_flags & suspends


def is_subset(dataset: Any) -> bool:
    return type(dataset) is getattr(sys.modules.get("torch.utils.data"), "Subset", None)


def only_loops(dataset: Any) -> bool:
    """Whether its bulk read is Subset's plain loop, which would hide each sample's index."""
    if not is_subset(dataset):
        return False
    return only_loops(dataset.dataset) or not hasattr(dataset.dataset, "__getitems__")


def reads_callers_frame(function: Any) -> bool:
    """pandas' `query("a > @limit")` would look for `limit` in a frame of ours."""
    return str(function.__module__).startswith("pandas.")


def is_cast_unchecked(cls: type) -> bool:
    """torch's C++ takes whatever passes `isinstance` for a tensor, and crashes on a stand-in."""
    return any((base.__module__, base.__name__) == ("torch", "Tensor") for base in cls.__mro__)


def _bare(value: Any) -> Any:
    """Arguments with their stand-ins replaced by what these wrap."""
    if hasattr(type(value), "_pipestats_style"):
        return _bare(value._pipestats.target)
    if type(value) in (list, tuple):
        return type(value)(map(_bare, value))
    return {key: _bare(item) for key, item in value.items()} if type(value) is dict else value


def _function(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return function(*_bare(args), **_bare(kwargs or {}))


def _ufunc(self: Any, ufunc: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(ufunc, method)(*_bare(args), **_bare(kwargs))


# An array's own versions of these refuse, or call back forever, when an operand is a stand-in.
PROTOCOLS = {
    "__array_function__": _function,
    "__array_ufunc__": _ufunc,
    "__torch_function__": classmethod(_function),
}
