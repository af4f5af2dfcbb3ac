"""How a process finds its store: the default one, or the one that a pickle names."""

from __future__ import annotations

import atexit
import collections
import contextlib
import importlib
import os
import sys
import threading
from typing import Any

from pipestats import hooks, process
from pipestats.stats.text import printable
from pipestats.store import directory, threads
from pipestats.store.store import Store, remove, stores

_attached: collections.deque[Store] = collections.deque(maxlen=16)  # outlive a pool's tasks
_default: dict[None, Store] = {}
_default_lock = threading.RLock()


def default_store() -> Store:
    with _default_lock:
        if not _default:
            _default[None] = Store.shared(default=True)
            for hook in hooks.on_default_store:
                hook()
    return _default[None]


def attach(path: str | None, consumer: str | None, relay: Any) -> Store:
    """The store that a pickled aggregator stands for."""
    if path is None:
        return Store(None)
    if process.is_bootstrapping():
        threads.work_for(consumer)
    if path == directory.family_path():
        return default_store()
    for store in list(stores):
        if store.path == path:
            return store
    if relay is not None and (relayed := relay()):
        return relayed  # type: ignore[no-any-return]
    if os.path.isdir(path):
        _attached.append(Store(path))
        return _attached[-1]
    default_store().warn_once(
        "elsewhere",
        f"pipestats: a wrapper was unpickled where its store ({printable(path)}) doesn't exist: "
        "on another host, or after its program ended. It records into this process's default "
        "aggregator instead. To collect from here, call pipestats.serve() or pipestats.push() in "
        "this process; under Ray, call pipestats.integrations.ray.collect() on the driver.",
    )
    return default_store()


def _at_exit() -> None:
    """Workers may have made the default store though the main process never used it."""
    if not _default and "multiprocessing.util" in sys.modules and process.is_main_process():
        if sys.modules["multiprocessing"].active_children():
            default_store()
        elif os.path.isdir(path := directory.family_path()):
            remove(default_store, path)


def _before_fork() -> None:
    """Parent and child must share the key that names the default store."""
    with contextlib.suppress(OSError):
        importlib.import_module("multiprocessing.util")


def _after_fork() -> None:
    global _default_lock
    _default_lock = threading.RLock()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
