"""Wrappers that pass for the object they wrap.

There is one class per wrapped type, with only that type's attributes: a `__len__` or `state_dict`
that is always present misleads callers. `__class__` makes `isinstance` agree.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from numpy import ndarray

from pipestats.hooks import ask
from pipestats.wrap import dispatch, picklers

T = TypeVar("T")


def dunders(names: str) -> frozenset[str]:
    return frozenset(f"__{name}__" for name in names.split())


# Attributes that belong to the wrapper, or that its class must not take from the wrapped one.
_OWN = dunders(
    "abstractmethods annotate annotate_func annotations_cache array_finalize class class_getitem "
    "classcell classdictcell del delattr dict dir doc getattr getattribute init init_subclass "
    "module new qualname reduce reduce_ex setattr subclasshook"
)
# Python gives these to the wrapper's class, whether the wrapped one has them or not.
_INCIDENTAL = dunders("annotations firstlineno slots static_attributes weakref")
_OPERATORS = dunders("add sub mul matmul truediv floordiv mod pow lshift rshift and xor or")
_BINARY = _OPERATORS | {f"__i{name[2:]}" for name in _OPERATORS} | dunders("eq ne lt le gt ge")
_CONVERSIONS = dunders("str repr format bytes array fspath")
_EXPORTS = dunders("array array_struct arrow_c_array arrow_c_stream add mul")
_PATTERNS = {1 << 5: Sequence, 1 << 6: Mapping}  # the type flags that `match` goes by
_SETTINGS = (type(None), bool, int, float, str)

# `unwrap` looks here for results of `watch` that can't be wrappers, such as an Arrow reader.
originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class Style:
    """How a wrapper differs from what it wraps."""

    rebuild: Callable[..., Any]  # (target, probe, index) -> a wrapper, for copies
    specials: Mapping[str, Any]  # replace those special methods that the type has
    # (wrapper, method) -> its replacement, for methods that an instance may add or switch off.
    hooks: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)


class Wrapper:
    __slots__ = ()
    _pipestats_wrapper = True
    if TYPE_CHECKING:
        _pipestats: Any
        _pipestats_style: Style
        _pipestats_type: type

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        ask("before_inspection", dispatch.asker())
        return self._pipestats.target.__class__

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._pipestats.target, name, value)
        if name in ("shape", "dtype") and _Array in type(self).__bases__:
            vars(ndarray)[name].__set__(self, value)
        _follow(self)

    def __delattr__(self, name: str) -> None:
        delattr(self._pipestats.target, name)

    def __dir__(self) -> list[str]:
        return dir(self._pipestats.target)

    def __reduce__(self) -> tuple[Any, ...]:
        cursor = self._pipestats
        target = picklers.part(cursor.target)
        return self._pipestats_style.rebuild, (target, cursor.probe, cursor.index)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()


def _rewrap(wrapper: Any, target: Any) -> Any:
    cursor = wrapper._pipestats
    return wrapper._pipestats_style.rebuild(target, cursor.probe, cursor.index)


# A wrapper has these only if its object does: `itertools.tee` trusts any `__copy__` that it finds.
_COPIERS: dict[str, Callable[..., Any]] = {
    "__copy__": lambda self: _rewrap(self, self._pipestats.target.__copy__()),
    "__deepcopy__": lambda self, memo: _rewrap(self, copy.deepcopy(self._pipestats.target, memo)),
}


class _WrapperType(type):
    """A wrapper's class reads what it lacks from the wrapped class, and so from its metaclass."""

    def __getattr__(cls, name: str) -> Any:
        return getattr(vars(cls).get("_pipestats_type", object), name)


class _Object:
    __slots__ = ("__qualname__", "__weakref__", "_pipestats")  # No class can forward the first.


class _Array(ndarray):
    """An array's wrapper is a real view of it, or numpy's shuffle would overwrite its rows."""

    __slots__ = ("_pipestats",)
    _baseclass = ndarray  # what `numpy.ma` keeps its data as

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.view(ndarray).__reduce_ex__(protocol)

    def __array_finalize__(self, original: object) -> None:
        _set_class(self, _Array)  # Arrays that numpy derives from a watched array are not watched.

    def __array_wrap__(self, result: Any, /, *_: Any) -> Any:
        return result if result.ndim else result[()]


def _read(wrapper: Any, name: str) -> Any:
    cursor = wrapper._pipestats
    if name == "__dask_tokenize__" and dispatch.asker().startswith("dask."):
        return functools.partial(dispatch.dask_token, cursor.target)
    value = getattr(cursor.target, name)
    if name in _COPIERS and callable(value):
        return types.MethodType(_COPIERS[name], wrapper)
    hook = wrapper._pipestats_style.hooks.get(name)
    if hook and callable(value) and (measuring := hook(wrapper, value)):
        return measuring
    public = not name.startswith("_") or name in _EXPORTS
    if not cursor.probe.used and public and type(value) not in _SETTINGS:
        cursor.probe.touch(name)
    return value


def _kept(wrapper: Any, result: Any) -> Any:
    """Where a method returns its own object, as `with_epoch` does, return the wrapper."""
    if result is not wrapper._pipestats.target:
        return result
    _follow(wrapper)
    return wrapper


def _follow(wrapper: Any) -> None:
    """An object may change its class, as webdataset's `with_length` does to add a `__len__`."""
    cls: type = type(wrapper._pipestats.target)
    if cls is not wrapper._pipestats_type:
        _set_class(wrapper, _class_for(cls, wrapper._pipestats_style))


class _Attribute:
    """Forwards a class's attribute. Protocol checks look at the class, and skip `__getattr__`."""

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return getattr(self._cls, self._name) if wrapper is None else _read(wrapper, self._name)


