"""`stage`: a function whose results are a stage's elements."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from pipestats.notices import check_name, disabled
from pipestats.wrap import proxy
from pipestats.wrap.cursor import Cursor, measured
from pipestats.wrap.options import Options, checked
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import stand_in

if TYPE_CHECKING:
    from typing_extensions import Unpack

F = TypeVar("F", bound=Callable[..., Any])


@overload
def stage(fn: F, tag: str, **options: Unpack[Options]) -> F: ...
@overload
def stage(fn: str, /, **options: Unpack[Options]) -> Callable[[F], F]: ...
@overload
def stage(*, tag: str, **options: Unpack[Options]) -> Callable[[F], F]: ...
def stage(fn: Any = None, tag: Any = None, **options: Any) -> Any:
    """Make a function a stage, as `stage(fn, tag)` or `@stage(tag)`. It takes `watch`'s options.

    A call's result is the element. A coroutine function is awaited, and a generator function's
    output is watched.
    """
    if fn is None or (tag is None and isinstance(fn, str)):
        checked(options)
        return functools.partial(stage, tag=check_name("tag", tag if fn is None else fn), **options)
    if type(fn) in (staticmethod, classmethod):
        return type(fn)(stage(fn.__func__, tag, **options))
    if not callable(fn):
        raise TypeError(f"fn must be a callable, not {type(fn).__name__}; watch() takes iterables")
    if tag is None:
        raise TypeError('tag is missing: write @stage("tag") or stage(fn, "tag")')
    if disabled():
        check_name("tag", tag)
        checked(options)
        return fn
    return _wrap(fn, Probe(tag, "iterator" if _style(fn) is _generate else "call", options))


def _generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    cursor = self._pipestats
    return stand_in(cursor.function(*args, **kwargs), cursor.probe)


def _await(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    cursor = self._pipestats
    return cursor.wait(cursor.function, *args, **kwargs)


def _style(fn: Any) -> Callable[..., Any]:
    """The `__call__` that suits the function."""
    while proxy.is_wrapper(fn):
        fn = proxy.unwrap(fn)
    for function in (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(function):
            return _await
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            return _generate
    return measured


class _Function:
    """A function as a stage. It is a class so that pickle can carry its probe along."""

    __slots__ = ("__dict__", "__weakref__", "_pipestats")
    _pipestats_proxy = True

    def __init__(self, cursor: Cursor) -> None:
        fn = cursor.target
        functools.update_wrapper(self, fn, updated=() if isinstance(fn, type) else ("__dict__",))  # type: ignore[arg-type]
        # `inspect` takes an object with these for a function; the last are lru_cache's.
        for name in ("__code__", "__defaults__", "__kwdefaults__", "cache_info", "cache_clear"):
            if hasattr(fn, name):
                setattr(self, name, getattr(fn, name))
        self._pipestats = cursor

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        fn = self._pipestats.target
        binds = hasattr(type(fn), "__get__") and not isinstance(fn, types.MethodType | type)
        return types.MethodType(self, instance) if binds and instance is not None else self  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<stage {self._pipestats.probe.tag!r} of {self._pipestats.target!r}>"

    def __copy__(self) -> _Function:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        import copy

        cursor = self._pipestats
        fn = copy.deepcopy(cursor.target, memo)  # only a bound method is really copied
        return self if fn is cursor.target else _wrap(fn, cursor.probe)

    def __reduce__(self) -> tuple[Any, ...]:
        cursor = self._pipestats
        module, name = vars(self).get("__module__", ""), vars(self).get("__qualname__", "")
        found = _find(sys.modules.get(module), name)
        layers = [found]
        while proxy.is_wrapper(layers[-1]):
            layers.append(proxy.unwrap(layers[-1]))
        # The function's own name now leads to a stage, so pickle would refuse the function.
        shadowed = proxy.is_wrapper(found) and any(cursor.target is layer for layer in layers)
        if shadowed and not (module == "__main__" and _pickling_by_value()):
            depth = [cursor.target is layer for layer in reversed(layers)].index(True)
            return _load, (module, name, depth, cursor.probe)
        return _wrap, (cursor.target, cursor.probe)


def _find(module: object, name: str) -> Any:
    for part in name.split("."):
        module = getattr(module, part, None)
    return getattr(module, "__func__", module) if isinstance(module, types.MethodType) else module


def _pickling_by_value() -> bool:
    """cloudpickle and dill send a script's functions whole, to workers that can't import it."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        name = frame.f_globals.get("__name__", "")
        if "cloudpickle" in name or name.startswith("dill"):
            return True
        frame = frame.f_back
    return False


def _load(module: str, name: str, depth: int, probe: Probe) -> Any:
    """Find a function by name. Here it may be a stage already, or not."""
    layers = [_find(importlib.import_module(module), name)]
    if layers[0] is None:
        raise AttributeError(f"Can't get attribute {name!r} on module {module!r}")
    while proxy.is_wrapper(layers[0]):
        layers.insert(0, proxy.unwrap(layers[0]))
    for known in layers[depth + 1 : depth + 2]:
        if probe.handles and known._pipestats.probe.handles == probe.handles:
            return known
    return _wrap(layers[min(depth, len(layers) - 1)], probe)


_STYLES = (measured, _await, _generate)
_FUNCTIONS = {
    call: type("Stage", (_Function,), {"__slots__": (), "__call__": call}) for call in _STYLES
}
_SIGNATURE = property(lambda self: inspect.signature(self._pipestats.target))
_OBJECTS = {call: {"__call__": call, "__signature__": _SIGNATURE} for call in _STYLES}


def _wrap(fn: Any, probe: Probe, index: int = 0) -> Any:
    cursor = Cursor(probe, fn, fn)
    if isinstance(fn, type | _Function) or inspect.isroutine(fn):
        return _FUNCTIONS[_style(fn)](cursor)
    # A callable object, such as a transform or a torch module, keeps its type and attributes.
    return proxy.make(cursor, _OBJECTS[_style(fn)], _wrap)
