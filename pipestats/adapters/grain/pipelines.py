"""Makes stages of Grain's datasets and iterators, in its threads and its worker processes too."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from pipestats import hooks
from pipestats.adapters.grain.names import operation_of, step_of
from pipestats.adapters.objects import Pipelines, Stage, Step
from pipestats.adapters.steps import known_version
from pipestats.aggregators import default_aggregator
from pipestats.clock import now
from pipestats.stats import Kind
from pipestats.stats.histogram import NANO
from pipestats.store import LaneWriter, ThreadState, this_thread, thread_local
from pipestats.wrap.call import Call
from pipestats.wrap.hot_path import measured_call
from pipestats.wrap.open_item import BULK
from pipestats.wrap.probe import Probe

_LARGEST_INDEX = 2**63 - 1


class _FilteredOut(BaseException):
    """A MapDataset gives None for what a filter has left out. Its stage then has no element."""


class _Items(Stage):
    """A MapDataset's stage. Many threads share it, so it holds no position."""

    __slots__ = ()

    def _call(self) -> Call:
        return Call(self.probe, thread_local.index)

    def call(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        thread_local.index = int(args[0])
        return super().call(function, args)

    def bulk(self, read: Callable[[], Any], indices: Any) -> Any:
        """One read of many elements, whose time is shared out evenly."""
        call = Call(self.probe, BULK)
        try:
            call.begin()
            elements = self.inner.bulk(read, indices) if type(self.inner) is _Items else read()
            pairs = zip(elements, indices, strict=False) if isinstance(elements, Collection) else ()
            if kept := [pair for pair in pairs if pair[0] is not None]:
                call.stop()
                call.produce_each(*zip(*kept, strict=True))
            else:
                call.abort(None)
            return elements
        except BaseException as error:
            call.abort(error)
            raise
        finally:
            call.close()

    def has_failed(
        self, error: BaseException, at: Any, lane: LaneWriter, state: ThreadState, *times: float
    ) -> bool:
        if type(error) is not _FilteredOut:
            return super().has_failed(error, at, lane, state, *times)
        start, _, nested = times  # This is as common as an element, so it has a short way too.
        seconds = now() - start
        lane.count("busy_ns", whole := int(seconds * NANO))
        lane.count("covered_ns", whole)
        lane.count("self_ns", max(whole - int((state.nested_seconds - nested) * NANO), 0))
        state.nested_seconds = nested + now() - start
        return True


class GrainPipelines(Pipelines):
    library, package, word, reads = "Grain", "grain", "grain", "__next__"

    def install(self, module: Any) -> None:
        self._datasets, self._iterators = module.MapDataset, module.DatasetIterator
        self._interleaves: dict[int, Step] = {}
        self._plumbing: set[int] = set()
        self.cover_all(self._datasets)
        self.cover_all(self._iterators)
        self._is_known = False
        with known_version(self.library):
            module = importlib.import_module("grain._src.python.dataset.transformations.interleave")
            name = "_add_prefetch_and_make_iterator"
            self.adapter.replace(module, name, self._opening(getattr(module, name)))
            self._is_known = True

    def cover(self, cls: type) -> None:
        if issubclass(cls, self._datasets):
            self.patch(cls, "__getitem__", self._indexing)
            # The base class's bulk read is a loop over `__getitem__`.
            if getattr(cls, "_getitems", None) is not getattr(self._datasets, "_getitems", None):
                self.patch(cls, "_getitems", self._bulk_reading)
        elif issubclass(cls, self._iterators):
            self.patch(cls, "__next__", self.reading)
            self.patch(cls, "start_prefetch", self._starting)

    def kind_of(self, target: Any) -> Kind:
        return Kind.ITEM if issubclass(type(target), self._datasets) else Kind.ITERATOR

    def step(self, target: Any) -> Step:
        step = step_of(target, self.kind_of(target))
        if id(target) in self._plumbing:
            step.name = None
        if operation_of(target) == "interleave":  # A pipeline of its own opens its datasets.
            parts = [opener := target._prefetch_ds_iter, opener._map_parent]
            parts += [target._datasets] if self.kind_of(target._datasets) == Kind.ITEM else []
            for part in parts:
                parts += getattr(part, "_parents", ())
                super().keep(Step(part, None), self.stages.get(id(part)), None)
        return step

    def identity(self, steps: list[Step]) -> Any:
        """Each pass has new iterators, so this is the last dataset."""
        for step in steps:
            if step.kind == Kind.ITEM:
                return step.target
            if step.name and operation_of(step.target) == "interleave":
                datasets = step.target._datasets
                return datasets[0] if type(datasets) is list and datasets else datasets
        return steps[0].target

    def keep(self, step: Step, stage: Any, caller: str | None) -> None:
        target, reader, key = step.target, step.reader, id(step.target)
        if step.kind == Kind.ITEM:
            # Pipelines may share a dataset, which then has a stage for each of its readers.
            stage = (self.stages.get(key) or {}) | {caller: stage}
            if reader and reader.kind == Kind.PREFETCH:
                stage[_IN_POOL] = stage[caller]
        super().keep(step, stage, caller)
        if step.kind == Kind.ITEM or not self._is_known:
            return
        if (operation := operation_of(target)) == "interleave" and step.tag:
            self._interleaves[key] = Step(None, step.name, kind=step.kind, tag=step.tag)
        elif operation == "process_prefetch" and caller:
            with known_version(self.library):
                self._follow(target, caller)

    def forget(self, key: int) -> None:
        super().forget(key)
        self._interleaves.pop(key, None)

    def _follow(self, iterator: Any, consumer: str) -> None:
        """Its process is spawned, and runs a function before it reads."""
        context = getattr(iterator._iter_parent, "_mp_context", None)
        options = {"aggregator": default_aggregator()} | self.adapter.options
        arguments = options, consumer, context and context.process_index, iterator._worker_init_fn
        iterator._worker_init_fn = functools.partial(_start_worker, *arguments)

    def _opening(self, original: Any) -> Any:
        """An interleave opens each of its datasets behind a queue, which is no step itself."""

        @functools.wraps(original)
        def begin(dataset: Any, interleave_iterator: Any, start_prefetch: bool, **rest: Any) -> Any:
            reader = self._interleaves.get(id(interleave_iterator()))
            if reader is None:
                return original(dataset, interleave_iterator, start_prefetch, **rest)
            iterator = original(dataset, interleave_iterator, False, **rest)
            self._plumbing.add(id(iterator))
            try:
                self.find(iterator, reader)
            finally:
                self._plumbing.remove(id(iterator))
            if start_prefetch:
                iterator.start_prefetch()
            return iterator

        return begin

    def _starting(self, original: Any, originals: Any) -> Any:
        def start_prefetch(iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(iterator) in originals and id(iterator) not in self.stages:
                self.find(iterator)
            return original(iterator, *args, **kwargs)

        return start_prefetch

    def _indexing(self, original: Any, originals: Any) -> Any:
        stages = self.stages

        def getitem(dataset: Any, index: Any) -> Any:
            is_single = type(index) is int or isinstance(index, np.integer)
            if not (is_single and 0 <= index < _LARGEST_INDEX):
                return original(dataset, index)
            if original is not originals.get(type(dataset)):
                return original(dataset, index)
            try:
                state = thread_local.state
                stage = stages[id(dataset)][state.context.tag or state.consumer]
            except (AttributeError, KeyError, TypeError):
                stage = _MISSING
            if stage is _MISSING:
                stage = self._stage_of(dataset)
            if stage is None:
                return original(dataset, index)
            try:
                return measured_call(stage, index)
            except _FilteredOut:
                return None

        return getitem

    def _bulk_reading(self, original: Any, originals: Any) -> Any:
        def getitems(dataset: Any, indices: Any) -> Any:
            stage = self._stage_of(dataset) if original is originals.get(type(dataset)) else None
            if stage is None or not isinstance(indices, Collection):
                return original(dataset, indices)
            # It may read its own elements one by one, and those must not count twice.
            self.stages[id(dataset)].setdefault((stage.inner or stage).probe.tag, None)
            return stage.bulk(lambda: original(dataset, indices), list(indices))

        return getitems

    def _stage_of(self, dataset: Any) -> Any:
        state, known = this_thread(), self.stages.get(id(dataset), {})
        caller = state.context.tag or state.consumer
        if known is None:
            return None
        if caller in self._ours and str(caller).endswith("/sampler"):  # It has datasets inside.
            self.keep(Step(dataset, None, kind=Kind.ITEM), None, caller)
            return None
        if caller is None and _IN_POOL in known and state.pool.startswith("grain-prefetch"):
            return known[_IN_POOL]
        if caller not in known:
            self.find(dataset)
        return self.stages[id(dataset)].get(caller)

    def stage(self, probe: Probe, function: Any, consumer: str | None) -> Stage:
        return (_Items if probe.kind == Kind.ITEM else Stage)(probe, function, consumer)

    def bound(self, kind: Kind, original: Any, target: Callable[[], Any]) -> Any:
        def read(index: int) -> Any:
            if (element := original(target(), index)) is None:
                raise _FilteredOut
            return element

        return read if kind == Kind.ITEM else super().bound(kind, original, target)

    def through(self, stage: Stage) -> Any:
        return functools.partial(measured_call, stage) if stage.keyed else super().through(stage)


_MISSING = object()
_IN_POOL = object()  # A new thread of a pool doesn't know yet which stage it works for.


def _start_worker(options: dict[str, Any], consumer: str, number: int | None, then: Any) -> None:
    adapter = next(one for one in hooks.adapters if one.modules == ("grain",))
    adapter.number = number
    importlib.import_module("grain")
    adapter.install(options)
    adapter.pipelines.work_for(consumer)
    if then is not None:
        then()
