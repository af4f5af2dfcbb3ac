"""Gathers, as a fetcher reads its first passes, what would show duplicates or repeated draws."""

from __future__ import annotations

import numbers
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipestats.adapters.torch import generators
from pipestats.clock import EPOCH, now
from pipestats.measure.fingerprint import fingerprint
from pipestats.notices import pass_signal
from pipestats.stats.repeats import ORDERED, SKETCH_SIZE, Draws, Repeats, Sketch
from pipestats.store import this_thread
from pipestats.wrap.budget import SHARE
from pipestats.wrap.probe import Probe
from pipestats.wrap.wrapper import innermost

_SURE_SAMPLES = 512  # A pass may always look at so many, and for this long besides the budget.
_SURE_SECONDS = 0.05
_SURE_INDICES = (
    16_384  # Passing over a sample that isn't chosen is cheap, so more of them are sure.
)
_GROWTH = 1.1  # A sketch is written again once it has grown so much, since writing is slow.
_COMPARED_WORKERS = 8
_FOLLOWED_BATCHES = 2
_DISCARDS = 1.5  # A stream that transforms this many inputs for each sample may shard afterwards.
# A stream's workers may shuffle or mix its sources alike on purpose, to share them out.
_SHARES_OUT = re.compile("shuffl|shard|sampler|mixer|filter", re.IGNORECASE)


class _Hashes:
    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.first: list[int] = []
        self.limit = float("inf")
        self.added = self._written = 0
        self.unreadable = False

    def add(self, element: Any) -> None:
        if self.unreadable or (value := fingerprint(element)) is None:
            self.unreadable = True
            return
        self.added += 1
        if len(self.first) < ORDERED:
            self.first.append(value)
        if value <= self.limit:
            self.counts[value] += 1
            if len(self.counts) > 2 * SKETCH_SIZE:
                self._trim()

    def news(self) -> list[tuple[int, int]]:
        """The least hashes with their counts, if it is time to write them."""
        if self.unreadable or self.added < max(_GROWTH * self._written, ORDERED):
            return []
        self._written = self.added
        return self._trim()

    def _trim(self) -> list[tuple[int, int]]:
        least = sorted(self.counts.items())[:SKETCH_SIZE]
        if len(least) == SKETCH_SIZE:
            self.counts, self.limit = Counter(dict(least)), least[-1][0]
        return least


def _length(dataset: Any) -> int:
    try:
        return len(dataset)
    except Exception as error:
        pass_signal(error)
        return 0


