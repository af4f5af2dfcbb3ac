"""A hash that tells elements apart. It reads a bounded part of each, and keeps nothing of it."""

from __future__ import annotations

import marshal
import zlib
from _blake2 import blake2b  # hashlib uses OpenSSL, whose locks can hang a forked child.
from collections.abc import Collection
from itertools import islice
from typing import Any

import numpy as np

from pipestats.measure.registry import RULES
from pipestats.measure.rule import Parts
from pipestats.notices import pass_signal

_SCALARS = frozenset({int, float, bool, type(None)})
_VALUE_MODULES = frozenset({"datetime", "decimal", "pathlib", "uuid"})  # Their repr is their value.
_WHOLE, _WHOLE_ARRAY = (
    8192,
    1024,
)  # A text or a list of numbers, or an array, so long is read whole.
_SPREAD, _END = 256, 32  # Of a longer one, so many values are read evenly, and so many at each end.
_SPARSE_SPREAD = 2**16  # Sparse and padded arrays differ in few places, so more of them is read.
_ITEMS = 32  # So many are read from a sequence of other things.
_MOST_PARTS = 256  # An element with more gets no fingerprint, since a part of it might not differ.


class _UnreadableError(Exception):
    pass


def digest(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=6).digest(), "little")


def fingerprint(x: object) -> int | None:
    """None where a part can't be read without loading it or waiting for a device."""
    pieces: list[bytes] = []
    try:
        _read(x, pieces)
    except Exception as error:
        pass_signal(error)
        return None
    return digest(b"\0".join(pieces))


def _spread(values: Any, most: int) -> Any:
    """The step is odd, so that it doesn't stay in one column of an image."""
    return values[:: -(-len(values) // most) | 1]


def _cuts(values: Any, whole: int = _WHOLE) -> tuple[Any, ...]:
    """Padding may fill all but one end."""
    if len(values) <= whole:
        return (values,)
    return _spread(values, _SPREAD), values[:_END], values[-_END:]


def _read(x: Any, pieces: list[bytes]) -> None:
    cls = type(x)  # `isinstance` would ask a lazy proxy for its class, which may load it.
    if len(pieces) > _MOST_PARTS:
        raise _UnreadableError
    if cls in _SCALARS:
        pieces.append(repr(x).encode())
    elif issubclass(cls, str):
        pieces.append(f"{len(x)}{''.join(_cuts(x))}".encode(errors="replace"))
    elif issubclass(cls, bytes):
        pieces.append(b"%d%b" % (len(x), b"".join(_cuts(x))))
    elif cls is np.ndarray or issubclass(cls, np.generic):
        pieces.append(repr((x.shape, _checksum(x))).encode())
    elif cls.__module__.partition(".")[0] in _VALUE_MODULES:
        pieces.append(repr(x).encode())
    elif (glimpse := RULES[cls].glimpse) is not None:
        _read(glimpse(x), pieces)
    elif not RULES[cls].rows and type(parts := RULES[cls].size(x)) is Parts:
        pieces.append(b"%d" % len(parts.values))
        if parts.keys is None:
            _read_sequence(parts.values, pieces)
        else:  # Any field of a record may be the only one that differs.
            for value in parts.values:
                _read(value, pieces)
    else:
        raise _UnreadableError


def _checksum(array: Any) -> int:
    if array.dtype.hasobject:  # Its bytes are addresses.
        raise _UnreadableError
    if array.size <= _WHOLE_ARRAY:
        return zlib.crc32(array.tobytes())
    values = array.reshape(-1) if array.flags.c_contiguous else array.flat
    spread, *ends = _cuts(values, _WHOLE_ARRAY)
    if 2 * np.count_nonzero(spread[1:] == spread[:-1]) > len(spread):
        spread = _spread(values, _SPARSE_SPREAD)
    return zlib.crc32(b"".join([part.tobytes() for part in (spread, *ends)]))


def _read_sequence(values: Collection[Any], pieces: list[bytes]) -> None:
    items = values if type(values) in (list, tuple) else list(islice(values, _WHOLE))
    cuts = _cuts(items)
    if all(_SCALARS.issuperset(map(type, cut)) for cut in cuts):
        pieces.append(marshal.dumps(cuts, 2))  # Later versions depend on reference counts.
    else:
        for item in _spread(items, _ITEMS):
            _read(item, pieces)
