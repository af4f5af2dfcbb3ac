"""Finds an element's fields. It loads nothing, and waits for no device."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from os import PathLike, fspath
from typing import Any

import numpy as np

from pipestats.measure.fields.values import SCALARS, Values, from_array, from_scalars, plain
from pipestats.measure.registry import RULES
from pipestats.measure.rule import Parts, item_step, key_step, no_step
from pipestats.notices import pass_signal

_DEEPEST = 16
_FEW_COLUMNS = 8  # A short list of arrays, such as `[inputs, labels]`, is taken for a tuple.
_LONGEST_TUPLE = 64  # A longer one is taken for a list.
_CONTAINERS = (dict, list, tuple)

Found = Iterator[tuple[str, Any]]  # A field's value is one of SCALARS, or Values.


def flatten(element: Any) -> dict[str, list[Any]]:
    """For each path, its values: several where it lies within a list."""
    fields: dict[str, list[Any]] = {}
    for path, value in _fields(element, "", ()):
        fields.setdefault(path.removeprefix("."), []).append(value)
    return fields


def _fields(x: Any, path: str, around: tuple[int, ...]) -> Found:
    if type(x) not in SCALARS and type(x) not in _CONTAINERS:
        x = x.value if isinstance(x, Enum) else fspath(x) if isinstance(x, PathLike) else plain(x)
    cls = type(x)
    if cls in SCALARS:
        yield path, x
    elif isinstance(x, np.ndarray):
        yield from _array(x, path, around)
    elif id(x) not in around and len(around) < _DEEPEST:
        around = (*around, id(x))
        if cls is dict:
            for key, value in x.items():
                yield from _fields(value, path + key_step(key), around)
        elif cls is list or cls is tuple:
            yield from _sequence(x, path, around)
        else:
            yield from _by_rule(x, path, around)


def _array(array: Any, path: str, around: tuple[int, ...], source: Any = None) -> Found:
    if array.dtype.names:
        for name in array.dtype.names:
            yield from _fields(array[name], path + key_step(name), around)
    else:
        values = from_array(array)
        values.source = array if source is None else source
        yield path, values


def _sequence(items: Any, path: str, around: tuple[int, ...]) -> Found:
    kinds = set(map(type, items))
    columns = not path and len(items) <= _FEW_COLUMNS and not kinds <= SCALARS and kinds != {dict}
    if columns or (type(items) is tuple and len(items) <= _LONGEST_TUPLE):
        for number, item in enumerate(items):
            yield from _fields(item, path + item_step(number), around)
        return
    scalars = items
    if not kinds <= SCALARS and not kinds & {*_CONTAINERS, np.ndarray}:
        kinds = set(map(type, scalars := list(map(plain, items))))
    if kinds <= SCALARS and items:
        values = from_scalars(scalars, kinds)
        values.dtype = f"list[{values.dtype}]"
    else:
        values = Values("list", others=bool(items))
        for item in items:
            yield from _fields(item, f"{path}[]", around)
    values.lengths, values.source = [len(items)], items
    yield path, values


def _by_rule(x: Any, path: str, around: tuple[int, ...]) -> Found:
    rule, library = RULES[type(x)], type(x).__module__.partition(".")[0]
    try:
        readable = rule.to_arrow and (rule.may_serialize(x) or _is_on_host(x))
        data = rule.to_arrow(_widened(x)) if rule.to_arrow and readable else None
        parts = None if rule.to_arrow else rule.size(x)
    except Exception as error:
        pass_signal(error)
        data = parts = None
    if data is not None:
        for inner, value in _data(data, path, around, x):
            if type(value) is Values and (rule.rows or library in ("pandas", "polars")):
                value.shape = None
            elif type(value) is Values and library == "torch":
                value.dtype = str(x.dtype).removeprefix("torch.")
            yield inner, value
    elif type(parts) is not Parts:  # Its values are out of reach, but its form may not be.
        shape = (
            vars(x).get("_size", ())[::-1]
            if library == "PIL"
            else getattr(x, "shape", None)
            if rule.to_arrow
            else None
        )
        name = str(getattr(x, "dtype", "")).removeprefix("torch.") if shape is not None else ""
        yield path, Values(name or type(x).__name__, shape=shape and tuple(shape), source=x)
    elif parts.keys is None and parts.step is not no_step:
        yield from _sequence((tuple if isinstance(x, tuple) else list)(parts.values), path, around)
    else:
        for key, value in zip(parts.keys or [None], parts.values, strict=False):
            yield from _fields(value, path + parts.step(key), around)


def _is_on_host(x: Any) -> bool:
    return getattr(x, "is_cpu", False) is True


def _widened(x: Any) -> Any:
    """numpy has no type for torch's narrow floats."""
    narrow = str(getattr(x, "dtype", "")).startswith(("torch.bfloat16", "torch.float8"))
    return x.detach().float() if narrow else x


def _data(data: Any, path: str, around: tuple[int, ...], source: Any) -> Found:
    """What a rule's `to_arrow` gave: Arrow data, an array, a dict of columns or another value."""
    if isinstance(data, np.ndarray):
        yield from _array(data, path, around, source)
    elif type(data).__module__.startswith("pyarrow"):
        from pipestats.measure.fields.arrow import column_fields

        if hasattr(data, "schema"):
            for name, column in zip(data.schema.names, data.columns, strict=True):
                yield from column_fields(path + key_step(name), column)
        else:
            yield from column_fields(path, data)
    else:
        yield from _fields(data, path, around)
