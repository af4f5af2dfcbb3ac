"""What a library's file provides for each of its types, and the helpers that those files share."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from typing import Any, NamedTuple, NoReturn

from pipestats.measure.results import CLEAN, Found, NonFinite, UnmeasurableError
from pipestats.notices import pass_signal

_LONGEST_KEY = 80


def item_step(index: int) -> str:
    return f"[{index}]"


def position_step(index: Iterable[Any]) -> str:
    """`[2, 0]`, or nothing for the one value of a 0-d array."""
    text = ", ".join(str(int(i)) for i in index)
    return f"[{text}]" if text else ""


def key_step(key: object) -> str:
    """`.name`, `['two words']` or `[3]`. Other keys show their type: a repr can run any code."""
    cls = type(key)
    if issubclass(cls, Enum):
        return f"[{cls.__name__}.{vars(key)['_name_']}]"
    if issubclass(cls, str):
        name = _short(str.__str__(key))
        return f".{name}" if name.isidentifier() else f"[{name!r}]"
    if _is_literal(key):
        return f"[{_short(repr(key))}]"
    if cls.__module__ == "numpy":
        return f"[{_short(str(key))}]"
    return f"[<{cls.__name__}>]"


def _short(name: str) -> str:
    """Long names that begin alike, as a survey's questions do, must stay different."""
    if len(name) <= _LONGEST_KEY:
        return name
    return f"{name[: _LONGEST_KEY - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def _is_literal(key: object) -> bool:
    if type(key) is tuple:
        return all(type(part) is not tuple and _is_literal(part) for part in key)
    if type(key) is int:
        return key.bit_length() <= 128
    return key is None or type(key) in (str, bytes, bool, float)


class Parts:
    """A rule's answer for a container: the values to measure in its place."""

    __slots__ = ("keys", "own_bytes", "step", "values")

    def __init__(
        self,
        values: Collection[Any],
        keys: Iterable[Any] | None = None,
        step: Callable[[Any], str] | None = None,
        own_bytes: int = 0,
    ) -> None:
        self.values = values
        # Keys default to positions. They are read, and `step` is called, only for a finding.
        self.keys = keys
        self.step = step or (item_step if keys is None else key_step)
        self.own_bytes = own_bytes


def no_step(_: object) -> str:
    return ""


def same_as(value: object) -> Parts:
    """Measure `value` instead, adding nothing to the path."""
    return Parts((value,), step=no_step)


def clean(_: object) -> NonFinite:
    return CLEAN


def always(_: object) -> bool:
    return True


def never(_: object) -> bool:
    return False


def itself(x: Any) -> Any:
    return x


class Rule(NamedTuple):
    """How to measure one type. An exception from either function marks the part as unmeasurable."""

    size: Callable[[Any], int | Parts]
    scan: Callable[[Any], Found | Parts] = clean
    quick: Callable[[Any], int] | None = None
    """A shortcut to a whole element's payload. It may raise where `size` would do better."""
    rows: Callable[[Any], int] | None = None
    """Set for tables only."""
    may_serialize: Callable[[Any], bool] = always
    """False where serializing would decode, read or copy from a device."""
    to_arrow: Callable[[Any], Any] | None = None
    """Gives the value as Arrow data, a numpy array or a dict of those, for the "arrow" size."""
    readable: Callable[[Any], Any] = itself
    """Gives the value in a form that one rank can read without the others, or None."""
    glimpse: Callable[[Any], Any] | None = None
    """Gives numbers that tell it from others, at little cost. It raises where it can't."""


def leaf(size: Callable[[Any], int], scan: Callable[[Any], Found | Parts] = clean) -> Rule:
    """The rule for a type whose size never needs a walk."""
    return Rule(size, scan, quick=size)


def fixed(width: int, scan: Callable[[Any], Found | Parts] = clean) -> Rule:
    return leaf(lambda _: width, scan)


def container(parts: Callable[[Any], Parts]) -> Rule:
    return Rule(parts, parts)


def type_name(cls: type) -> str:
    module = cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"


def unmeasurable(x: object, reason: str) -> UnmeasurableError:
    name = type_name(type(x))
    return UnmeasurableError(f"can't measure a value of type {name}: {reason}", name)


def failure(x: object, error: Exception) -> UnmeasurableError:
    """Our error for another's, whose text is left out since it may quote the element."""
    pass_signal(error)
    if isinstance(error, UnmeasurableError):
        return error
    return unmeasurable(x, f"measuring it raised {type(error).__name__}")


def refusing(reason: str) -> Callable[[Any], NoReturn]:
    def refuse(x: object) -> NoReturn:
        raise unmeasurable(x, reason)

    return refuse


_unknown = refusing("there is no rule for it; add one with register_type()")
_lazy = refusing("its values would have to be loaded, computed or consumed")
UNKNOWN = Rule(_unknown, _unknown)
LAZY = Rule(_lazy, _lazy, may_serialize=never)
