"""Finds an element's fields. It loads nothing, and waits for no device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from pipestats.measure.fields.libraries import contents
from pipestats.measure.fields.values import (
    SCALARS,
    Values,
    converter,
    from_array,
    from_scalars,
    plain,
)
from pipestats.measure.lending import usual_tensor
from pipestats.measure.registry import MAX_CACHED_TYPES, RULES
from pipestats.measure.rule import Parts, item_step, key_step
from pipestats.notices import pass_signal

_DEEPEST = 16
_FEW_COLUMNS = 8  # A short list of arrays, such as `[inputs, labels]`, is taken for a tuple.
_LONGEST_TUPLE = 64  # A longer one is taken for a list.
_LARGEST_COPY = 2**24  # A broadcast array with more values than this might not fit in memory.
_CONTAINERS = (dict, list, tuple)
_BANDS = {"L": (), "RGB": (3,), "RGBA": (4,)}  # the end of an image's shape, by its mode

_ITEM_STEPS = tuple(map(item_step, range(_LONGEST_TUPLE)))
_name_step = lru_cache(4096)(key_step)

Found = Iterable[tuple[str, Any]]  # A field's value is one of SCALARS, or Values.


def flatten(element: Any, pixels: bool = True) -> dict[str, list[Any]]:
    """For each path, its values: several where it lies within a list.

    Reading an 8-bit image copies it. Without `pixels`, it gives only its type and shape.
    """
    fields: dict[str, list[Any]] = {}
    for path, value in _fields(element, "", ()):
        if pixels and type(value) is Values and value.is_finite and value.shape:
            value = replace(from_array(np.asarray(value.source)), source=value.source)
        fields.setdefault(path.removeprefix("."), []).append(value)
    return fields


def _fields(x: Any, path: str, around: tuple[int, ...]) -> Found:
    """It asks only `type(x)`, since `isinstance` would make a lazy stand-in load its value."""
    cls: Any = type(x)
    if cls in SCALARS:
        return ((path, x),)
    if len(around) >= _DEEPEST:
        return ((path, scalar if type(scalar := plain(x)) in SCALARS else Values(cls.__name__)),)
    return () if id(x) in around else _walker(cls)(x, path, (*around, id(x)))


@lru_cache(MAX_CACHED_TYPES)
def _walker(cls: type) -> Callable[[Any, str, tuple[int, ...]], Found]:
    if cls in _CONTAINERS:
        return _dict if cls is dict else _tuple if cls is tuple else _sequence
    if converter(cls):
        return lambda x, path, around: _fields(plain(x), path, around)
    if issubclass(cls, np.ndarray):
        return lambda x, path, around: _array(x, path, around, x)
    if cls.__module__.startswith("PIL.") and RULES[cls].to_arrow:
        return _image
    return _tensor if cls is getattr(sys.modules.get("torch"), "Tensor", None) else _other


def _dict(x: Any, path: str, around: tuple[int, ...]) -> Found:
    found: list[tuple[str, Any]] = []
    for key, value in x.items():
        found += _fields(value, path + (_name_step if type(key) is str else key_step)(key), around)
    return found


def _tuple(items: Any, path: str, around: tuple[int, ...]) -> Found:
    return (_columns if len(items) <= _LONGEST_TUPLE else _sequence)(items, path, around)


def _columns(items: Any, path: str, around: tuple[int, ...]) -> Found:
    found: list[tuple[str, Any]] = []
    for step, item in zip(_ITEM_STEPS, items, strict=False):
        found += _fields(item, path + step, around)
    return found


def _array(array: Any, path: str, around: tuple[int, ...], source: Any) -> Found:
    if array.dtype.names:
        for name in array.dtype.names:
            yield from _fields(array[name], path + key_step(name), around)
    elif array.size > _LARGEST_COPY and 0 in array.strides:
        yield path, Values(array.dtype.name, shape=array.shape, source=source)
    elif array.dtype.kind in "OUST":
        items = array.ravel().tolist()
        if not (kinds := set(map(type, items))) <= SCALARS:
            kinds = set(map(type, items := list(map(plain, items))))
        if kinds <= SCALARS:
            yield path, replace(from_scalars(items, kinds), shape=array.shape, source=source)
        else:  # As in an Arrow column of lists or records, all the items share their paths.
            for item in items:
                yield from _fields(item, path, around)
    else:
        values = from_array(array)
        values.source = source
        yield path, values


def _sequence(items: Any, path: str, around: tuple[int, ...]) -> Found:
    kinds = set(map(type, items))
    if not path and len(items) <= _FEW_COLUMNS and not kinds <= SCALARS and kinds != {dict}:
        yield from _columns(items, path, around)
        return
    scalars = items
    if not kinds <= SCALARS and not kinds & {*_CONTAINERS, np.ndarray}:
        kinds = set(map(type, scalars := list(map(plain, items))))
    if kinds <= SCALARS and items:
        values = from_scalars(scalars, kinds)
        values.dtype = f"list[{values.dtype}]"
    else:
        values = Values("list", others=bool(items), is_finite=True)
        for item in items:
            yield from _fields(item, f"{path}[]", around)
    values.lengths, values.source = [len(items)], items
    yield path, values


def _image(x: Any, path: str, around: tuple[int, ...]) -> Found:
    """An image of Pillow's is known to be finite if it is decoded and has a usual mode."""
    if (bands := _BANDS.get(x.mode)) is None or not RULES[type(x)].may_serialize(x):
        return _other(x, path, around)
    return ((path, Values("uint8", shape=x.size[::-1] + bands, source=x, is_finite=True)),)


