"""How a process finds its store: the default one, or the one that a pickle names."""

from __future__ import annotations

import atexit
import collections
import contextlib
import importlib
import os
import platform
import sys
import threading
from typing import Any

from pipestats import hooks, process
from pipestats.disk import directory, job
from pipestats.notices import pass_signal
from pipestats.stats.text import printable
from pipestats.store import family, threads
from pipestats.store.reader import Reader
from pipestats.store.store import Store, borrowed, remove, stores

# These are kept, so that each of a pool's tasks needn't open the store again.
_attached: collections.deque[Store] = collections.deque(maxlen=16)
_default: dict[None, Store] = {}
_default_lock = threading.RLock()


def default_store() -> Store:
    with _default_lock:
        if not _default:
            _default[None] = Store.shared(default=True)
            for hook in hooks.on_default_store:
                hook()
    return _default[None]


def join_job() -> None:
    """Keep the job's counts from now on, though this process may never record any."""
    with contextlib.suppress(OSError):  # The default store reports it.
        if path := job.path():
            job.join(path)


def attach(
    path: str | None, consumer: str | None, relay: Any, default_on: str | None = None
) -> Store:
    """The store that a pickled aggregator stands for. `default_on` is a default one's host."""
    if path is None:
        return Store(None)
    if process.is_bootstrapping():
        threads.work_for(consumer)
    if path == family.default_path():
        return default_store()
    for store in list(stores):
        if store.path == path:
            return store
    if relay is not None and (relayed := relay()):
        return relayed  # type: ignore[no-any-return]
    if _is_running(path):
        if process.is_main_process():
            borrowed.add(path)
        _attached.append(Store(path))
        return _attached[-1]
    if _default and default_on == platform.node():
        # Its program has ended and this one measures too, as with a cache or a checkpoint. The
        # counts go where a new wrapper's would, so nobody misses them.
        return default_store()
    default_store().warn_once(
        "elsewhere",
        f"pipestats: a wrapper was unpickled where its store ({printable(path)}) isn't in use: "
        "on another host, or after its program ended. It records into this process's default "
        "aggregator instead. To collect from here, call pipestats.serve() or pipestats.push() in "
        "this process; under Ray, call pipestats.integrations.ray.collect() on the driver, and "
        "likewise for dask and spark.",
    )
    return default_store()


def _is_running(path: str) -> bool:
    """A killed program's store stays on disk, but nobody would see what was added to it."""
    try:
        if directory.has_writer(path):
            return True
    except OSError as error:
        pass_signal(error)
        return os.path.isdir(path)
    # The program may be between two sets of workers, if it has no file of its own.
    files = Reader(lambda *_: None).read(path, tags=())
    ended = any(not file.alive and file.process.get("worker") is False for file in files)
    return not (ended or directory.marks(path, directory.ENDED))


def _at_exit() -> None:
    """Workers may have made the default store though the main process never used it."""
    if not _default and "multiprocessing.util" in sys.modules and process.is_main_process():
        if sys.modules["multiprocessing"].active_children():
            default_store()
        elif os.path.isdir(path := family.default_path()) and path != job.path():
            remove(default_store, path)


def _before_fork() -> None:
    """Parent and child must agree on the default store's path, even if TMPDIR changes later."""
    with contextlib.suppress(OSError):
        importlib.import_module("multiprocessing.util")
        family.settings()[family.DEFAULT] = family.default_path()
        if job.path():
            family.rank()  # Otherwise the child would take itself for the rank's own process.


def _after_fork() -> None:
    global _default_lock
    _default_lock = threading.RLock()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