class _Method(_Attribute):
    """Forwards a public method that may return its own object, or build on it."""

    def __init__(self, cls: type, name: str, function: Any) -> None:
        super().__init__(cls, name)
        self._function = function

        @functools.wraps(function)
        def relay(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _kept(wrapper, function(wrapper._pipestats.target, *args, **kwargs))

        self.relay = function if ask("composes", function) else relay

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        value = super().__get__(wrapper, owner)
        if type(value) is types.MethodType and value.__func__ is self._function:
            return value if dispatch.wants_function() else types.MethodType(self.relay, wrapper)
        return value


def _ordinary(cls: type, name: str, value: Any) -> _Attribute:
    function = value.relay if type(value) is _Method else value
    plain = dispatch.is_plain_function(function)
    if plain and not name.startswith("_") and not ask("reads_callers_frame", function):
        return _Method(cls, name, function)
    return _Attribute(cls, name)


def _special(name: str, original: Any) -> Any:
    if ask("composes", original):
        return original
    # Operands are unwrapped, since built-in types and comparisons refuse a wrapper.
    unwraps, converts, exports = name in _BINARY, name in _CONVERSIONS, name in _EXPORTS

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = self._pipestats.target
        if isinstance(target, type):  # an Enum: the attribute would be its members' method
            bound = original.__get__(target)
        else:
            bound = _read(self, name) if exports else getattr(target, name)
        result = bound(*(map(_inner, args) if unwraps else args), **kwargs)
        return result if converts else _kept(self, result)

    async def enter(self: Any) -> Any:
        return _kept(self, await self._pipestats.target.__aenter__())

    forward = functools.wraps(original, updated=())(enter if name == "__aenter__" else method)
    forward.__name__ = name  # a bound method is pickled by this name
    return forward


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    apply = getattr(operator, name)
    return lambda self, other: apply(other, self._pipestats.target)


class _Signature(_Attribute):
    """It is no `property`, since TorchScript compiles each of those that a module's class has."""

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return super().__get__(None)
        try:
            return inspect.signature(wrapper._pipestats.target)
        except ValueError:
            return None


@functools.lru_cache(1000)  # It is bounded, since classes may be made in a loop.
def _class_for(cls: type, style: Style) -> type:
    attributes: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        attributes.update(vars(base))
    body: dict[str, Any] = {name: _Attribute(cls, name) for name in _INCIDENTAL}
    specials = {**_COPIERS, **dispatch.PROTOCOLS, **style.specials}
    for name, value in attributes.items():
        if name in _OWN or name in _INCIDENTAL or name.startswith("_pipestats"):
            continue
        if not (name.startswith("__") and name.endswith("__")):
            body[name] = _ordinary(cls, name, value)
        elif value is None:  # such as `__hash__ = None`
            body[name] = None
        elif special := specials.get(name):
            body[name] = special
        elif callable(value) and name not in style.hooks:
            body[name] = _special(name, value)
        else:
            body[name] = _Attribute(cls, name)
    for name in _OPERATORS & body.keys():
        body.setdefault(f"__r{name[2:]}", _reflected(name))
    # A `__getattr__` slows every attribute read, so only types that may need one get it.
    if cls.__dictoffset__ or "__getattr__" in attributes or not _is_builtin_iterator(cls):
        body["__getattr__"] = _read
    if "__call__" in style.specials:
        body["__signature__"] = _Signature(cls, "__signature__")
    if ask("is_cast_unchecked", cls):
        body["__class__"] = property(type)
    built = _WrapperType(
        cls.__name__,
        (Wrapper, _Array if issubclass(cls, ndarray) else _Object),
        {
            **body,
            "__slots__": (),
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__doc__": cls.__doc__,
            "__dict__": property(lambda self: self._pipestats.target.__dict__),
            # Frameworks rebuild a loader with `type(loader)(...)`, and get a real one.
            "__new__": lambda _, /, *args, **kwargs: cls(*args, **kwargs),
            "__init__": _Attribute(cls, "__init__"),
            "_pipestats_style": style,
            "_pipestats_type": cls,
        },
    )
    built.__slots__ = body["__slots__"]  # type: ignore[attr-defined]
    for flag, kind in _PATTERNS.items():
        if cls.__flags__ & flag and issubclass(cls, kind):
            kind.register(built)
    return built


def _is_builtin_iterator(cls: type) -> bool:
    simple = cls.__module__ in ("builtins", "itertools", "collections", "_collections")
    return simple and hasattr(cls, "__next__")


_set_class = vars(object)["__class__"].__set__


def make(cursor: Any, style: Style) -> Any:
    """A wrapper for `cursor.target`."""
    kind: type = type(cursor.target)
    cls = _class_for(kind, style)
    if issubclass(cls, _Array):
        wrapper: Any = ndarray.view(innermost(cursor.target), _Array)
        _set_class(wrapper, cls)
    else:
        wrapper = object.__new__(cls)
    object.__setattr__(wrapper, "_pipestats", cursor)
    if type(innermost(cursor.target)) is types.GeneratorType:
        object.__setattr__(wrapper, "__qualname__", cursor.target.__qualname__)
    return wrapper


def is_wrapper(value: object) -> bool:
    return hasattr(type(value), "_pipestats_wrapper")


def _inner(value: Any) -> Any:
    return value._pipestats.target if is_wrapper(value) else value


def innermost(value: Any) -> Any:
    while is_wrapper(value):
        value = value._pipestats.target
    return value


def unwrap(wrapper: T) -> T:
    """What `watch`, `stage` or `prefetch` was given. Anything else is returned as it is."""
    try:
        original: T = _inner(wrapper) if is_wrapper(wrapper) else originals.get(wrapper, wrapper)
    except TypeError:  # It can't be hashed or weakly referenced, so it isn't in `originals`.
        return wrapper
    return original
