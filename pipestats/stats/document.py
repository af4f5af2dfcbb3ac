"""A snapshot as a JSON document: its heading, its version, and why a text isn't one."""

from __future__ import annotations

import json
from typing import Any

from pipestats.stats.migrations import MIGRATIONS

FORMAT = "pipestats-snapshot"
VERSION = len(MIGRATIONS) + 1


def dumps(body: dict[str, Any]) -> str:
    document = {"format": FORMAT, "version": VERSION, **body}
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def loads(text: str | bytes) -> dict[str, Any]:
    """The document's body, brought up to the current version."""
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
        if type(version) is not int or version < 1:
            raise KeyError("a valid format version")
        if "stages" not in body:
            raise KeyError("stages")
        for migrate in MIGRATIONS[version - 1 :]:
            migrate(body)
    except KeyError as error:
        raise ValueError(f"the snapshot is damaged: it lacks {error.args[0]}") from None
    except (TypeError, AttributeError):
        raise ValueError("the snapshot is damaged: a value has a wrong type") from None
    return body
