"""Who is pickling. `__reduce__` is told nothing, so only the stack can tell."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from pipestats.hooks import ask


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def sends_whole(module: str) -> bool:
    """Whether the module's functions go by value, to workers that may be unable to import it."""
    for name, frame in _callers():
        if "cloudpickle" in name or name.partition(".")[0] == "dill":
            chosen = frame.f_globals.get("list_registry_pickle_by_value", tuple)()
            return any(f"{module}.".startswith(f"{one}.") for one in ("__main__", *chosen))
    return False


def is_fingerprinting() -> bool:
    """Whether a library wants the bytes only to name a cache entry."""
    return any(ask("is_fingerprinting", name, frame.f_code.co_name) for name, frame in _callers())


def is_starting_process() -> bool:
    """Only then may a lock, a queue or shared memory be pickled."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None
