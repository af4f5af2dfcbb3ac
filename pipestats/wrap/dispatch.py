"""Where a library's own dispatch needs more of a wrapper than plain forwarding."""

from __future__ import annotations

import inspect
import sys
from types import FunctionType
from typing import Any, TypeGuard

# These modules insist on a real function, or compile or key a cache by what they read from one.
_WANT_FUNCTIONS = (
    "joblib.func_inspect",
    "pydantic.",
    "ray._private.inspect_util",
    "ray._private.worker",
    "torch._jit_internal",
    "torch._sources",
    "torch.jit._check",
    "torch.jit._recursive",
    "torch.jit._script",
    "torch.jit.annotations",
    "torch.jit.frontend",
)
_TYPE_CHECKS = (inspect.isfunction.__code__, inspect.ismethod.__code__)


def asker() -> str:
    """The module that is reading the wrapper's attribute which the caller implements."""
    frame = sys._getframe(1).f_back
    return str(frame and frame.f_globals.get("__name__"))


def wants_function() -> bool:
    """Whether whoever reads the caller's attribute must be shown the function, not our own."""
    frame = sys._getframe(1)
    while frame.f_back and (frame := frame.f_back).f_code in _TYPE_CHECKS:
        pass
    module = str(frame.f_globals.get("__name__"))
    finds_source = (module, frame.f_code.co_name) == ("inspect", "getfile")
    return finds_source or module.startswith(_WANT_FUNCTIONS)


def dask_token(target: Any) -> Any:
    """dask picks its rule by `type`, so it would otherwise hash a set in this run's order."""
    return sys.modules["dask.base"].normalize_token(target)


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
