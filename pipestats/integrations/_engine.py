"""What Ray, Dask and Spark share.

Workers write through to a store on their own host's disk, as DataLoader workers do, so nothing has
to be sent before a worker is killed. A reading holds totals and replaces the one before, so nothing
counts twice.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pipestats.aggregators.remote import HostReader, Relay, RemoteSource
from pipestats.notices import disabled, warn
from pipestats.stats import Snapshot
from pipestats.stats.text import printable
from pipestats.store import Contents, Store, assemble, before_read, default_store

PATIENCE = 5.0  # seconds that a read waits for a host: half of Prometheus' default timeout
PERIOD = 2.0  # seconds between background readings, and so the most that a lost host loses

# For each file's token: when it was read, by its host's clock, and its snapshot as JSON.
Readings = dict[str, tuple[float, str]]

stores: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()  # by token
joined: dict[str, Host] = {}  # A worker's stores outlive its tasks.
_lock = threading.RLock()


class Host(HostReader):
    """A store that this worker has joined."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__(store.path or "", name)
        self.store, self.path = store, store.path or ""
        self.displaced = False  # Another driver has taken over this process's default store.

    def readings(self, wanted: Callable[[Contents], bool] = lambda file: True) -> Readings:
        """One for each file, so that it doesn't matter which of a host's workers sends it."""
        for settle in before_read:
            settle()
        moment, files = time.monotonic(), filter(wanted, self.files())
        return {file.token: (moment, assemble([file], None).to_json()) for file in files}


@dataclass(frozen=True)
class EngineRelay(Relay):
    token: str  # It names one aggregator, as one call of `collect` collects it.
    default: bool

    def join(self, path: str, host: str) -> Store:
        default = self.default and default_store()  # Making it may call `join`, so it comes first.
        with _lock:
            if (known := stores.get(self.token)) is not None:
                return known
            for token, other in joined.items():
                if other.store is default:
                    other.store = stores[token] = other.store.relay.open(other.path)
                    other.displaced = True
            store = stores[self.token] = self.open(path, self.default)
            joined[self.token] = Host(store, host)
            return store


@contextlib.contextmanager
def harmless(engine: str) -> Iterator[None]:
    """Around what runs in a worker, where a failure must not fail the task."""
    try:
        yield
    except Exception as error:
        cause = printable(repr(error))
        warn(f"pipestats: this {engine} worker's statistics won't reach the driver: {cause}")


def not_collected(engine: str, argument: str) -> str:
    return (
        f"pipestats: stages that a {engine} worker makes record in that worker alone. To see them "
        f"on the driver, call pipestats.integrations.{engine.lower()}.collect({argument}) there "
        "before the job."
    )


def frozen(reading: Snapshot) -> Snapshot:
    """Keep the counts and deaths, and drop the live calls and workers, which are stale."""
    deaths = tuple(call for call in reading.in_flight if call.dead)
    return replace(reading, in_flight=deaths, live_workers=0)


class EngineSource(RemoteSource):
    engine: str

    def __init__(self, store: Store) -> None:
        self._token, self._default = os.urandom(8).hex(), store is default_store()
        self._store = weakref.ref(store)
        self._said: set[str] = set()
        self._latest: Readings = {}
        self._decoded: dict[str, tuple[float, Snapshot]] = {}
        stores[self._token] = store

    @classmethod
    def lacking(cls, given: list[Store], handle: object) -> list[Store]:
        """The stores that don't collect from this connection to the engine yet."""

        def collects(store: Store) -> bool:
            return any(isinstance(old, cls) and old.serves(handle) for old in store.sources)

        return (
            [] if disabled() else [store for store in dict.fromkeys(given) if not collects(store)]
        )

    @abstractmethod
    def serves(self, handle: object) -> bool: ...

    def receive(self, readings: Readings) -> None:
        """Readings may come in any order. They are decoded later, off the engine's thread."""
        for token, reading in readings.items():
            if reading[0] >= self._latest.get(token, reading)[0]:
                self._latest[token] = reading

    def received(self) -> dict[str, Snapshot]:
        with _lock:
            for token, (moment, text) in self._latest.copy().items():
                if self._decoded.get(token, (None,))[0] != moment:
                    try:
                        self._decoded[token] = moment, Snapshot.from_json(text)
                    except ValueError as error:
                        self._say(f"a {self.engine} worker's statistics are left out: {error}")
            return {token: reading for token, (_, reading) in self._decoded.items()}

    def _say(self, problem: str) -> None:
        if problem not in self._said:
            self._said.add(problem)
            warn(f"pipestats: {problem}")


class DisconnectedError(Exception):
    """The engine has been shut down, or the aggregator is gone."""


class PolledSource(EngineSource):
    """Only its thread talks to the engine, so no reader can hang there."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()

    def attach(self, store: Store) -> None:
        super().attach(store)
        name = f"pipestats {self.engine.lower()}"
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    @abstractmethod
    def _refresh(self) -> None:
        """Ask every host, and wait up to PATIENCE for the answers."""

    def _finish(self) -> None:
        self.finished = True

    def _catch_up(self) -> None:
        if not self.finished:
            self._requests.put(done := threading.Event())
            if not done.wait(PATIENCE + 1) and not self.finished:
                self._say(f"{self.engine} is slow to answer, so its workers' counts may lag.")

    def _serve(self) -> None:
        while not self.finished:
            waiting = []
            with contextlib.suppress(queue.Empty):
                waiting.append(self._requests.get(timeout=PERIOD))
            waiting += self._drain()
            try:
                self._refresh()
            except DisconnectedError:
                self._finish()
                waiting += self._drain()
            except Exception as error:
                cause = type(error).__name__
                self._say(f"{self.engine} raised {cause}, so its workers' counts may lag.")
            for done in waiting:
                done.set()

    def _drain(self) -> list[threading.Event]:
        return [self._requests.get() for _ in range(self._requests.qsize())]
