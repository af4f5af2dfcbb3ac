"""Snapshot JSON: the dataclasses' fields by name, checked against their types when read."""

from __future__ import annotations

import functools
import json
import math
import typing
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from pipestats.stats.histogram import NANO, Histogram
from pipestats.stats.stage import StageStats
from pipestats.stats.text import printable

FORMAT = "pipestats-snapshot"
VERSION = 1

T = TypeVar("T")

_ARRAYS = {"counts": int, "recent": float}  # `bytes` fields, and what they hold
_NON_FINITE = ("nan", "inf", "-inf")  # JSON has no such numbers; only a logged value may be one
_LARGEST = 2**96


def dumps(value: Any) -> str:
    body = {"format": FORMAT, "version": VERSION, **encode(value)}
    return json.dumps(body, allow_nan=False, separators=(",", ":"))


def encode(value: Any, name: str = "") -> Any:
    """Turn values into what `json.dumps` takes."""
    if is_dataclass(value):
        return {f.name.lstrip("_"): encode(getattr(value, f.name), f.name) for f in fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, bytes):
        return np.frombuffer(value, np.int64 if _ARRAYS[name] is int else np.float64).tolist()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def loads(text: str | bytes, cls: type[T]) -> T:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"text must be JSON as str or bytes, not {type(text).__name__}")
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text))
    except UnicodeDecodeError:
        raise ValueError("not a pipestats snapshot: it is not text, or is cut short") from None
    text = text.lstrip("\ufeff").strip()
    if not text:
        raise ValueError("the snapshot is empty")
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        if FORMAT in text[:200] or f'{{"format":"{FORMAT}'.startswith(text):
            raise ValueError(f"the snapshot is truncated or damaged: {error}") from None
        raise ValueError("not a pipestats snapshot: it is not JSON") from None
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise ValueError(f'not a pipestats snapshot: it is JSON without "format": "{FORMAT}"')
    version = body.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"the snapshot has format version {version}, newer than this pipestats reads "
            f"(up to {VERSION}): upgrade pipestats"
        )
    try:
        if version != VERSION:
            raise ValueError("it has no valid format version")
        return decode(body, cls, "snapshot")  # type: ignore[no-any-return]
    except (ValueError, OverflowError) as error:
        raise ValueError(f"the snapshot is damaged: {printable(str(error))}") from None


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


def decode(value: Any, kind: Any, where: str) -> Any:
    """Rebuild a value of type `kind`, or raise a ValueError that says `where` it is wrong."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(value, kind, where)
    if origin is dict and isinstance(value, dict):
        return {
            decode(key, str, where): decode(item, arguments[1], f"{where}.{key}")
            for key, item in value.items()
        }
    if origin is tuple and isinstance(value, list):
        return tuple(decode(item, arguments[0], where) for item in value)
    if type(None) in arguments:
        if value is None or (type(value) is int and str in arguments and int in arguments):
            return value
        return decode(
            value, str if type(value) is str and str in arguments else arguments[0], where
        )
    if kind is float and where.startswith("snapshot.run.values"):
        if type(value) in (int, float) or value in _NON_FINITE:
            return float(value)
    elif kind in (int, float):
        if type(value) in (int, kind) and 0 <= value < (_LARGEST if kind is int else _LARGEST**2):
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"{where} has a wrong type or value")


def _decode_fields(value: dict[str, Any], cls: Any, where: str) -> Any:
    found = {}
    for spec in fields(cls):
        name = spec.name.lstrip("_")
        item = value.get(name, MISSING)
        if item is MISSING:
            raise ValueError(f"{where} lacks {name}")
        if name in _ARRAYS:
            items = decode(item, tuple[_ARRAYS[name], ...], f"{where}.{name}")  # type: ignore[valid-type]
            if name == "recent" and len(items) % 2:
                raise ValueError(f"{where}.recent has a start without an end")
            found[name] = np.array(items, np.int64 if name == "counts" else np.float64).tobytes()
        else:
            found[spec.name] = decode(item, _hints(cls)[spec.name], f"{where}.{name}")
    result = cls(**found)
    if cls is StageStats and (result.size_bytes.scale, result.latency_seconds.scale) != (1, NANO):
        raise ValueError(f"{where} has a histogram in the wrong unit")
    return result.check() if cls is Histogram else result
