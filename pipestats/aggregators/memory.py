"""The aggregators that are backed by the store, and the default one."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any

from pipestats.aggregators.base import StatsAggregator
from pipestats.aggregators.recording import Delivery, write
from pipestats.clock import now
from pipestats.notices import check_integer, check_name
from pipestats.stats import Kind, Measurement, Snapshot
from pipestats.store import LaneWriter, Store, View, attach, default_store, this_thread

Aggregators = StatsAggregator | Sequence[StatsAggregator] | None
_INTEGER_FIELDS = [field.name for field in fields(Measurement) if field.type == "int"]


class InMemoryAggregator(StatsAggregator):
    """Counts from every thread and every worker process, exactly and with no set-up.

    With a `prefix`, tags read `prefix::tag`.
    """

    _view: View | None = None  # It is the part of the store that `snapshot` shows.

    def __init__(self, prefix: str = "") -> None:
        self._prefix = "" if prefix == "" else check_name("prefix", prefix) + "::"
        self._store = self._new_store()

    def _new_store(self) -> Store:
        return Store.shared()

    def record(self, measurement: Measurement) -> None:
        m = measurement
        for name in _INTEGER_FIELDS:
            check_integer(name, getattr(m, name), 0)
        if m.size_bytes is not None:
            check_integer("size_bytes", m.size_bytes, 0)
        if not (0 <= m.latency_seconds < 1e9 and 0 <= m.self_seconds < 1e9):
            raise ValueError("latency_seconds and self_seconds must be finite and not negative")
        if m.group is not None:
            check_name("group", m.group)
        call, end = this_thread().delivery, now()
        timing = call.timing if call and call.tag == m.tag else None
        # A wrapper's measurement keeps its place in the pipeline, unless its time was edited.
        if not timing or timing[1] - timing[0] != m.latency_seconds:
            inner = max(m.latency_seconds - m.self_seconds, 0.0)
            call, timing = None, (end - m.latency_seconds, end, inner, 0)
        write(self._lane(m.tag, m.scanned, call), m, *timing)

    def record_error(self, tag: str) -> None:
        call = this_thread().delivery
        self._lane(tag, False, call if call and call.tag == tag else None).count("errors", 1)

    def _lane(self, tag: str, scans: bool, call: Delivery | None) -> LaneWriter:
        kind = call.kind if call else Kind.CALL
        handle = self._store.handle(self._prefix, check_name("tag", tag), kind)
        if scans and not handle.scans:
            handle.declare(scans)
        return handle.lane(this_thread(), call.where) if call else handle.lane(this_thread())

    def snapshot(self) -> Snapshot:
        return self._store.snapshot(view=self._view)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "_view"}
        return {**own, "_store": self._store.address()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _store=attach(*state["_store"]))


class Accumulator(InMemoryAggregator):
    """The statistics of one process, kept without any file.

    Subclass it, or pass `record` and `snapshot` on to one, so that monitors can poll your own
    aggregator.
    """

    def _new_store(self) -> Store:
        return Store(None)


class _Default(InMemoryAggregator):
    def _new_store(self) -> Store:
        return default_store()


_default: dict[None, InMemoryAggregator] = {}


def default_aggregator() -> InMemoryAggregator:
    """The aggregator used where none is given, shared by a program and its worker processes."""
    return _default.get(None) or _default.setdefault(None, _Default())


def reset() -> None:
    """Start the default aggregator afresh, for `snapshot` and `report`.

    Exporters, and monitors that have begun, go on counting.
    """
    aggregator = default_aggregator()
    aggregator._view = aggregator._store.restart()
    aggregator._store.share(aggregator._view)


@contextlib.contextmanager
def fresh_default() -> Iterator[InMemoryAggregator]:
    """Another default aggregator, until the block ends. Earlier wrappers record into it too."""
    outer, inner = default_aggregator(), _Default()
    store = outer._store
    inner._view = store.restart()
    before = inner._view.hidden | inner._view.since.keys()
    _default[None] = inner
    try:
        yield inner
    finally:
        _default[None], taken = outer, inner.snapshot()
        taken = replace(taken, in_flight=tuple(call for call in taken.in_flight if call.dead))
        after, view = store.restart(), outer._view or View()
        # The outer one leaves out the block's files. Workers that the block started count from now.
        since = {key: one for key, one in after.since.items() if key not in before}
        outer._view = View(
            view.start, view.hidden | (after.hidden - before), {**view.since, **since}
        )
        inner._store, inner._view = Store.shared(), None
        inner._store.add_source(SimpleNamespace(read=lambda: taken), None)


def steady(
    aggregator: StatsAggregator, whole: bool = False, own_rank: bool = True
) -> StatsAggregator:
    """A twin of the aggregator that no later `reset` changes.

    With `whole`, it ignores earlier resets too. With `own_rank`, it leaves out a job's other ranks,
    which monitor and export themselves. Otherwise it has the whole job.
    """
    if not isinstance(aggregator, _Default):
        return aggregator
    twin = object.__new__(_Default)
    view = (None if whole else aggregator._view) or View()
    vars(twin).update(
        vars(aggregator), _view=replace(view, own_rank=own_rank, whole_job=not own_rank)
    )
    return twin


def outside(path: str) -> InMemoryAggregator:
    """An aggregator for reading another program's store."""
    aggregator = Accumulator()
    aggregator._store = Store(path)
    return aggregator


def resolve(aggregator: Aggregators) -> list[StatsAggregator]:
    """Turn an `aggregator=` argument into a list without repeats."""
    if aggregator is None:
        return [default_aggregator()]
    many = isinstance(aggregator, list | tuple) and not hasattr(aggregator, "record")
    given: list[Any] = list(aggregator) if many else [aggregator]  # type: ignore[arg-type]
    accepts = "aggregator must be a StatsAggregator or a non-empty list of them"
    if not given:
        raise ValueError(accepts)
    for one in given:
        if isinstance(one, type):
            raise TypeError(f"{accepts}, not the class {one.__name__} itself")
        if not callable(getattr(one, "record", None)):
            raise TypeError(f"{accepts}, not {type(one).__name__}")
    return list({id(one): one for one in given}.values())


def readable(aggregator: Aggregators) -> StatsAggregator:
    """The aggregator to read from: of a list, the first that has a `snapshot`."""
    for one in resolve(aggregator):
        method = getattr(one, "snapshot", None)
        if callable(method) and getattr(method, "__func__", None) is not StatsAggregator.snapshot:
            return one
    raise TypeError(
        "aggregator must have a snapshot() method, for instance by subclassing "
        "pipestats.Accumulator"
    )


def lane_of(aggregator: InMemoryAggregator, tag: str) -> LaneWriter:
    """This thread's lane in a stage, for code outside a wrapper that counts or adds a section."""
    return aggregator._lane(tag, False, None)


def poll(aggregator: StatsAggregator, tags: Collection[str]) -> Snapshot:
    """A snapshot that holds at least `tags`. A store gives it faster than a whole one."""
    store = store_behind(aggregator)
    return (
        store.snapshot(tags, getattr(aggregator, "_view", None)) if store else aggregator.snapshot()
    )


def store_behind(aggregator: StatsAggregator) -> Store | None:
    """The store, if it is all that the aggregator's `snapshot` reads."""
    plain = getattr(type(aggregator), "snapshot", None) is InMemoryAggregator.snapshot
    return aggregator._store if plain and isinstance(aggregator, InMemoryAggregator) else None


def snapshot(aggregator: Aggregators = None) -> Snapshot:
    """Everything recorded so far, by this process and its workers."""
    return readable(aggregator).snapshot()
