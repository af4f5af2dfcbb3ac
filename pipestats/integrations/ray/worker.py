"""The workers' side: finding the node's store, and reading it for the driver."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from dataclasses import dataclass, replace
from typing import Any

from pipestats.aggregators.store import Store, default_store, directory
from pipestats.aggregators.store.parse import Contents
from pipestats.aggregators.store.reader import Reader, assemble
from pipestats.notices import warn
from pipestats.stats import Snapshot
from pipestats.stats.text import printable

NAMESPACE = b"pipestats"  # in Ray's key-value store
KV_SECONDS = 10

stores: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()  # by token
_joined: list[Store] = []  # a worker's stores outlive its tasks
_lock = threading.RLock()


def key_values() -> Any:
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return internal_kv_get_gcs_client()


def default_key(job: str) -> bytes:
    """Holds the token under which the job's default aggregator is collected."""
    return f"default/{job}".encode()


def node_path(token: str) -> str:
    """In Ray's session directory, which a node's workers share whatever their TMPDIR is."""
    context = sys.modules["ray"].get_runtime_context()
    name = f"pipestats-{token}-{context.get_node_id()[:12]}"
    return os.path.join(context.get_temp_dir(), context.get_session_name(), name)


@dataclass(frozen=True)
class Relay:
    """Travels with a pickled aggregator, and gives the store that stands for it."""

    token: str
    session: str
    default: bool

    def __call__(self) -> Store | None:
        if (known := stores.get(self.token)) is not None or not _in_worker(self.session):
            return known
        try:
            own = default_store() if self.default else None  # making it may call `join`
            with _lock:
                return stores.get(self.token) or self._open(own)
        except Exception as error:
            _complain(error)
            return None

    def _open(self, own: Store | None) -> Store:
        path, context = node_path(self.token), sys.modules["ray"].get_runtime_context()
        directory.ensure(path, create=True)
        # A default store that is in use already can't move: its counts would fall.
        store = own if own and own._file is None else Store(path)
        store.path, store.relay, store._owner = path, self, False
        store.file()  # first, so that the driver finds a live writer once it has been told
        key = f"node/{self.token}/{context.get_node_id()}/{context.get_worker_id()}"
        key_values().internal_kv_put(key.encode(), b"", True, NAMESPACE, KV_SECONDS)
        stores[self.token] = store
        _joined.append(store)
        return store


def _in_worker(session: str) -> bool:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    context = ray.get_runtime_context()
    return bool(context.worker.mode == ray.WORKER_MODE and context.get_session_name() == session)


def join() -> None:
    """Called as a Ray worker's default store is made: move it, if the driver collects."""
    try:
        context = sys.modules["ray"].get_runtime_context()
        key = default_key(context.get_job_id())
        if token := key_values().internal_kv_get(key, NAMESPACE, KV_SECONDS):
            Relay(token.decode(), context.get_session_name(), True)()
    except Exception as error:
        _complain(error)


def _complain(error: Exception) -> None:
    warn(
        f"pipestats: this Ray worker's statistics won't reach the driver: {printable(repr(error))}"
    )


class NodeReader:
    """Reads the store of the node that it is on: in the driver, and elsewhere as an actor."""

    def __init__(self, token: str) -> None:
        self._path = node_path(token)
        self._address = sys.modules["ray"].util.get_node_ip_address()
        self._reader = Reader(self._unreadable)
        self._said = False

    def read(self) -> Snapshot:
        files = [_named(file, self._address) for file in self._reader.read(self._path)]
        return assemble(files, None)

    def _unreadable(self, token: str, problem: str) -> None:
        if not self._said:
            self._said = True
            warn(f"pipestats: on Ray node {self._address}, {printable(problem)}.")


def _named(file: Contents, address: str) -> Contents:
    """Each Ray worker calls itself "main", which on the driver is the name of the loop's thread.

    The lanes get no `host`: they feed the driver's loop, and aren't loops beside it.
    """

    def name(worker: str, pid: int | None) -> str:
        place = address if pid is None else f"{address} pid {pid}"
        return place if worker == "main" else f"{place}/{worker}"

    pid, stages = file.process.get("pid"), []
    for tag, stage in file.stages:
        lanes = tuple(replace(lane, worker=name(lane.worker, pid)) for lane in stage.lanes)
        # The file may have had another writer when a finding was made.
        findings = tuple(replace(f, worker=name(f.worker, None)) for f in stage.findings)
        stages.append((tag, replace(stage, lanes=lanes, findings=findings)))
    calls = [replace(c, worker=name(c.worker, c.pid), pid=0, thread=0) for c in file.calls]
    return replace(file, stages=stages, calls=calls)