def _tensor(x: Any, path: str, around: tuple[int, ...]) -> Found:
    """A shortcut for the usual tensor: between images, each call into torch finds cold caches."""
    if (array := usual_tensor(x)) is None or 0 in array.strides:
        return _other(x, path, around)
    values = from_array(array)
    values.source = x
    return ((path, values),)


def _other(x: Any, path: str, around: tuple[int, ...]) -> Found:
    try:
        data = contents(x)
    except Exception as error:
        pass_signal(error)
        data = None
    if data is None:
        yield path, _form(x)
        return
    library = type(x).__module__.partition(".")[0]
    # A column's length may vary, and so may the number of a ragged tensor's values.
    shapeless = library in ("pandas", "polars") or (library == "tensorflow" and type(data) is Parts)
    for inner, value in _data(data, path, around, x):
        if type(value) is Values and shapeless:
            value.shape = None
            value.holder = None if library == "tensorflow" else (x, inner[len(path) :])
        elif type(value) is Values and value.source is x and library in ("torch", "scipy"):
            # What was read may be of a wider type, or only the stored values.
            value.dtype, value.shape = _dtype_name(x), tuple(x.shape)
        yield inner, value


def _data(data: Any, path: str, around: tuple[int, ...], source: Any) -> Found:
    """The fields in what `contents` gave."""
    cls = type(data)
    if issubclass(cls, np.ndarray):
        yield from _array(data, path, around, source)
    elif cls is Parts and data.step is item_step:
        walk = _tuple if issubclass(type(source), tuple) else _sequence
        yield from walk((tuple if walk is _tuple else list)(data.values), path, around)
    elif cls is Parts:
        for key, value in zip(
            count() if data.keys is None else data.keys, data.values, strict=False
        ):
            yield from _fields(value, path + data.step(key), around)
    elif cls.__module__.startswith("pyarrow"):
        from pipestats.measure.fields.arrow import arrow_fields

        yield from arrow_fields(path, data)
    else:
        yield from _fields(data, path, around)


def _form(x: Any) -> Values:
    """Its values are out of reach, but its type and shape may not be."""
    cls, rule = type(x), RULES[type(x)]
    if cls.__module__.startswith("PIL.") and rule.to_arrow:
        return Values(cls.__name__, shape=x.size[::-1], source=x)
    if rule.to_arrow and not rule.rows and hasattr(cls, "dtype"):
        return Values(_dtype_name(x), shape=tuple(getattr(x, "shape", ())), source=x)
    return Values(cls.__name__, source=x)


def _dtype_name(x: Any) -> str:
    return getattr(x.dtype, "name", None) or str(x.dtype).removeprefix("torch.")
