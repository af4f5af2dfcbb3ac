"""Values to and from what JSON holds: fields go by name, and are checked against their types."""

from __future__ import annotations

import functools
import inspect
import math
import typing
from dataclasses import fields, is_dataclass
from enum import EnumMeta
from typing import Any

import numpy as np

_ARRAYS: dict[str, Any] = {"counts": int, "recent": float, "sums": float}  # by `bytes` field
_NON_FINITE = ("nan", "inf", "-inf")  # JSON has no such numbers, so they are written as text.
_LARGEST = 2**96

# A field of this type takes any number. A plain `float` is finite and not negative.
AnyFloat = typing.NewType("AnyFloat", float)


@functools.cache
def _fields(cls: type) -> dict[str, tuple[Any, bool]]:
    """For a dataclass or named tuple, each field's type and whether it has a default."""
    names = [f.name for f in fields(cls)] if is_dataclass(cls) else getattr(cls, "_fields", ())
    if not names:
        return {}
    hints, parameters = typing.get_type_hints(cls), inspect.signature(cls).parameters
    return {n: (hints[n], parameters[n].default is not inspect.Parameter.empty) for n in names}


def encode(value: Any, name: str = "") -> Any:
    """Turn a value into what `json.dumps` takes."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return np.frombuffer(value, np.dtype(f"{_ARRAYS[name].__name__}64")).tolist()
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return [encode(item) for item in value]
    return value.encode() if hasattr(value, "encode") else encode_fields(value)


def encode_fields(value: Any) -> dict[str, Any]:
    cls: type = type(value)
    return {name.lstrip("_"): encode(getattr(value, name), name) for name in _fields(cls)}


def decode(value: Any, kind: Any, where: str) -> Any:
    """Rebuild a value of type `kind`, or raise a ValueError that says `where` it is wrong."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (int, float):
        if type(value) in (int, kind) and 0 <= value < (_LARGEST if kind is int else _LARGEST**2):
            return kind(value)
    elif type(value) is kind:
        return value
    elif kind is AnyFloat and (type(value) in (int, float) or value in _NON_FINITE):
        return float(value)
    elif isinstance(kind, EnumMeta) and value in list(kind):
        return kind(value)
    elif origin is dict and isinstance(value, dict):
        load = getattr(arguments[1], "load", lambda _, item, at: decode(item, arguments[1], at))
        return {key: load(key, item, f"{where}.{key}") for key, item in value.items()}
    elif origin is tuple and isinstance(value, list):
        return tuple(decode(item, arguments[0], where) for item in value)
    elif type(None) in arguments:
        if value is None or (type(value) is int and str in arguments and int in arguments):
            return value
        is_text = type(value) is str and str in arguments
        return decode(value, str if is_text else arguments[0], where)
    elif origin is None and isinstance(kind, type) and _fields(kind):
        return decode_fields(value, kind, where)
    raise ValueError(f"{where} has a wrong type or value")


def decode_fields(value: Any, cls: type, where: str) -> Any:
    """A field that the JSON lacks takes its default, so adding one needs no migration."""
    if not isinstance(value, dict):
        raise ValueError(f"{where} has a wrong type or value")
    found = {}
    for field, (kind, has_default) in _fields(cls).items():
        name = field.lstrip("_")
        if name not in value:
            if not has_default:
                raise ValueError(f"{where} lacks {name}")
        elif kind is bytes:
            items = decode(value[name], tuple[_ARRAYS[name], ...], f"{where}.{name}")  # type: ignore[valid-type]
            found[field] = np.array(items, f"{_ARRAYS[name].__name__}64").tobytes()
        else:
            found[field] = decode(value[name], kind, f"{where}.{name}")
    return cls(**found)
