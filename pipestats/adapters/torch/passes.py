"""Follows a DataLoader's passes in its own process: each batch's samples, and their order."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipestats.adapters.torch import around, clean
from pipestats.adapters.torch.batches import is_subset
from pipestats.adapters.torch.orders import graph_nodes, order_of
from pipestats.callers import frames, module_of
from pipestats.clock import EPOCH, now
from pipestats.notices import private_api
from pipestats.process import rank
from pipestats.stats.incidents import Batch
from pipestats.stats.repeats import CHECKED_PASSES, Repeats
from pipestats.store import this_thread
from pipestats.wrap import loop
from pipestats.wrap.probe import Probe, plain_index
from pipestats.wrap.wrapper import innermost, is_wrapper

_EPOCH_BATCHES = 16  # A pass that gives so many batches, or ends, is no mere look at one.
_UNKNOWN = "the samples of the loop's last batch aren't known"

_UNNAMED = Batch("", 0, ())

# These are modules and functions. Lightning reads ahead only where the length isn't known.
_READ_AHEAD = (("accelerate.data_loader", "__iter__"), ("loops.fetchers", "__iter__"))
_DISPATCHES = ("accelerate.data_loader", "_fetch_batches")  # It cuts batches up among the ranks.
_ACCUMULATES = ("transformers.trainer", "get_batch_samples")

Fill = Callable[[Batch], Batch | None]  # It gives a batch its samples, if they are known.

_told: weakref.WeakSet[Any] = weakref.WeakSet()  # the samplers whose `set_epoch` was called


def intercept(replace: Callable[[Any, str, Any], None] = setattr) -> None:
    """An iterator asks its sampler before anyone else has it, so its class has to take note."""
    if (module := sys.modules.get("torch.utils.data.dataloader")) is None:
        return
    with private_api("DataLoader", _UNKNOWN):
        cls = module._BaseDataLoaderIter
        if hasattr(cls.__init__, "_pipestats"):
            return
        samplers = importlib.import_module("torch.utils.data.distributed")
        begin, next_index, sampler = cls.__init__, cls._next_index, samplers.DistributedSampler
        set_epoch, reset = sampler.set_epoch, cls._reset

        @functools.wraps(begin)
        def initialize(self: Any, loader: Any) -> None:
            staged = getattr(type(loader.dataset), "_pipestats_style", None) and loader.dataset
            fetch = None
            if staged is not None and hasattr(staged._pipestats, "begin_pass"):
                staged._pipestats.begin_pass(rank())
                fetch = staged._pipestats.probe
                if not isinstance(innermost(staged), module.IterableDataset):
                    self._pipestats_sampler = around.Sampler(fetch, self, next_index)
            start_sampler(self, lambda: begin(self, loader))
            if fetch and vars(self).get("_pin_memory"):
                self._pipestats_pin = around.Pin(fetch)
            ahead = (getattr(loader, "prefetch_factor", None) or 1) * (self._num_workers or 1)
            self._pipestats_asked = deque(maxlen=4 * ahead)  # Some may be overtaken.

        @functools.wraps(reset)
        def begin_again(self: Any, /, *args: Any, **kwargs: Any) -> None:
            start_sampler(self, lambda: reset(self, *args, **kwargs))

        def start_sampler(self: Any, start: Callable[[], None]) -> None:
            stage = vars(self).get("_pipestats_sampler")
            stage.begin_pass(start) if stage else start()

        @functools.wraps(next_index)
        def ask_sampler(self: Any) -> Any:
            get = vars(self).get
            stage = get("_pipestats_sampler")
            indices = stage.next() if stage else next_index(self)
            if pin := get("_pipestats_pin"):
                pin.expect_batch(self)
            if (asked := get("_pipestats_asked")) is not None:
                if (task := get("_send_idx")) == 0:  # Its workers begin another pass.
                    asked.clear()
                # A sampler may fill the same list again.
                asked.append((task, indices.copy() if type(indices) is list else indices))
            return indices

        @functools.wraps(set_epoch)
        def tell(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(TypeError):  # It may have no hash.
                _told.add(self)
            return set_epoch(self, *args, **kwargs)

        initialize._pipestats = True  # type: ignore[attr-defined]
        replace(cls, "__init__", initialize)
        replace(cls, "_reset", begin_again)
        replace(cls, "_next_index", ask_sampler)
        replace(sampler, "set_epoch", tell)


def follower(iterator: Any, probe: Probe) -> Follower | _Echo | None:
    if "_pipestats_asked" not in getattr(iterator, "__dict__", ()) or not probe.handles:
        return None
    if is_wrapper(iterator):
        inner = getattr(iterator._pipestats, "follower", None)
        return inner and _Echo(inner.first if type(inner) is _Echo else inner, probe)
    with private_api("DataLoader", _UNKNOWN):
        return Follower(iterator, probe)
    return None


class _Echo:
    """A second wrapper around one iterator repeats what the first one's follower has found."""

    def __init__(self, first: Follower, probe: Probe) -> None:
        self.first, self._received = first, loop.received(probe)

    def batch(self, rows: int) -> None:
        self.first.hand_over(self._received)

    def stopped(self, ended: bool) -> None:
        if ended:
            self.first.hand_over(self._received)


