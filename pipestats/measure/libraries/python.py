"""Python's own types: scalars, containers, the standard library's values and ordinary objects."""

from __future__ import annotations

import cmath
import struct
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from enum import Enum
from math import isfinite, isnan
from types import MemberDescriptorType
from typing import Any

import numpy as np

from pipestats.measure.blocks import scan_numbers
from pipestats.measure.results import CLEAN, INF, NAN, NULL, NonFinite
from pipestats.measure.rule import (
    LAZY,
    UNKNOWN,
    Parts,
    Rule,
    container,
    fixed,
    leaf,
    same_as,
    type_name,
    unmeasurable,
)

_POINTER = struct.calcsize("P")
_TEXT_BLOCK = 1 << 20


def text_size(text: str) -> int:
    if str.isascii(text):
        return str.__len__(text)
    length = str.__len__(text)
    if length <= _TEXT_BLOCK:
        return len(str.encode(text, "utf-8", "surrogatepass"))
    starts = range(0, length, _TEXT_BLOCK)
    return sum(text_size(str.__getitem__(text, slice(i, i + _TEXT_BLOCK))) for i in starts)


def _exact_text_size(text: str) -> int:
    return len(text) if text.isascii() else text_size(text)


def _int_size(number: int) -> int:
    bits = int.bit_length(number)
    return 8 if bits <= 64 else (bits + 7) // 8


def scan_float(number: float) -> NonFinite:
    return CLEAN if isfinite(number) else NAN if isnan(number) else INF


def scan_complex(number: complex) -> NonFinite:
    return CLEAN if cmath.isfinite(number) else NAN if cmath.isnan(number) else INF


