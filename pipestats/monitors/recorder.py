"""What a run records in its aggregators, for reports, scrapes and other processes to see."""

from __future__ import annotations

import contextlib
import numbers
from typing import Any

import numpy as np

from pipestats.aggregators import Aggregators, InMemoryAggregator, resolve
from pipestats.clock import EPOCH, now
from pipestats.measure.registry import RULES
from pipestats.notices import check_name, disabled, pass_signal, warn
from pipestats.stats.history import Event, Events
from pipestats.stats.incidents import Batch
from pipestats.wrap import loop

MAX_VALUES = 200
_DEVICE_SECONDS = 1.0  # reading a value on an accelerator waits for it, so it is done seldom


def number(value: Any) -> float | None:
    """A logged value as a float, if it is one real number that this rank can read by itself."""
    try:
        if isinstance(value, numbers.Real):
            return float(value)
        value = RULES[type(value)].readable(value)
        if value is not None and all(length == 1 for length in value.shape):
            return float(value.item() if hasattr(type(value), "item") else value)
    except Exception as error:
        pass_signal(error)
    return None


class RunRecorder:
    def __init__(self, aggregator: Aggregators) -> None:
        given = [] if disabled() else resolve(aggregator)
        self._aggregators = [one for one in given if isinstance(one, InMemoryAggregator)]
        self._steps: dict[str, list[memoryview]] = {}
        self._values: dict[tuple[str, str], list[tuple[Any, memoryview]]] = {}
        self._device_reads: dict[tuple[str, str], float] = {}
        self._full = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer's callback may be copied after its run, and cells can't be."""
        return RunRecorder, (self._aggregators or None,)

    def _cells(self, *name: str) -> list[memoryview]:
        stores = {id(one._store): one._store for one in self._aggregators}
        return [store.cell(*name) for store in stores.values()]

    def step(self, mode: str) -> None:
        if mode not in self._steps:
            self._steps[mode] = self._cells("steps", mode)
        for cell in self._steps[mode]:
            cell[0] += 1

    def event(self, monitor: str, name: str, count: int) -> None:
        for cell in self._cells("event", monitor, name):
            cell[0] += count
        for store in {one._store for one in self._aggregators} if count else ():
            store.add(Events((Event(now() + EPOCH, monitor, name, count),)))

    def crash(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            loop.note_crash([one._store for one in self._aggregators], error)

    def loss(self, label: str, step: str, batch: Batch | None) -> None:
        stores = [one._store for one in self._aggregators]
        with contextlib.suppress(Exception):
            loop.note_loss(stores, "logged loss", label, step, batch, now())

    def root(self, tag: str) -> None:
        for one in self._aggregators:
            one._store.set_root(one._prefix + tag)

    def value(self, mode: str, name: str, value: Any) -> None:
        if type(value) is not float:
            value = number(value) if self._may_read(mode, name, value) else None
            if value is None:
                return
        cells = self._values.get((mode, name))
        for floats, words in self._new_value(mode, name) if cells is None else cells:
            floats[0] = value
            words[1] += 1

    def _may_read(self, mode: str, name: str, value: Any) -> bool:
        on_host = isinstance(value, numbers.Number | np.ndarray | np.generic)
        if on_host or getattr(value, "is_cpu", False) is True:
            return True
        if now() < self._device_reads.get((mode, name), 0.0):
            return False
        self._device_reads[mode, name] = now() + _DEVICE_SECONDS
        return True

    def _new_value(self, mode: str, name: str) -> list[tuple[Any, memoryview]]:
        if len(self._values) >= MAX_VALUES:
            if not self._full:
                self._full = True
                warn(f"pipestats exports {MAX_VALUES} logged names at most; monitors see all.")
            return []
        try:
            cells = self._cells("value", mode, check_name("name", name))
        except ValueError:  # no label could hold the name
            cells = []
        views = [(cell.cast("B").cast("d"), cell) for cell in cells]
        return self._values.setdefault((mode, name), views)
