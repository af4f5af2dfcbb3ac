"""`stage`: a function whose results are a stage's elements."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, overload

from pipestats.hooks import ask
from pipestats.notices import disabled
from pipestats.stats import Kind
from pipestats.wrap import dispatch, picklers, wrapper
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.hot_path import measured_call
from pipestats.wrap.options import Options, check, refuse_stream_options
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import wrap_iterable

if TYPE_CHECKING:
    from typing_extensions import Unpack

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT: Any = object()


@overload
def stage(fn: F, tag: str, **options: Unpack[Options]) -> F: ...
@overload
def stage(fn: str, /, **options: Unpack[Options]) -> Callable[[F], F]: ...
@overload
def stage(*, tag: str, **options: Unpack[Options]) -> Callable[[F], F]: ...
def stage(fn: Any = _ABSENT, tag: Any = None, **options: Any) -> Any:
    """Make a function a stage, as `stage(fn, tag)` or `@stage(tag)`. It takes `watch`'s options.

    A call's result is the element. A coroutine function is awaited, and a generator function's
    output is watched.
    """
    if fn is _ABSENT or (tag is None and isinstance(fn, str)):
        tag = tag if fn is _ABSENT else fn
        check(tag, options)
        return functools.partial(stage, tag=tag, **options)
    decorated = type(fn) in (staticmethod, classmethod)
    if not (decorated or callable(fn)):
        raise TypeError(f"fn must be a callable, not {type(fn).__name__}; watch() takes iterables")
    if tag is None:
        raise TypeError('tag is missing: write @stage("tag") or stage(fn, "tag")')
    if not decorated and _style(fn) is not _generate:
        refuse_stream_options(options)
    if disabled():
        check(tag, options)
        return fn
    if decorated:
        return type(fn)(stage(fn.__func__, tag, **options))
    return _wrap(fn, Probe(tag, _kind(fn), options))


def stage_maker(options: dict[str, Any]) -> Callable[[Any, str], Any]:
    """Like `stage`, for many functions with few tags. Those with one tag share their set-up."""
    probe = functools.cache(lambda tag, kind: Probe(tag, kind, options))
    return lambda fn, tag: _wrap(fn, probe(tag, _kind(fn)))


def _kind(fn: Any) -> Kind:
    return Kind.ITERATOR if _style(fn) is _generate else Kind.CALL


def _generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    cursor = self._pipestats
    return wrap_iterable(cursor.function(*args, **kwargs), cursor.probe)


def _await(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    cursor = self._pipestats
    coroutine = cursor.wait(cursor.function, *args, **kwargs)
    # What a task's repr and the "never awaited" warning show.
    coroutine.__qualname__ = getattr(self, "__qualname__", cursor.probe.tag)
    return coroutine


def _style(fn: Any) -> Callable[..., Any]:
    """The `__call__` that suits the function."""
    while isinstance(fn := wrapper.innermost(fn), functools.partial):
        fn = fn.func
    bare = fn.__func__ if type(fn) is types.MethodType else fn
    if dispatch.is_plain_function(bare) and not vars(bare):  # `inspect` takes twenty times as long.
        return measured_call
    for function in (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(function):
            return _await
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            return _generate
    return measured_call


class _Function:
    """A function as a stage. It is a class so that pickle can carry its probe along."""

    __slots__ = ("__dict__", "__weakref__", "_pipestats")
    _pipestats_wrapper = True

    def __init__(self, cursor: Cursor) -> None:
        fn = cursor.target
        self._pipestats = cursor
        copied = () if isinstance(self, _Routine) else ("__dict__",)
        functools.update_wrapper(self, fn, updated=copied)  # type: ignore[arg-type]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pass for a function to libraries that insist on one, but not to picklers."""
        ask("before_inspection", dispatch.asker())
        return type(wrapper.innermost(self)) if dispatch.wants_function() else type(self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        cursor = self._pipestats
        fn = cursor.target
        if type(fn) is types.FunctionType:
            return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]
        bind = None if type(fn) is types.MethodType else getattr(type(fn), "__get__", None)
        bound = bind(fn, instance, owner) if bind else fn
        if type(bound) is types.MethodType and bound.__func__ is fn:
            return types.MethodType(self, bound.__self__)  # type: ignore[arg-type]
        return self if bound is fn else _wrap(bound, cursor.probe)

    def __repr__(self) -> str:
        return f"<stage {self._pipestats.probe.tag!r} of {self._pipestats.target!r}>"

    def __copy__(self) -> _Function:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        cursor = self._pipestats
        fn = copy.deepcopy(cursor.target, memo)  # only a bound method is really copied
        return self if fn is cursor.target else _wrap(fn, cursor.probe)

    def __reduce__(self) -> tuple[Any, ...]:
        cursor = self._pipestats
        module, name = vars(self).get("__module__"), vars(self).get("__qualname__", "")
        layers = _layers(sys.modules.get(module or ""), name)
        depths = [depth for depth, layer in enumerate(layers) if layer is cursor.target]
        # If the function's own name now leads to a stage, pickle would refuse the function.
        shadowed = module and depths and len(layers) > 1
        if shadowed and not (inspect.isfunction(layers[0]) and picklers.sends_whole(str(module))):
            named = any(layer is self for layer in layers)
            return _load, (module, name, depths[0], named, cursor.probe)
        return _wrap, (cursor.target, cursor.probe)


