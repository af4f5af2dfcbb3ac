"""Remote sources: how stages that run on an engine's other hosts reach an aggregator.

The engine's workers write to a store on their own host's disk, and the source fetches it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from pipestats.aggregators.memory import Aggregators, InMemoryAggregator, resolve
from pipestats.disk import directory, job
from pipestats.notices import warn
from pipestats.stats import Role, Snapshot
from pipestats.stats.text import printable
from pipestats.store import Contents, Reader, Store, assemble, default_store


class RemoteSource(ABC):
    """The driver's side."""

    relay: Relay | None = None
    finished = False  # Its engine is gone, so its relay is of no more use.

    @abstractmethod
    def read(self) -> Snapshot:
        """The totals of all its hosts so far. It must neither hang nor let a count fall."""

    def attach(self, store: Store) -> None:
        live = [one for one in store.sources if not getattr(one, "finished", True)]
        relays = tuple(one.relay for one in (self, *reversed(live)) if one.relay)
        store.add_source(self, _Relays(relays))
        if job.is_by_run():  # It would otherwise say that nothing is measured.
            directory.mark(store.path, directory.REMOTE)


class Relay(ABC):
    """The workers' side. It is pickled along with the aggregator."""

    @abstractmethod
    def __call__(self) -> Store | None:
        """The store to record into here, or None in a process that isn't the engine's."""

    def open(self, path: str, default: bool = False) -> Store:
        """A store in `path`. With `default`, this process's default store moves there."""
        store = default_store() if default else Store(None)
        store.join(path, self)
        return store


@dataclass(frozen=True)
class _Relays(Relay):
    """One aggregator may collect from several engines or clusters."""

    relays: tuple[Relay, ...]

    def __call__(self) -> Store | None:
        store = next(filter(None, (relay() for relay in self.relays)), None)
        return InTransit(self) if isinstance(store, InTransit) else store


class InTransit(Store):
    """For a process that only passes wrappers on to the workers. It keeps their relay."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(None)
        self.relay = relay

    def address(self) -> tuple[Any, ...]:
        return "", None, self.relay, None


def collecting_stores(aggregator: Aggregators) -> list[Store]:
    """The stores behind a `collect(aggregator=)` argument."""
    given = resolve(aggregator)
    stores = [one._store for one in given if isinstance(one, InMemoryAggregator)]
    if len(stores) < len(given) or not all(store.path for store in stores):
        raise TypeError(
            "aggregator must be an InMemoryAggregator or a PrometheusAggregator: others see "
            "their own process only"
        )
    return stores


class HostReader:
    """Reads the store in `path`, on the host that has it. `host` goes before its workers' names."""

    def __init__(self, path: str, host: str) -> None:
        self._path, self._host, self._warned = path, host, False
        self._reader = Reader(self._unreadable)

    def read(self) -> Snapshot:
        return assemble(self.files(), None)

    def files(self) -> list[Contents]:
        return [self._named(file) for file in self._reader.read(self._path)]

    def _named(self, file: Contents) -> Contents:
        """Put the host into the workers' names only, since they serve the driver's loop."""

        def name(worker: str, pid: int | None = None) -> str:
            place = self._host if pid is None else f"{self._host} pid {pid}"
            return place if worker == "main" else f"{place}/{worker}"

        def move(part: Any, writer: int | None, **more: Any) -> Any:
            owner = part.owner._replace(role=Role.OTHER)
            return replace(part, owner=owner, worker=name(part.worker, writer), **more)

        stages = []
        for tag, stage in file.stages:
            lanes = tuple(move(lane, file.process.get("pid")) for lane in stage.lanes)
            # A section may hold an earlier writer's names, so these get no pid.
            sections = {key: section.renamed(name) for key, section in stage.sections.items()}
            stages.append((tag, replace(stage, lanes=lanes, sections=sections)))
        calls = [move(call, call.pid, pid=0, thread=0) for call in file.calls]
        return replace(file, stages=stages, calls=calls)

    def _unreadable(self, token: str, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"pipestats: on {self._host}, {printable(problem)}.")
