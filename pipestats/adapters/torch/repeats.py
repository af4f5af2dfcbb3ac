"""Gathers, as a fetcher reads its first passes, what would show duplicates or repeated draws."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipestats.adapters.torch import generators
from pipestats.clock import EPOCH, now
from pipestats.measure.fingerprint import fingerprint
from pipestats.stats.repeats import SKETCH_SIZE, Draws, Repeats, Sketch
from pipestats.store import this_thread
from pipestats.wrap.budget import SHARE
from pipestats.wrap.probe import Probe

_SURE_SAMPLES = 512  # A pass may always fingerprint so many, and for this long besides the budget.
_SURE_SECONDS = 0.03
_ORDERED = 8  # A sketch keeps the order of this many.
_COMPARED_WORKERS = 8
_FOLLOWED_BATCHES = 2


class _Hashes:
    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.first: list[int] = []
        self.limit = float("inf")
        self.changed = self.unreadable = False

    def add(self, element: Any) -> None:
        if self.unreadable or (value := fingerprint(element)) is None:
            self.unreadable = True
            return
        if len(self.first) < _ORDERED:
            self.first.append(value)
        if value <= self.limit:
            self.counts[value] += 1
            self.changed = True

    def least(self) -> list[tuple[int, int]]:
        least = sorted(self.counts.items())[:SKETCH_SIZE]
        if len(least) == SKETCH_SIZE:
            self.counts, self.limit = Counter(dict(least)), least[-1][0]
        self.changed = False
        return least


class Evidence:
    """One fetcher's, for one pass."""

    def __init__(self, dataset: Any, probe: Probe, rank: int | None, pass_id: int) -> None:
        data = sys.modules["torch.utils.data"]
        info = data.get_worker_info()
        self._dataset, self._probe = dataset, probe
        self._who = rank, info and info.id, pass_id
        self._is_stream = isinstance(dataset, data.IterableDataset)
        several = rank is not None or (self._is_stream and info and info.num_workers > 1)
        self._hashes = {"samples": _Hashes(), "inputs": _Hashes()} if several else {}
        # Ranks that shuffle a dataset differently still choose the same indices this way.
        sized = several and not self._is_stream and hasattr(dataset, "__len__")
        self._every = max(len(dataset) // _SURE_SAMPLES, 1) if sized else 1
        self._tapped: tuple[Any, Callable[..., Any]] | None = None
        self._start = self._batch_start = now()
        self._tap_seconds = self._first_seconds = 0.0
        self.seconds, self._samples, self._batches = 0.0, 0, 0
        self._follows = bool(info) and info.id < _COMPARED_WORKERS
        self._states: dict[int, list[generators.State]] = {}
        self._owned: list[generators.Owned] = []
        self._kept: list[generators.Owned] = []
        if self._follows:
            self._read_states()

    @property
    def is_done(self) -> bool:
        return not (self._hashes or self._follows)

    def before_batch(self, stages: Sequence[Any]) -> None:
        """Augmentation makes like samples differ, so the first transform's input counts too."""
        self._batch_start = now()
        if self._hashes and stages and not self._hashes["inputs"].unreadable:
            cursor = stages[0]._pipestats
            function = cursor.function

            def tap(*args: Any, **kwargs: Any) -> Any:
                self._add_input(args[0] if args else None)
                return function(*args, **kwargs)

            self._tapped, cursor.function = (cursor, function), tap

    def _add_input(self, element: Any) -> None:
        start, state = now(), this_thread()
        # A bare number or name may be a position within the worker's own shard.
        if self._hashes and not isinstance(element, int | float | str | None):
            if self._is_chosen(state.item and state.item.index):
                self._hashes["inputs"].add(element)
            self._tap_seconds += (seconds := now() - start)
            state.nested_seconds += seconds

    def _is_chosen(self, index: Any) -> bool:
        return self._every == 1 or (type(index) is int and index % self._every == 0)

    def after_batch(
        self, samples: list[Any], indices: list[Any] | None, tag_of: Callable[[Any], str]
    ) -> None:
        start = now()
        self._batches += 1
        if self._hashes:
            for sample, index in zip(samples, indices or [None] * len(samples), strict=True):
                if self._is_chosen(index):
                    self._hashes["samples"].add(sample)
                    self._samples += 1
            self._write(sketches=self._sketches())
        if self._follows:
            self._read_states()
            if self._batches == 1:
                self._first_seconds = start - self._batch_start
            if self._batches == _FOLLOWED_BATCHES or not self._owned:
                self._follows = False
                self._write(draws=tuple(self._draws(start - self._batch_start, tag_of)))
        self.seconds += now() - start
        allowed = _SURE_SECONDS + SHARE * (start - self._start)
        if self._samples > _SURE_SAMPLES and self.seconds > allowed and self._is_stream:
            self._hashes = {}

    def tapped_seconds(self) -> float:
        """The time that went into inputs since it was last asked."""
        seconds, self._tap_seconds = self._tap_seconds, 0.0
        self.seconds += seconds
        return seconds

    def untap(self) -> None:
        tapped, self._tapped = self._tapped, None
        if tapped:
            tapped[0].function = tapped[1]

    def _sketches(self) -> tuple[Sketch, ...]:
        found = []
        for source, hashes in self._hashes.items():
            if hashes.changed and not hashes.unreadable:
                values, counts = zip(*hashes.least(), strict=True)
                first = tuple(hashes.first) if self._is_stream else ()
                found.append(Sketch(*self._who, source, values, counts, first, self._is_stream))
        return tuple(found)

    def _write(self, **found: Any) -> None:
        for handle in self._probe.handles if any(found.values()) else ():
            handle.add(Repeats(**found, time=now() + EPOCH))

    def _read_states(self) -> None:
        """One that is made on first use is found after the first batch."""
        if self._batches < _FOLLOWED_BATCHES:
            self._kept += self._owned  # Their ids must not be reused.
            self._owned = generators.owned(self._dataset)
        for generator, _, _ in self._owned:
            self._states.setdefault(id(generator), []).append(generators.State(generator))

    def _draws(self, seconds: float, tag_of: Callable[[Any], str]) -> Iterator[Draws]:
        for generator, name, transform in self._owned:
            *before, first, second = self._states[id(generator)]
            # A stream's workers may shuffle its files alike on purpose, to share them out.
            if (transform is not None or not self._is_stream) and first.leads_to(second, seconds):
                unbroken = [one for one in before if one.leads_to(first, self._first_seconds)]
                states = tuple(one.hash for one in (*unbroken, first))
                yield Draws(*self._who, tag_of(transform), name, states)
