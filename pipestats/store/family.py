"""How a worker that imports the program afresh finds the stores that its parent made.

The parent notes each path in the settings that multiprocessing hands to every child. A child has
them once it has started, which is after it imported the main module.
"""

from __future__ import annotations

import itertools
import os
import sys
from typing import Any

from pipestats import process
from pipestats.disk import directory, job
from pipestats.notices import private_api

DEFAULT = "pipestats default"  # the key of the default store
_RANK = "pipestats rank"  # the key of a rank, the pid that found it, and whether it is final

_numbers: dict[str, itertools.count[int]] = {}


def settings() -> dict[str, Any]:
    import multiprocessing  # here, since it would add a tenth to importing pipestats

    with private_api("Python", "spawned workers may not find their parent's statistics"):
        return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]
    return {}


def default_path() -> str:
    return settings().get(DEFAULT) or job.path() or directory.family_path()


def is_parents(path: str | None) -> bool:
    """Whether a worker that is still starting can be sure that its parent reads this directory."""
    return bool(path and path in (directory.family_path(), job.path()) and os.path.isdir(path))


def rank() -> int | None:
    """A spawned worker learns its rank from its parent, where no launcher's variables give it."""
    noted: tuple[int | None, int, bool] = settings().get(_RANK, (None, 0, False))
    known, pid, is_final = noted
    # Lightning's variables give only the rank on this host, until the process group exists.
    if is_final or (number := process.rank()) is None:
        return known
    settings()[_RANK] = (
        number,
        pid if number == known else os.getpid(),
        bool(process.process_group()),
    )
    return number


def is_spawned_rank() -> bool:
    """Whether this process runs a rank's loop, as one from `torch.multiprocessing.spawn` does."""
    is_rank = job.path() and process.process_group() and rank() is not None
    return bool(is_rank and settings()[_RANK][1] == os.getpid())


def new_key() -> str:
    """Names a store by the line of a module that makes it, which a worker's import runs too."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__")).replace("__mp_main__", "__main__")
    place = f"pipestats {module} {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return f"{place} #{next(_numbers.setdefault(place, itertools.count()))}"
