"""Spark: what stages record in the executors' Python workers reaches the driver's aggregator.

Spark can't ask a Python worker anything, so each task ends by sending a reading in an accumulator.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import zlib
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from pipestats import notices
from pipestats.aggregators import Aggregators
from pipestats.aggregators.remote import collecting_stores
from pipestats.integrations import _engine
from pipestats.integrations._engine import EngineRelay, EngineSource, Readings, joined, stores
from pipestats.notices import private_api, warn
from pipestats.stats import Snapshot
from pipestats.store import Contents, Store

__all__ = ["collect"]

_VARIABLE = "PIPESTATS_SPARK"  # It tells workers how the default aggregator is collected.
_LOST = "its workers' statistics don't reach the driver"

_relays: dict[str, SparkRelay] = {}  # in a worker: those that it has joined, by token
_sent: dict[str, int] = {}  # a checksum of each file, as this worker last sent it


def collect(spark: Any, aggregator: Aggregators = None) -> None:
    """Make stages that run in the tasks of a `SparkSession` count in `aggregator`, here.

    Call it before building the DataFrames or RDDs that run stages.
    """
    given = collecting_stores(aggregator)
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        raise RuntimeError("collect() needs accumulators, which Spark Connect doesn't have")
    context = getattr(spark, "sparkContext", spark)
    kind: Any = getattr(sys.modules.get("pyspark"), "SparkContext", ())
    if not isinstance(context, kind):
        raise TypeError(f"spark must be a SparkSession, not {type(spark).__name__}")
    with private_api("Spark", _LOST):
        if context._jsc is None:
            raise RuntimeError("collect() needs a session that has not been stopped")
        for store in _Executors.lacking(given, context):
            _Executors(context, store).attach(store)


class _Executors(EngineSource):
    """It is also the accumulator's `AccumulatorParam`."""

    engine = "Spark"

    def __init__(self, context: Any, store: Store) -> None:
        super().__init__(store)
        self._context = context
        self._warnings: deque[str] = deque(maxlen=notices.latest.maxlen)
        number = context.accumulator(None, self).aid
        self.relay = SparkRelay(self._token, self._default, number)
        if self._default:
            context.environment[_VARIABLE] = f"{self._token} {number}"

    def serves(self, handle: object) -> bool:
        return self._context is handle

    def addInPlace(self, _: None, sent: tuple[Readings, list[str]]) -> None:
        self.receive(sent[0])
        self._warnings.extend(sent[1])

    def read(self) -> Snapshot:
        with contextlib.suppress(IndexError):  # Two threads may read at once.
            while self._warnings:
                self._say(f"in a Spark worker: {self._warnings.popleft()}")
        # Spark kills the workers of tasks that a `limit` makes needless, so a death means nothing.
        whole = Snapshot.merged(list(self.received().values()))
        return replace(whole, in_flight=(), live_workers=0)


@dataclass(frozen=True)
class SparkRelay(EngineRelay):
    accumulator: int

    def __call__(self) -> Store | None:
        if self.token not in stores and _in_task():
            with _engine.harmless("Spark"), private_api("Spark", _LOST):
                _send_after_each_task()
                _relays[self.token] = self
                # An executor's workers share this directory, and Spark removes it in the end.
                folder = os.environ["SPARK_LOCAL_DIRS"].split(",")[0]
                self.join(os.path.join(folder, f"pipestats-{self.token}"), socket.gethostname())
        return stores.get(self.token)


def _in_task() -> bool:
    module = sys.modules.get("pyspark.taskcontext")
    return bool(module and module.TaskContext.get())


def join() -> None:
    """Called as the default store is made: in a worker, move it if the driver collects."""
    if _in_task() and not any(relay.default for relay in _relays.values()):
        token, _, number = os.environ.get(_VARIABLE, "").partition(" ")
        if number.isdecimal():
            SparkRelay(token, True, int(number))()
        else:
            warn(_engine.not_collected("Spark", "spark"))


@functools.cache
def _send_after_each_task() -> None:
    """Spark forgets a task's accumulators, but a module's stage lives on into the next task."""
    # Where Spark starts workers without its daemon, the module is the main one.
    worker: Any = sys.modules.get("pyspark.worker") or sys.modules["__main__"]
    send, accumulator = worker.send_accumulator_updates, sys.modules["pyspark"].Accumulator

    def send_with_readings(*arguments: Any) -> Any:
        with _engine.harmless("Spark"):
            for token, host in joined.items():
                if token in _relays:
                    said = [one.removeprefix("pipestats: ") for one in notices.latest]
                    notices.latest.clear()
                    sent = host.readings(_is_mine_to_send), said
                    accumulator(_relays[token].accumulator, sent, None)  # This lists it.
        return send(*arguments)

    worker.send_accumulator_updates = send_with_readings


def _is_mine_to_send(file: Contents) -> bool:
    """A task that fails sends nothing, and its worker ends. So the others send that one's file."""
    if file.alive and os.getpid() not in (file.process.get("pid"), file.process.get("parent")):
        return False
    before, _sent[file.token] = _sent.get(file.token), zlib.crc32(file.data)
    return before != _sent[file.token]