# With these, `inspect` and `typing` read a stage as they read its function.
_FORWARDED: dict[str, Any] = {
    name: property(attrgetter(f"_pipestats.target.{name}"))
    for name in wrapper.dunders(
        "builtins closure code defaults func globals kwdefaults self text_signature"
    )
}
# From Python 3.14, `update_wrapper` doesn't copy these, since reading them evaluates them.
_FORWARDED["__annotations__"] = functools.cached_property(
    attrgetter("_pipestats.target.__annotations__")
)


class _Routine(_Function):
    """A class, or a function with methods of its own, as `lru_cache` and `jax.jit` make."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:  # not on `_Function`, whose calls it would slow
        return getattr(self._pipestats.target, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._pipestats.target)


def _layers(module: object, name: str) -> list[Any]:
    """What the name leads to, from the bare function out to its outermost stage."""
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    layers = [found.__func__ if type(found) is types.MethodType else found]
    while wrapper.is_wrapper(layers[0]):
        layers.insert(0, wrapper.unwrap(layers[0]))
    return layers


def _load(module: str, name: str, depth: int, named: bool, probe: Probe) -> Any:
    """Find a function by name. In this process the name may already lead to a stage."""
    layers = _layers(importlib.import_module(module), name)
    if layers[0] is None:
        raise AttributeError(f"Can't get attribute {name!r} on module {module!r}")
    if named and depth + 1 < len(layers):
        known = layers[depth + 1]._pipestats.probe
        if (known.tag, known.handles) == (probe.tag, probe.handles):
            return layers[depth + 1]
    return _wrap(layers[min(depth, len(layers) - 1)], probe)


def _wrap(fn: Any, probe: Probe, index: int = 0) -> Any:
    cursor, call = Cursor(probe, fn, fn), _style(fn)
    bare = wrapper.innermost(fn)
    if type(bare) in (types.FunctionType, types.BuiltinFunctionType, types.MethodType):
        return _CLASSES[_Function, call](cursor)
    if isinstance(bare, type) or (
        inspect.isroutine(bare) and not isinstance(bare, functools.partial)
    ):
        return _CLASSES[_Routine, call](cursor)
    # A callable object, such as a transform or a torch module, keeps its type and attributes.
    return wrapper.make(cursor, _STYLES[call])


_STYLES = {
    call: wrapper.Style(_wrap, {"__call__": call}) for call in (measured_call, _await, _generate)
}
_CLASSES = {
    (base, call): type("Stage", (base,), {**_FORWARDED, "__slots__": (), "__call__": call})
    for base in (_Function, _Routine)
    for call in _STYLES
}
