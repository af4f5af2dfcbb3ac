"""What this process is within its program."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from pipestats import hooks

_IMPORTED_IN = os.getpid()


def after_fork(function: Callable[[], object]) -> None:
    """Call the function in each forked child. It serves as a decorator."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def is_bootstrapping() -> bool:
    """Whether this is a spawned worker that is still importing and unpickling."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def is_main_process() -> bool:
    process = sys.modules.get("multiprocessing.process")
    forked = os.getpid() != _IMPORTED_IN
    return not (forked or is_bootstrapping() or (process and process.parent_process()))


def loader_worker() -> int | None:
    """This process's number among a loader's workers."""
    return hooks.ask("worker_number")  # type: ignore[no-any-return]


def process_name() -> str:
    if (number := loader_worker()) is not None:
        return f"worker {number}"
    if is_main_process():
        return "main"
    process = sys.modules.get("multiprocessing.process")
    name: str = process.current_process().name if process else "MainProcess"
    return f"process {os.getpid()}" if name == "MainProcess" else name
