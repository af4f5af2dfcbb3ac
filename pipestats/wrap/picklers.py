"""Who is pickling. `__reduce__` is told nothing, so only the stack can tell."""

from __future__ import annotations

import copy
import re
import sys
from typing import TypeVar

from pipestats.callers import frames, module_of
from pipestats.hooks import ask

T = TypeVar("T")

_PICKLING = re.compile(r"^pickle$|cloudpickle|dill")
# A name such as `joblib.hashing.save` or `cachier.config._default_hash_func`.
_HASHING = re.compile(r"\.hashing\.\w+$|[._](hash|fingerprint|cache_key)(_func)?$")


def part(source: T) -> T:
    """What a wrapper's `__reduce__` passes on. `copy.copy` would not copy it by itself."""
    caller = next(frames(), None)
    return copy.copy(source) if caller and caller.f_code is copy.copy.__code__ else source


def sends_whole(module: str) -> bool:
    """Whether the module's functions go by value, to workers that may be unable to import it."""
    for frame in frames():
        name = module_of(frame)
        if "cloudpickle" in name or name.partition(".")[0] == "dill":
            chosen = frame.f_globals.get("list_registry_pickle_by_value", tuple)()
            return any(f"{module}.".startswith(f"{one}.") for one in ("__main__", *chosen))
    return False


def is_fingerprinting() -> bool:
    """Whether the bytes only name a cache entry, as an adapter or the caller's own name says."""
    callers = [(module_of(frame), frame.f_code.co_name) for frame in frames()]
    nearest = next((caller for caller in callers if not _PICKLING.search(caller[0])), ())
    known = any(ask("is_fingerprinting", *caller) for caller in callers)
    return known or bool(_HASHING.search(".".join(nearest)))


def is_starting_process() -> bool:
    """Only then may a lock, a queue or shared memory be pickled."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None
