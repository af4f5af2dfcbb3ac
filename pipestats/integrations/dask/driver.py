"""The client's side: asking each worker through the scheduler, without waiting long for any."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
import time
import weakref
from typing import Any

from pipestats.aggregators import Aggregators
from pipestats.aggregators.remote import collecting_stores
from pipestats.integrations import _engine
from pipestats.integrations._engine import DisconnectedError, PolledSource, frozen
from pipestats.integrations.dask.worker import DaskRelay
from pipestats.notices import private_api
from pipestats.stats import Snapshot
from pipestats.stats.text import printable
from pipestats.store import Store

_AT_ONCE = 64  # Each request takes one of the client's 512 connections, which the job needs too.
_GRACE = 10.0  # seconds for a worker's last reading to arrive, or for its nanny to restart it


def collect(client: Any, aggregator: Aggregators = None) -> None:
    """Make stages that run in the workers of a `distributed.Client` count in `aggregator`, here.

    Call it before the first task that runs a stage.
    """
    stores = collecting_stores(aggregator)
    kind: Any = getattr(sys.modules.get("distributed"), "Client", ())
    if not isinstance(client, kind):
        raise TypeError(f"client must be a distributed.Client, not {type(client).__name__}")
    if client.asynchronous or client.status != "running":
        raise RuntimeError("collect() needs a client that is running, and is not asynchronous")
    for store in _Cluster.lacking(stores, client):
        _Cluster(client, store).attach(store)


def _plugin(name: str, token: str, default: bool) -> Any:
    """The class is local, so it is pickled whole and a worker without pipestats still starts."""

    class Plugin(sys.modules["distributed"].WorkerPlugin):  # type: ignore[misc]
        def setup(self, worker: Any) -> None:
            try:
                from pipestats.integrations.dask import worker as side

                side.start(worker, token, default)
                worker.handlers[name] = lambda: side.answer(token)
                self.stop = side.stop
            except Exception as error:
                failure = {"failure": f"{type(error).__name__}: {error}"}
                worker.handlers[name] = lambda: failure

        def teardown(self, worker: Any) -> None:
            if hasattr(self, "stop"):
                self.stop(worker, token, name)

    return Plugin()


async def _shut_down(reference: Any) -> None:
    """`client.shutdown()` ends the cluster before it closes the client, so read the workers now."""
    client = reference()
    for source in client.preloads:
        if isinstance(source, _Cluster):
            await source.teardown()
    await type(client)._shutdown(client)


class _Cluster(PolledSource):
    """Its coroutines run on the client's event loop."""

    engine = "Dask"

    def __init__(self, client: Any, store: Store) -> None:
        super().__init__(store)
        self._client, self._name = weakref.ref(client), f"pipestats-{self._token}"
        self.relay = DaskRelay(self._token, self._default)
        self._asked: dict[str, asyncio.Task[None]] = {}  # by the worker's address
        self._files: dict[str, set[str]] = {}  # by address: the files whose readings are current
        self._owed: dict[str, tuple[str, float]] = {}  # by file: who last read it, and when
        self._closed: set[str] = set()  # the addresses of workers that have sent a last reading
        self._turns = asyncio.Semaphore(_AT_ONCE)
        client.subscribe_topic(self._name, self._on_farewell)
        client.register_plugin(_plugin(self._name, self._token, self._default), name=self._name)
        with private_api("Dask", "the last seconds before client.close() may be missing"):
            client.preloads._preloads.append(self)
            client._shutdown = functools.partial(_shut_down, self._client)

    def attach(self, store: Store) -> None:
        super().attach(store)
        self._catch_up()  # A worker that lacks pipestats is named now, before a task fails there.

    def serves(self, handle: object) -> bool:
        return self._client() is handle

    def read(self) -> Snapshot:
        self._catch_up()
        for address, when in list(self._owed.values()):
            overdue = self.finished or time.monotonic() - when > _GRACE
            known = (self._closed, self._asked, self._files)
            if overdue and not any(address in one for one in known):
                self._say(
                    f"the Dask worker at {printable(address)} is out of reach. What it recorded "
                    "since its last reading is missing."
                )
        current = set().union(*list(self._files.values()))
        readings = self.received().items()
        return Snapshot.merged([one if file in current else frozen(one) for file, one in readings])

    async def teardown(self) -> None:
        """The client awaits this as it closes, while it still has its scheduler."""
        client: Any = self._client()
        with contextlib.suppress(Exception):
            if not (self.finished or client.scheduler_comm.closed()):
                await asyncio.wait_for(self._round(client.scheduler), _engine.PATIENCE + 1)
                self._closed |= self._files.keys()
                leaving = client.scheduler.unregister_worker_plugin(name=self._name)
                await asyncio.wait_for(leaving, _engine.PATIENCE)
        for task in self._asked.values():
            task.cancel()
        self._finish()

    def _finish(self) -> None:
        self._files, self._asked, self.finished = {}, {}, True

    def _refresh(self) -> None:
        client = self._client()
        if self.finished or not client or client.status == "closed" or self._store() is None:
            raise DisconnectedError
        loop = client.loop.asyncio_loop
        future = asyncio.run_coroutine_threadsafe(self._round(client.scheduler), loop)
        until = time.monotonic() + _engine.PATIENCE + 1
        # A scheduler that has gone never answers, but the client soon notices.
        while not future.done() and client.status == "running" and time.monotonic() < until:
            concurrent.futures.wait([future], 0.1)
        if future.cancel() or future.cancelled() or future.exception():
            self._files = {}

    async def _round(self, scheduler: Any) -> None:
        """A worker that has yet to answer after PATIENCE is neither asked nor waited for again."""
        workers = await scheduler.ncores()
        self._files = {a: files for a, files in self._files.items() if a in workers}
        for address in self._asked.keys() - workers.keys():
            self._asked.pop(address).cancel()
        new = [a for a in workers if a not in self._asked and a not in self._closed]
        self._asked |= {a: asyncio.create_task(self._ask(scheduler, a)) for a in new}
        if new:
            await asyncio.wait([self._asked[a] for a in new], timeout=_engine.PATIENCE)
        for address in self._asked.keys() & new:
            if self._files.pop(address, None):
                self._say(
                    f"the Dask worker at {printable(address)} is slow to answer, so its counts "
                    "may lag."
                )

    async def _ask(self, scheduler: Any, address: str) -> None:
        answer: Any = {}
        with contextlib.suppress(Exception):  # `read` names a worker that stays out of reach.
            async with self._turns:
                # `client.run` would add a line to the worker's log each time.
                request = {"msg": {"op": self._name}, "workers": [address], "on_error": "ignore"}
                answer = (await scheduler.broadcast(**request))[address] or {}
        self._asked.pop(address, None)
        self._files.pop(address, None)
        self._note(address, answer)
        if not self.finished and "files" in answer:
            self._files[address] = set(answer["files"])

    def _on_farewell(self, event: tuple[float, dict[str, Any]]) -> None:
        address = event[1]["address"]
        self._note(address, event[1])
        self._closed.add(address)
        self._files.pop(address, None)
        if task := self._asked.pop(address, None):
            task.cancel()

    def _note(self, address: str, answer: dict[str, Any]) -> None:
        self.receive(files := answer.get("files", {}))
        self._owed |= dict.fromkeys(files, (address, time.monotonic()))
        if failure := answer.get("failure"):
            self._say(
                f"a Dask worker can't record stages ({printable(failure)}). Each worker needs "
                "this release of pipestats, and a local directory that it can write to."
            )
        if answer.get("displaced"):
            self._say(
                "another client has called collect() on this Dask cluster, so stages that the "
                "workers make count there from now on. Wrappers sent from here still count here."
            )