class Evidence:
    """One fetcher's, for one pass."""

    def __init__(self, dataset: Any, probe: Probe, rank: int | None, pass_id: int) -> None:
        self._start = self._batch_start = now()
        data = sys.modules["torch.utils.data"]
        info = data.get_worker_info()
        if info and innermost(info.dataset) is not dataset:  # Its loader is inside another's.
            info = rank = None
        self._dataset, self._probe = dataset, probe
        self._who = rank, info and info.id, pass_id
        self._is_stream = isinstance(dataset, data.IterableDataset)
        self._has_peers = rank is not None or (self._is_stream and info and info.num_workers > 1)
        wanted = self._has_peers or (self._is_stream and hasattr(type(dataset), "set_epoch"))
        self._hashes = {"samples": _Hashes(), "inputs": _Hashes()} if wanted else {}
        self._resamples = bool(wanted and self._is_stream) and generators.resamples(dataset)
        # Ranks that shuffle a dataset differently still choose the same indices this way.
        self._every = _length(dataset) // _SURE_SAMPLES + 1 if wanted and not self._is_stream else 1
        self._tapped: tuple[Any, Callable[..., Any]] | None = None
        self._seconds = self._first_seconds = 0.0
        self._samples = self._inputs = self._batches = 0
        self._follows = bool(info) and info.id < _COMPARED_WORKERS
        self._states: dict[int, list[generators.State]] = {}
        self._owned: list[generators.Owned] = []
        self._kept: list[generators.Owned] = []
        if self._follows:
            self._read_states()
        self._uncounted = now() - self._start

    @property
    def is_done(self) -> bool:
        return not (self._hashes or self._follows)

    def before_batch(self, stages: Sequence[Any]) -> None:
        """Augmentation makes like samples differ, so the first transform's input counts too."""
        self._batch_start = now()
        if self._hashes and stages:
            cursor = stages[0]._pipestats
            function = cursor.function

            def tap(*args: Any, **kwargs: Any) -> Any:
                self._add_input(args[0] if args else kwargs or None)
                return function(*args, **kwargs)

            self._tapped, cursor.function = (cursor, function), tap

    def _add_input(self, element: Any) -> None:
        start, state = now(), this_thread()
        self._inputs += 1
        # A bare number or name may be a position within the worker's own shard.
        bare = issubclass(type(element), numbers.Number | str | None)
        inputs = self._hashes.get("inputs")
        if inputs and not bare and self._is_chosen(state.item and state.item.index):
            inputs.add(element)
        self._uncounted += (seconds := now() - start)
        state.nested_seconds += seconds

    def _is_chosen(self, index: Any) -> bool:
        return self._every == 1 or (isinstance(index, numbers.Integral) and not index % self._every)

    def after_batch(
        self, samples: list[Any], indices: list[Any] | None, tag_of: Callable[[Any], str]
    ) -> None:
        start = now()
        self._batches += 1
        for sample, index in zip(samples, indices or [None] * len(samples), strict=True):
            self._samples += 1
            if self._hashes and self._is_chosen(index):
                self._hashes["samples"].add(sample)
                if self._is_spent(start):  # One batch may be very large.
                    break
        self._write(sketches=tuple(self._sketches()))
        if self._follows:
            self._follow(start - self._batch_start, tag_of)
        if self._is_spent(start) or all(one.unreadable for one in self._hashes.values()):
            self._hashes = {}
        self._seconds += now() - start

    def _is_spent(self, start: float) -> bool:
        sure = min(_SURE_SAMPLES * self._every, _SURE_INDICES) if self._has_peers else ORDERED
        if self._samples <= sure:
            return False
        allowed = _SURE_SECONDS + SHARE * (start - self._start)
        return not self._has_peers or self._seconds + now() - start > allowed

    def tapped_seconds(self) -> float:
        """The time that it has taken outside `after_batch`, since it was last asked."""
        seconds, self._uncounted = self._uncounted, 0.0
        self._seconds += seconds
        return seconds

    def untap(self) -> None:
        tapped, self._tapped = self._tapped, None
        if tapped:
            tapped[0].function = tapped[1]

    def _sketches(self) -> Iterator[Sketch]:
        for source, hashes in self._hashes.items():
            # Otherwise the workers may share out what the transform makes of the same inputs.
            one_each = source == "samples" or self._inputs == self._samples or not self._is_stream
            if one_each and (least := hashes.news()):
                values, counts = zip(*least, strict=True)
                first = tuple(hashes.first) if self._is_stream else ()
                kind = self._is_stream, self._resamples
                yield Sketch(*self._who, source, values, counts, first, *kind)

    def _write(self, **found: Any) -> None:
        for handle in self._probe.handles if any(found.values()) else ():
            handle.add(Repeats(**found, time=now() + EPOCH))

    def _follow(self, seconds: float, tag_of: Callable[[Any], str]) -> None:
        self._read_states()
        if self._batches == 1:
            self._first_seconds = seconds
        if self._batches == _FOLLOWED_BATCHES or not self._owned:
            self._follows = False
            self._write(draws=tuple(self._draws(seconds, tag_of)))

    def _read_states(self) -> None:
        """One that is made on first use is found after the first batch."""
        if self._batches < _FOLLOWED_BATCHES:
            self._kept += self._owned  # Their ids must not be reused.
            self._owned = list(filter(self._is_for_samples, generators.owned(self._dataset)))
        for generator, _, _ in self._owned:
            self._states.setdefault(id(generator), []).append(generators.State(generator))

    def _is_for_samples(self, one: generators.Owned) -> bool:
        return not self._is_stream or bool(one.transforms and not _SHARES_OUT.search(one.name))

    def _draws(self, seconds: float, tag_of: Callable[[Any], str]) -> Iterator[Draws]:
        if self._is_stream and self._inputs >= _DISCARDS * self._samples:
            return
        searches = len(self._owned)
        for generator, name, transforms in self._owned:
            *before, first, second = self._states[id(generator)]
            if first.leads_to(second, seconds, searches):
                unbroken = [s for s in before if s.leads_to(first, self._first_seconds, searches)]
                states = tuple(one.hash for one in (*unbroken, first))
                yield Draws(*self._who, tag_of(transforms), name, states)
