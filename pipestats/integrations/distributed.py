"""torch.distributed: one report on all ranks."""

from __future__ import annotations

import os
import socket
import sys
from typing import Any, NamedTuple

from pipestats.aggregators import Aggregators, StatsAggregator, readable
from pipestats.aggregators.memory import steady, store_behind
from pipestats.diagnosis import Report
from pipestats.monitors import ranks, report
from pipestats.stats import Snapshot
from pipestats.store import Contents, Store, assemble

__all__ = ["gather"]


class _Rank(NamedTuple):
    rank: int
    store: tuple[str, str] | None  # host and directory
    pids: tuple[int, ...]  # its own, and its fork server's


def gather(aggregator: Aggregators = None, *, root: str | None = None, group: Any = None) -> Report:
    """The report on all ranks, in which `straggler` names a rank that holds the others up.

    It is a collective: every rank of `group` (by default, of the job) calls it, and gets the same
    report. Outside a distributed job it is `pipestats.report()`.
    """
    source, dist = readable(aggregator), ranks.distributed()
    if dist is None:
        return report(aggregator=source, root=root)
    if dist.get_rank(group) < 0:
        raise ValueError(f"group must hold this rank ({dist.get_rank()})")

    def everyones(value: object) -> list[Any]:
        values = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group)
        return values

    me = _describe(dist.get_rank(), store_behind(source))
    sharers = [other for other in everyones(me) if me.store and other.store == me.store]
    parts = everyones(_share(source, me, sharers))
    return report(Snapshot.merged(parts), root=root)


def _describe(rank: int, store: Store | None) -> _Rank:
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    pids = os.getpid(), getattr(server, "_forkserver_pid", None) or os.getpid()
    return _Rank(rank, (socket.gethostname(), store.path) if store and store.path else None, pids)


def _share(source: StatsAggregator, me: _Rank, sharers: list[_Rank]) -> Snapshot:
    """This rank's part of the job's statistics. No two ranks' parts overlap."""
    store = store_behind(source)
    if store is None or len(sharers) < 2 or store.rank() is not None:
        return steady(source).snapshot().on_host(socket.gethostname(), me.rank)
    # Ranks that one program spawned have one store. A worker's file may pass to a successor, so
    # only the first rank reads those files. It assigns each to the rank of the worker's parent.
    owners = {pid: one.rank for one in sharers for pid in one.pids}
    files: dict[int | None, list[Contents]] = {}
    for file in store.read():
        rank = owners.get(file.process.get("pid", 0))
        if rank == me.rank or (rank is None and me == sharers[0]):
            rank = owners.get(file.process.get("parent", 0)) if rank is None else rank
            files.setdefault(rank, []).append(file)
    hosts = {rank: "launcher" if rank is None else socket.gethostname() for rank in files}
    return Snapshot.merged([assemble(files[n], None).on_host(hosts[n], n) for n in files])
