"""Reads a staged dataset's batches: it stages the transforms once for each, and sees the samples.

A DataLoader reads a batch through a *fetcher*, in its own process or in a worker. Other datasets'
fetchers stay as torch makes them.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from pipestats.adapters.torch import clean, collating
from pipestats.adapters.torch.passes import indexed, splits_of
from pipestats.adapters.torch.repeats import Evidence
from pipestats.clock import now
from pipestats.notices import private_api
from pipestats.process import loader_worker
from pipestats.stats.incidents import Batch
from pipestats.stats.repeats import CHECKED_PASSES
from pipestats.store import this_thread
from pipestats.wrap import resources
from pipestats.wrap.fields import flush_all
from pipestats.wrap.items import read_each
from pipestats.wrap.keys import key_finder, key_in
from pipestats.wrap.open_item import BULK, Item
from pipestats.wrap.wrapper import innermost

_USUAL_SAMPLES = 4  # So many of the first batch show what a sample is usually like.


def intercept(replace: Callable[[Any, str, Any], None] = setattr) -> None:
    if (module := sys.modules.get("torch.utils.data.dataloader")) is None:
        return
    with private_api("DataLoader", "measuring its transforms costs more"):
        kinds = module._DatasetKind
        if not hasattr(kinds.create_fetcher, "_pipestats"):
            replace(kinds, "create_fetcher", staticmethod(_creator(kinds.create_fetcher)))


def _creator(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_fetcher(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        staged: Any = dataset._pipestats if hasattr(type(dataset), "_pipestats_style") else None
        if not hasattr(staged, "begin_pass"):
            return create(kind, dataset, *args, **kwargs)
        if loader_worker() is not None:
            _freeze_once(os.getpid())
            resources.warming(True)
        batches = _Batches(staged)  # It comes first, since a stream's `__iter__` may draw numbers.
        fetcher = create(kind, dataset, *args, **kwargs)
        batches.take_over(fetcher)
        return fetcher

    create_fetcher._pipestats = True  # type: ignore[attr-defined]
    return create_fetcher


@functools.cache
def _freeze_once(pid: int) -> None:
    """Our allocations could set off a full collection, which would read all that is inherited."""
    gc.freeze()


@functools.cache
def _subclass(cls: Any) -> type:
    def fetch(self: Any, indices: Any) -> Any:
        batches = self._pipestats
        return batches.staged.transforms.call(batches.fetch, self, cls.fetch, indices)

    return type(cls.__name__, (cls,), {"fetch": fetch})


class _Batches:
    """One fetcher's state. It doesn't refer to the fetcher, which can thus be freed at once."""

    def __init__(self, staged: Any) -> None:
        self.staged, self._dataset = staged, innermost(staged.target)
        self._indices: Any = None
        self._in_worker = loader_worker() is not None
        self._position = 0  # of the next sample in this worker's pass
        self._usual: list[collating.Layout] | None = None
        self._collated: list[collating.Layout] | None = None  # It is `_usual` once a batch passes.
        self._evidence: Evidence | None = None
        staged.probe.guarded("measuring", self._begin, *staged.next_pass())

    def _begin(self, rank: int | None, iterator: int, repeat: int) -> None:
        if iterator + repeat < CHECKED_PASSES:
            pass_id = iterator * CHECKED_PASSES + repeat
            self._evidence = Evidence(self._dataset, self.staged.probe, rank, pass_id)

    def take_over(self, fetcher: Any) -> None:
        with private_api("DataLoader", "no sample is named for a failure"):
            self._is_stream, self._batched = (
                hasattr(fetcher, "dataset_iter"),
                fetcher.auto_collation,
            )
            cls: type = type(fetcher)
            self._by_index = cls.__name__ == "_MapDatasetFetcher" and self._batched
            self._collate, fetcher.collate_fn = fetcher.collate_fn, self._see_and_collate
            self._marker = clean.Marker(self.staged.probe, self._collate)
            fetcher._pipestats, fetcher.__class__ = self, _subclass(cls)
            # The transforms are staged for the whole batch, so its reads need only be watched.
            if self._is_stream and hasattr(type(fetcher.dataset_iter), "_pipestats_style"):
                fetcher.dataset = self.staged.watched
                fetcher.dataset_iter = fetcher.dataset_iter._pipestats.watched

    def fetch(self, fetcher: Any, original: Callable[[Any, Any], Any], indices: Any) -> Any:
        self._indices = indices
        if evidence := self._evidence:
            evidence.before_batch(self.staged.transforms.stages)
        try:
            if self._by_index and not getattr(self._dataset, "__getitems__", None):
                return fetcher.collate_fn(read_each(self.staged.watched, indices))
            return original(fetcher, indices)
        finally:
            if evidence:
                evidence.untap()
            self._marker.collated()
            if self._in_worker:  # It may be stopped at any time from now on.
                flush_all()
                # Quick reads are sampled too rarely to follow a leak.
                resources.warming(False)
                if seconds := resources.sample(self.staged.probe):
                    self._measured(seconds)

    def _see_and_collate(self, data: Any) -> Any:
        samples = data if self._batched else [data]
        if type(samples) is not list:  # The dataset has collated them itself.
            return self._collate(data)
        first, self._position = self._position, self._position + len(samples)
        if self._evidence or self._usual is None:
            self.staged.probe.guarded("measuring", self._see, samples)
        state = this_thread()
        outer = state.item
        try:
            state.item = _Collating(self, samples.copy(), first)  # A collate_fn may sort them.
            batch = self._collate(data)
            self._collated = self._usual
        finally:
            state.item, self._usual = outer, self._collated  # A failed batch is not the usual.
        return batch

    def _see(self, samples: list[Any]) -> None:
        start, evidence, self._evidence = now(), self._evidence, None  # An error ends it.
        if self._usual is None:
            self._usual = []
            self._usual = list(map(collating.layout, samples[:_USUAL_SAMPLES]))
        tapped = evidence.tapped_seconds() if evidence else 0.0
        if evidence:
            evidence.after_batch(samples, self.indices(len(samples)), self.staged.tag_of)
            self._evidence = None if evidence.is_done else evidence
        seconds = now() - start
        this_thread().nested_seconds += seconds
        self._measured(seconds + tapped)

    def _measured(self, seconds: float) -> None:
        state, probe = this_thread(), self.staged.probe.items or self.staged.probe
        lanes = [
            a for h in probe.handles for (owner, _), a in list(h.lanes.items()) if owner is state
        ]
        for lane in lanes[-1:]:
            lane.measured(seconds)

    def indices(self, count: int) -> list[Any] | None:
        """The dataset's indices for the batch's samples, unless it has left some out."""
        indices = None if self._is_stream else self._indices if self._batched else [self._indices]
        return list(indices) if indices is not None and len(indices) == count else None

    def describe(self, samples: list[Any], first: int) -> dict[str, Any]:
        """What a `Sighting` says of a batch that failed to collate."""
        indices = self.indices(len(samples))
        if self._is_stream:
            positions = tuple(range(first, first + len(samples)))
            batch: Batch | None = Batch("", 0, positions, this_thread().worker)
        else:
            batch = indexed(splits_of(self._dataset), indices, True, Batch("", 0, ()))
        stacks = innermost(self._collate) is sys.modules["torch.utils.data"].default_collate
        odd = collating.odd_sample(samples, self._collated or [], stacks)
        place, field, detail = odd or (None, None, "")
        if place is None and len(samples) != 1:
            return {"index": None, "key": None, "field": field, "detail": detail, "batch": batch}
        place = place or 0
        item = Item(self.staged.probe, None, key_finder(self._dataset))
        key = (item.key(indices[place]) if indices else None) or key_in(samples[place])
        index = batch.indices[place] if batch else None
        return {"index": index, "key": key, "field": field, "detail": detail}


class _Collating(Item):
    """Stands for the open read while a batch is collated, so that an error there names a sample."""

    __slots__ = ("_arguments",)

    def __init__(self, batches: _Batches, samples: list[Any], first: int) -> None:
        super().__init__(batches.staged.probe, BULK)
        self._arguments = batches, samples, first

    def describe(self) -> dict[str, Any]:
        batches, samples, first = self._arguments
        return batches.describe(samples, first)