class Follower:
    """It is told of each batch of one pass, as the loop is about to get it."""

    def __init__(self, iterator: Any, probe: Probe) -> None:
        self._iterator, self._probe, self._received = iterator, probe, loop.received(probe)
        self._asked, self._tasks = iterator._pipestats_asked, vars(iterator).get("_task_info")
        dataset = innermost(iterator._dataset)
        self._is_stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
        self._splits, self._batched = splits_of(dataset), iterator._auto_collation
        in_order = vars(iterator).get("_in_order", True)
        self._lost = self._is_stream and bool(iterator._num_yielded or not in_order)
        self._ahead: bool | None = None  # whether a framework holds each batch back for a step
        self._in_groups = False
        self._held: Fill | None = None
        self._due: Fill | None = None  # the batch that the loop gets from this call
        self._workers: dict[int, int] = {}  # by task
        self._positions: dict[int | None, int] = {}  # by worker
        self._first: list[Any] | None = []  # the indices of the first batches
        self._nodes = graph_nodes()
        self._note_workers()
        probe.is_known_clean = clean.known_clean(iterator)

    def batch(self, rows: int) -> None:
        if self._ahead is None:
            self._meet_reader()
        self._due = self._stream_batch(rows) if self._is_stream else self._indexed_batch()
        if self._ahead:
            self._due, self._held = self._held, self._due
        self.hand_over(self._received)
        if self._first is not None and len(self._first) == _EPOCH_BATCHES:
            self._note_order()

    def stopped(self, ended: bool) -> None:
        """The iterator gave no batch: its pass has `ended`, or it raised."""
        if not ended:
            failed = None if self._is_stream else self._indexed_batch()(_UNNAMED)
            this_thread().failed_batch = failed or _UNNAMED
            return
        self._due, self._held = self._held, None
        self.hand_over(self._received)
        if self._first:
            self._note_order()

    def hand_over(self, received: loop.Received) -> None:
        if self._due is not None:
            received.in_groups = self._in_groups
            fill = (lambda _: None) if self._lost else self._due
            received.add(fill, sys.modules["torch"].is_grad_enabled())

    def _meet_reader(self) -> None:
        """What asks for a pass's first batch tells how the batches reach the loop."""
        self._ahead = False
        for frame in frames():
            module = module_of(frame).removeprefix("lightning.pytorch.")
            caller = module.removeprefix("pytorch_lightning."), frame.f_code.co_name
            self._ahead |= caller in _READ_AHEAD
            self._lost |= caller == _DISPATCHES or (self._ahead and self._is_stream)
            if caller == _ACCUMULATES:
                self._in_groups = frame.f_locals.get("num_batches") != 1

    def _indexed_batch(self) -> Fill:
        asked, tasks = self._asked, self._tasks
        # Whichever task has left the iterator's table is the one whose batch came.
        done = [e for e in asked if e[0] not in tasks] if tasks is not None else list(asked)[-1:]
        for entry in done:
            asked.remove(entry) if tasks is not None else asked.clear()
        indices = done[0][1] if len(done) == 1 else None
        if self._first is not None:
            self._first.append(indices)
        return functools.partial(indexed, self._splits, indices, self._batched)

    def _stream_batch(self, rows: int) -> Fill:
        if self._first is not None:
            self._first.append(None)
        number = None if self._tasks is None else self._workers.get(self._iterator._rcvd_idx - 1)
        if self._lost or (number is None and self._tasks is not None):
            return lambda _: None
        self._note_workers()
        start = self._positions.get(number, 0)
        self._positions[number] = start + rows
        worker = this_thread().worker if number is None else f"worker {number}"
        return lambda b: replace(b, indices=tuple(range(start, start + rows)), stream_of=worker)

    def _note_workers(self) -> None:
        if self._is_stream and self._tasks is not None:
            self._workers = {task: entry[0] for task, entry in self._tasks.items()}

    def _note_order(self) -> None:
        first, self._first = self._first or [], None
        if self._received.epochs >= CHECKED_PASSES or not sys.modules["torch"].is_grad_enabled():
            return
        self._received.epochs += 1
        batches = [indexed([], one, self._batched, _UNNAMED) for one in first]
        indices = [index for one in batches if one for index in one.indices]
        with private_api("DataLoader", "its epochs aren't compared"):
            order = order_of(self._iterator, rank(), self._received.epochs, indices, _told)
            order = replace(order, trains=graph_nodes() > self._nodes)
            for handle in self._probe.handles:
                handle.add(Repeats(orders=(order,), time=now() + EPOCH))


def splits_of(dataset: Any) -> list[Any]:
    """The indices of each Subset around the whole dataset, the outermost first."""
    splits = []
    while is_subset(dataset):
        splits.append(dataset.indices)
        dataset = innermost(dataset.dataset)
    return splits


def indexed(splits: list[Any], asked: Any, batched: bool, batch: Batch) -> Batch | None:
    """The batch with its indices in the whole dataset, rather than in a split of it."""
    many = type(asked) in (list, tuple, range) or getattr(asked, "ndim", 0) == 1
    if asked is None or (batched and not many):
        return None
    indices = asked if many and (batched or type(asked) is not tuple) else [asked]
    try:
        for split in splits:
            indices = [split[index] for index in indices]
    except (LookupError, TypeError):  # The batch may have failed for this very reason.
        return None
    plain = tuple(index if type(index) is int else plain_index(index) for index in indices)
    return None if None in plain else replace(batch, indices=plain)
