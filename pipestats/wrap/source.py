"""Compiles a copy of the program's source code."""

from __future__ import annotations

import re
import warnings
from typing import Any

_COPY = "<pipestats>"  # This is the file's name when it is compiled again.
_QUIET = ("ignore", None, Warning, re.compile(_COPY), 0)


def compile_quietly(source: str, flags: int = 0) -> Any:
    """The program has had its file's warnings once, and must not get them again."""
    # `catch_warnings` would affect other threads, and repeat warnings that were shown once.
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        return compile(source, _COPY, "exec", flags, dont_inherit=True)
    finally:
        filters.remove(_QUIET)
