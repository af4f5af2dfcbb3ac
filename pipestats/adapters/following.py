"""How the adapters come to be installed in each Python that `pipestats run` leads to."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
from typing import Any

from pipestats.disk import job
from pipestats.hooks import adapters
from pipestats.notices import disabled

_OPTIONS = "_PIPESTATS_RUN"
_MODULES = "_PIPESTATS_MODULES"  # `cli/startup/sitecustomize.py` reads it.


def variables(version: str, options: dict[str, Any]) -> dict[str, str]:
    """What a child's environment needs."""
    modules = dict.fromkeys(name for adapter in adapters for name in adapter.modules)
    return {_OPTIONS: json.dumps({version: options}), _MODULES: " ".join(modules)}


def follow(version: str) -> bool:
    """Install the adapters if this process is under `pipestats run` of the same version."""
    try:
        options = dict(json.loads(os.environ[_OPTIONS])[version])
    except (LookupError, TypeError, ValueError):
        return False
    for adapter in () if disabled() else adapters:
        adapter.install(options)
    job.extend_lineage()
    atexit.register(_note_crash)
    return True


def _note_crash() -> None:
    error = getattr(sys, "last_value", None)  # Python has printed this one.
    if error is not None and "pipestats.wrap" in sys.modules and not hasattr(sys, "ps1"):
        with contextlib.suppress(Exception):
            from pipestats.aggregators import default_aggregator
            from pipestats.wrap import loop

            if not (store := default_aggregator()._store).is_unused:
                loop.note_crash([store], error)