def _decimal_size(number: Any) -> int:
    # 128 bits hold 38 digits, as in Arrow and Parquet.
    return 16 * max(1, -(-len(number.as_tuple().digits) // 38))


def _scan_decimal(number: Any) -> NonFinite:
    return CLEAN if number.is_finite() else NAN if number.is_nan() else INF


def _range_size(numbers: range) -> int | Parts:
    if not numbers or _int_size(numbers[0]) == _int_size(numbers[-1]) == 8:
        return 8 * len(numbers)
    return Parts(numbers)


def _buffer_size(buffer: Any) -> int:
    # Released at once, since a held view keeps its owner from being resized.
    with memoryview(buffer) as view:
        return view.nbytes


def _scan_buffer(buffer: Any) -> NonFinite:
    with memoryview(buffer) as view:
        if "{" in view.format:
            raise unmeasurable(buffer, "a buffer of records is not scanned")
        return scan_numbers(np.asarray(view)) if view.format[-1] in "efdg" else CLEAN


def _array_size(items: Any) -> int:
    return text_size(items.tounicode()) if items.typecode in "uw" else _buffer_size(items)


def _mapping_parts(mapping: Mapping[Any, Any]) -> Parts:
    return Parts(mapping.values(), mapping)


def _chained_parts(chain: ChainMap[Any, Any]) -> Parts:
    # Looking a key up would add it to any defaultdict earlier in the chain.
    return _mapping_parts({k: v for mapping in reversed(chain.maps) for k, v in mapping.items()})


_BYTES = leaf(len)
_EXACT: dict[type, Rule] = {
    type(None): fixed(0, lambda _: NULL),
    bool: fixed(1),
    str: leaf(_exact_text_size),
    bytes: _BYTES,
    bytearray: _BYTES,
    **dict.fromkeys((list, tuple, set, frozenset, deque), container(Parts)),
    dict: container(_mapping_parts),
    object: UNKNOWN,
}


class _Stored:
    """A subclass's items as its built-in base stores them, since an override may load or count."""

    __slots__ = ("base", "items")

    def __init__(self, base: Any, items: object) -> None:
        self.base = base
        self.items = items

    def __len__(self) -> int:
        return int(self.base.__len__(self.items))

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = self.base.__iter__(self.items)
        return items

    def __contains__(self, item: object) -> bool:
        return bool(self.base.__contains__(self.items, item))


def _stored_items(base: type, names: tuple[str, ...] | None = None) -> Rule:
    return container(lambda x: Parts(_Stored(base, x), names))


def _stored_values(base: Any) -> Rule:
    return container(lambda x: Parts(base.values(x), base.keys(x)))


_DATA = container(lambda x: same_as(vars(x)["data"]))
_PATH = leaf(lambda path: text_size(str(path)))
_DECIMAL = leaf(_decimal_size, _scan_decimal)

# For a type and its subclasses, by name so that we import no module for the sake of its types.
_INHERITED: dict[str, Rule] = {
    "int": leaf(_int_size),
    "float": fixed(8, scan_float),
    "complex": fixed(16, scan_complex),
    "str": leaf(text_size),
    "bytes": leaf(bytes.__len__),
    "bytearray": leaf(bytearray.__len__),
    "memoryview": leaf(_buffer_size, _scan_buffer),
    "array.array": leaf(_array_size, _scan_buffer),
    "mmap.mmap": _BYTES,
    "range": Rule(_range_size),
    "datetime.datetime": fixed(8),
    "datetime.date": fixed(4),
    "datetime.time": fixed(8),
    "datetime.timedelta": fixed(8),
    "decimal.Decimal": _DECIMAL,
    "uuid.UUID": fixed(16),
    "pathlib.PurePath": _PATH,
    "pathlib._local.PurePath": _PATH,
    "dict": _stored_values(dict),
    type_name(OrderedDict): _stored_values(OrderedDict),
    type_name(ChainMap): container(_chained_parts),
    type_name(UserDict): _DATA,
    type_name(UserList): _DATA,
    **{type_name(base): _stored_items(base) for base in (list, tuple, set, frozenset, deque)},
    **dict.fromkeys(("dict_keys", "dict_values", "dict_items"), container(Parts)),
    # Mappings that read or decode a value when it is looked up.
    "shelve.Shelf": LAZY,
    "datasets.formatting.formatting.LazyDict": LAZY,
    "h5py._hl.base.HLObject": LAZY,
    "zarr.hierarchy.Group": LAZY,
}


def rule_for(cls: type) -> Rule:
    if cls in _EXACT:
        return _EXACT[cls]
    if issubclass(cls, Enum):
        return container(lambda member: same_as(member._value_))
    if issubclass(cls, tuple) and type(names := getattr(cls, "_fields", None)) is tuple:
        return _stored_items(tuple, names)
    for base in cls.__mro__:
        if rule := _INHERITED.get(type_name(base)):
            return rule
    if issubclass(cls, (Iterator, AsyncIterator)):
        return LAZY
    if issubclass(cls, Mapping):
        return container(_mapping_parts)
    return _object_rule(cls)


def _object_rule(cls: type) -> Rule:
    """Dataclasses, attrs classes and other ordinary objects, by the attributes that they store."""
    slots = [
        slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for slot in vars(base).values()
        if type(slot) is MemberDescriptorType and slot.__objclass__ is base
    ]
    pointers = len(slots) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    if cls.__itemsize__ or cls.__basicsize__ > object.__basicsize__ + _POINTER * pointers:
        # An extension type keeps state that we can't see: its attributes alone would undercount.
        return UNKNOWN
    # A class that overrides `__class__` stands in for something else, which may not be loaded.
    if any("__class__" in vars(base) for base in cls.__mro__[:-1]):
        return LAZY
    return container(_attribute_reader(cls, slots))


def _attribute_reader(cls: type, slots: list[MemberDescriptorType]) -> Callable[[Any], Parts]:
    has_dict = cls.__dictoffset__ != 0
    declares_fields = any(
        "__dataclass_fields__" in vars(base) or "__attrs_attrs__" in vars(base)
        for base in cls.__mro__
    )

    def read(x: object) -> Parts:
        stored = {}
        for slot in slots:
            try:
                stored[slot.__name__] = slot.__get__(x)
            except AttributeError:
                continue
        if has_dict:
            stored.update(object.__getattribute__(x, "__dict__"))
        # Bookkeeping that typing and attrs put on instances.
        stored.pop("__orig_class__", None)
        stored.pop("_attrs_cached_hash", None)
        if not stored and not declares_fields:
            raise unmeasurable(x, "it stores no attributes; add a rule with register_type()")
        return Parts(stored.values(), stored)

    return read
