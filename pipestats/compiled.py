"""The optional compiled modules. Each only speeds up Python code that gives the same results."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from pipestats.notices import is_set


def compiled(name: str) -> Any:
    """The module, or None where the install had no C compiler, or PIPESTATS_PURE_PYTHON is set."""
    if not is_set("PIPESTATS_PURE_PYTHON"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    return None
