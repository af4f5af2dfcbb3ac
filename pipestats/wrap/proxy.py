"""Stand-ins that pass for the object they wrap.

There is one class per wrapped type, with only that type's attributes: a `__len__` or `state_dict`
that is always present misleads callers. `__class__` makes `isinstance` agree.
"""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# Attributes that belong to the stand-in, or that its class must not take from the wrapped one.
_OWN_NAMES = (
    "abstractmethods annotate annotate_func annotations annotations_cache class class_getitem copy "
    "deepcopy del delattr dict dir doc firstlineno getattr getattribute getnewargs getnewargs_ex "
    "getstate init init_subclass module name new orig_bases parameters qualname reduce reduce_ex "
    "set_name setattr setstate slotnames slots static_attributes subclasshook weakref"
)
_OWN = frozenset(f"__{name}__" for name in _OWN_NAMES.split())
_OPERATORS = [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "xor",
    "or",
]

# What unwraps results that can't be stand-ins, such as an Arrow reader.
originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Proxy:
    __slots__ = ("__weakref__", "_pipestats")
    _pipestats_proxy = True
    _pipestats: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._pipestats.target.__class__

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._pipestats.target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._pipestats.target, name)

    def __dir__(self) -> list[str]:
        return dir(self._pipestats.target)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        cursor = self._pipestats
        return self._pipestats_rebuild, (cursor.target, cursor.probe, cursor.index)

    def __copy__(self) -> Any:
        cursor = self._pipestats
        return self._pipestats_rebuild(copy.copy(cursor.target), cursor.probe, cursor.index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        cursor = self._pipestats
        return self._pipestats_rebuild(
            copy.deepcopy(cursor.target, memo), cursor.probe, cursor.index
        )

    _pipestats_rebuild: Callable[..., Any]


def read(proxy: Any, name: str) -> Any:
    cursor = proxy._pipestats
    value = getattr(cursor.target, name)
    if not cursor.probe.used and (name[0] != "_" or name.startswith("__arrow")):
        cursor.probe.touch(name)
    return value


class _Attribute:
    """Forwards a class's attribute. Protocol checks look at the class, and skip `__getattr__`."""

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name

    def __get__(self, proxy: Any, owner: type | None = None) -> Any:
        return getattr(self._cls, self._name) if proxy is None else read(proxy, self._name)


def _special(name: str, original: Any) -> Callable[..., Any]:
    if getattr(original, "__module__", None) == "torch.utils.data.dataset" and name == "__add__":
        return original  # type: ignore[no-any-return]  # it only collects its operands
    # Built-in types and comparisons take no stand-in for their operand.
    unwraps = name.strip("_").removeprefix("i") in (*_OPERATORS, "eq", "ne", "lt", "le", "gt", "ge")

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = self._pipestats.target
        result = getattr(target, name)(*(map(_inner, args) if unwraps else args), **kwargs)
        return self if result is target and name not in _CONVERSIONS else result

    async def enter(self: Any) -> Any:
        target = self._pipestats.target
        result = await target.__aenter__()
        return self if result is target else result

    return enter if name == "__aenter__" else method


_CONVERSIONS = ("__str__", "__repr__", "__format__", "__bytes__", "__array__", "__fspath__")


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    apply = getattr(operator, f"__{name}__")
    return lambda self, other: apply(other, self._pipestats.target)


def _build(cls: type, overrides: Mapping[str, Any], rebuild: Callable[..., Any]) -> type:
    attributes: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        attributes.update(vars(base))
    body: dict[str, Any] = {}
    for name, value in attributes.items():
        if name in _OWN or name.startswith("_pipestats"):
            continue
        if not (name.startswith("__") and name.endswith("__")):
            body[name] = overrides.get(name) or _Attribute(cls, name)
        elif value is None:  # such as `__hash__ = None`
            body[name] = None
        else:
            body[name] = overrides.get(name) or (
                _special(name, value) if callable(value) else _Attribute(cls, name)
            )
    for name in _OPERATORS:
        if f"__{name}__" in body:
            body.setdefault(f"__r{name}__", _reflected(name))
    # A `__getattr__` slows every attribute read, so only types that may need one get it.
    if cls.__dictoffset__ or "__getattr__" in attributes or not _is_builtin_iterator(cls):
        body["__getattr__"] = read
    body.update({name: value for name, value in overrides.items() if name == "__signature__"})
    return type(
        cls.__name__,
        (Proxy,),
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
            "_pipestats_rebuild": staticmethod(rebuild),
        },
    )


def _is_builtin_iterator(cls: type) -> bool:
    simple = cls.__module__ in ("builtins", "itertools", "collections", "_collections")
    return simple and hasattr(cls, "__next__")


_classes: dict[tuple[type, Any], type] = {}
_set_cursor = vars(Proxy)["_pipestats"].__set__


def make(cursor: Any, overrides: Mapping[str, Any], rebuild: Callable[..., Any]) -> Any:
    """A stand-in for `cursor.target`. `overrides` replace those methods that its type has."""
    cls = type(cursor.target)
    proxy_class = _classes.get((cls, id(overrides)))
    if proxy_class is None:
        if len(_classes) > 1000:  # classes made in a loop
            _classes.clear()
        proxy_class = _classes[cls, id(overrides)] = _build(cls, overrides, rebuild)
    proxy: Any = object.__new__(proxy_class)
    _set_cursor(proxy, cursor)
    return proxy


def is_wrapper(value: object) -> bool:
    return hasattr(type(value), "_pipestats_proxy")


def _inner(value: Any) -> Any:
    return value._pipestats.target if is_wrapper(value) else value


def unwrap(wrapper: T) -> T:
    """What `watch`, `stage` or `prefetch` was given. Anything else is returned as it is."""
    try:
        original: T = _inner(wrapper) if is_wrapper(wrapper) else originals.get(wrapper, wrapper)
    except TypeError:  # can't be hashed or weakly referenced, so it is none of ours
        return wrapper
    return original
