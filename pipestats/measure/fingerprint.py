"""A hash that tells elements apart. It reads a bounded part of each, and keeps nothing of it."""

from __future__ import annotations

from _blake2 import blake2b  # hashlib uses OpenSSL, whose locks can hang a forked child.
from itertools import islice
from typing import Any

import numpy as np

from pipestats.measure.registry import RULES
from pipestats.measure.rule import Parts
from pipestats.notices import pass_signal

_SCALARS = frozenset({int, float, bool, type(None)})
_VALUE_MODULES = frozenset({"datetime", "decimal", "pathlib", "uuid"})  # Their repr is their value.
_VALUES = 256  # So many are read from an array or a text, spread evenly.
_ITEMS = 32  # So many are read from a container.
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


def _step(length: int, most: int) -> int:
    """It is odd, so that it doesn't stay in one column of an image."""
    return 1 if length <= most else (length // most + 1) | 1


def _read(x: Any, pieces: list[bytes]) -> None:
    cls = type(x)
    if len(pieces) > _MOST_PARTS:
        raise _UnreadableError
    if cls in _SCALARS:
        pieces.append(repr(x).encode())
    elif isinstance(x, str | bytes):
        long = len(x) > 4 * _VALUES
        for part in (x[:_VALUES], x[:: _step(len(x), _VALUES)], x[-_VALUES:]) if long else (x,):
            pieces.append(part.encode(errors="replace") if isinstance(part, str) else part)
    elif cls is np.ndarray or isinstance(x, np.generic):
        if x.dtype.kind in "OT":  # Its bytes are addresses.
            raise _UnreadableError
        pieces.append(repr(x.shape).encode())
        # Padding may fill all but the start.
        spread = [x.flat[:_ITEMS], x.flat[:: _step(x.size, _VALUES)]] if x.size > _VALUES else [x]
        pieces += [part.tobytes() for part in spread]
    elif cls.__module__.partition(".")[0] in _VALUE_MODULES:
        pieces.append(repr(x).encode())
    elif (glimpse := RULES[cls].glimpse) is not None:
        _read(glimpse(x), pieces)
    elif type(parts := RULES[cls].size(x)) is Parts and not RULES[cls].rows:
        _read_parts(parts, pieces)
    else:
        raise _UnreadableError


def _read_parts(parts: Parts, pieces: list[bytes]) -> None:
    """Every field of a record is read, and a spread of a sequence's items."""
    length = len(parts.values)
    pieces.append(b"%d" % length)
    step = _step(length, _ITEMS) if parts.keys is None else 1
    values = parts.values
    chosen = values[::step] if type(values) in (list, tuple) else islice(values, 0, None, step)  # type: ignore[index]
    if step > 1 and _SCALARS.issuperset(map(type, chosen := list(chosen))):
        pieces.append(repr(chosen).encode())
    else:
        for value in chosen:
            _read(value, pieces)
