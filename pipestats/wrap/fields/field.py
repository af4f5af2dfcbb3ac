"""What a collector holds of one field until it next writes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipestats.measure.blocks import Array, surely_finite
from pipestats.measure.fields import summary
from pipestats.measure.fields.values import Values, from_scalars
from pipestats.stats.codec import AnyFloat
from pipestats.stats.fields import FieldStats
from pipestats.stats.incidents import Sighting
from pipestats.stats.signs import MOST_FORMS, START, Extreme, FieldSigns, Form
from pipestats.wrap.fields.gaps import Gaps

_SMALL = 1024  # A larger array's magnitudes come from a sample.
_POOLED = 4096  # Columns and lists up to this size are summed up together.
_ENOUGH = 2**16  # So many copied values make the fixed cost of taking them small.
_LEAST_BULK = 16  # It takes this many values to tell an element's usual magnitude.
_BULK = 0.9  # That magnitude is this quantile of its values other than 0.
_BULK_SAMPLE = 128  # It is read from no more than so many of the sorted values.
_START_STEP = 8  # One in so many of the first numbers is kept, in sorted order.

Place = Callable[[int], Sighting]  # from an element's number among those held


class Field:
    """Elements go by their number among those that the collector holds, from 0."""

    def __init__(self, exact: bool, samples: bool) -> None:
        self._exact = exact  # Otherwise it gathers only signs,
        self._samples = samples  # and those of a large array's values from a sample, or not at all.
        self._known: dict[str, Sighting] = {}  # every form so far, with its first element
        self._previous: Any = None  # the latest number, to tell runs across elements
        self._latest: object = None  # the latest element's dtype, shape and number of values
        self._start: list[AnyFloat] = []  # the first numbers, or the first lengths
        self.gaps, self._salt = Gaps(), 0
        self.longest = 0  # of an attention mask's rows
        self.all_finite = False  # whether `add` last read every value, and each was a finite number
        self.text_length = 0  # of the scalars that `take` last took
        self._clear()

    def _clear(self) -> None:
        self.holders: list[int] = []  # the elements that have the field, in order
        self._scalars: list[Any] = []
        self._scalar_holders: list[int] = []
        self._kinds: set[type] = set()
        self._parts: list[FieldStats] = []
        self._forms: dict[str, list[int]] = {}  # the count and the first element
        self.tallies: Counter[str] = Counter()
        self._dtypes: Counter[str] = Counter()
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._ends: list[tuple[float, int]] = []  # candidates for the extremes
        self._missing: list[tuple[int, int, int]] = []  # an element, its values, the missing ones
        self._clear_waiting()

    def _clear_waiting(self) -> None:
        # By dtype, shape and number of values: the elements, and what is kept of each.
        self._held: dict[tuple[str, Any, int], list[tuple[int, Any]]] = {}
        self._sequence: list[Array] = []  # the held ones that have one axis or none, in order
        self._pool: dict[Any, list[Array]] = {}  # by dtype, the values that have no statistics yet
        self._lengths: list[int] = []  # of the lists among those
        self._waiting = 0

    def note(self, form: str, element: int, count: int = 1) -> None:
        entry = self._forms.setdefault(form, [0, element])
        entry[0], entry[1] = entry[0] + count, min(entry[1], element)

    def add_scalars(
        self, elements: Sequence[int], values: Sequence[Any], kinds: Sequence[type]
    ) -> None:
        """`kinds` has each type that is among the values, and no other."""
        self._kinds.update(kinds)
        self.holders += elements
        self._scalar_holders += elements
        self._scalars += values

    def add(self, element: int, values: Values, room: int) -> int:
        """Returns how many of the values are missing. It keeps copies of about `room` at most."""
        if self._waiting >= _ENOUGH or self._waiting >= room:
            self._take_waiting()
        self.holders.append(element)
        alike = values.dtype, values.shape, values.count
        is_steady, self._latest = alike == self._latest, alike
        if (kept := self._keep(values, is_steady)) is not None:
            self._held.setdefault(alike, []).append((element, kept))
            return 0
        self._note_shape(values.dtype, values.shape, element, 1)
        numbers = values.numbers
        ordered, missing, ends = self._read(values)
        self._missing.append((element, values.count, missing))
        self._take_sequence()
        self._note_start(values)
        if missing < values.count or values.shape is not None:  # An empty column has any type.
            self.note(f"type {values.dtype}", element)
        if ordered.size and numbers is not None:
            self._ends += (ends[0], element), (ends[1], element)
            self._note_magnitudes(element, ordered, max(-ends[0], ends[1]))
            if numbers.ndim <= 1:
                self._follow(numbers.ravel())
        return missing

    def _keep(self, values: Values, is_steady: bool) -> Any:
        """A copy, a digest, a sample or (), for values whose other work can wait. Otherwise None.

        That work is several times quicker for many like elements together than for each alone.
        """
        numbers, self.all_finite = values.numbers, True
        if numbers is None:
            has_signs_only = values.is_finite and not self._exact
            return () if has_signs_only else None
        if values.nulls or values.others or not numbers.size:
            return None
        if numbers.size <= _SMALL:
            return self._copy(numbers, values.lengths) if is_steady else None
        if numbers.ndim < 2:
            return None
        if self._exact and summary.is_large(numbers):
            return summary.digest(numbers) if numbers.dtype.kind == "f" else None
        if self._exact:
            return self._copy(numbers, values.lengths)
        self.all_finite = False
        if not self._samples:
            return ()
        sample = summary.sample_of(numbers)
        return sample if np.isfinite(sample).all() else None

    def _copy(self, numbers: Array, lengths: Any) -> Array | None:
        flat = numbers.flatten("K")
        if flat.dtype.kind == "f" and not surely_finite(flat):
            return None
        if numbers.ndim <= 1:
            self._sequence.append(flat)
        self._add_to_pool(flat, lengths)
        return flat

    def _add_to_pool(self, flat: Array, lengths: Any) -> None:
        self._waiting += flat.size + len(lengths)
        if self._exact:
            self._pool.setdefault(flat.dtype, []).append(flat)
            self._lengths.extend(lengths)

    def _take_waiting(self) -> None:
        self._take_sequence()
        self._take_held()
        parts = [Values("", np.concatenate(arrays)) for arrays in self._pool.values()]
        if self._lengths:
            parts.append(Values("", lengths=self._lengths))
        for values in parts:
            self._salt += 1
            self._parts.append(summary.summarize(values, self._salt)[0])
        self._clear_waiting()

    def _take_sequence(self) -> None:
        """They all have one type, since the first element with another is not held."""
        if self._sequence:
            numbers, self._sequence = np.concatenate(self._sequence), []
            self._note_start(Values("", numbers))
            self._follow(numbers)

    def _take_held(self) -> None:
        for (dtype, shape, count), held in self._held.items():
            elements, kept = zip(*held, strict=True)
            self._note_shape(dtype, shape, elements[0], len(held))
            self._missing += [(element, count, 0) for element in elements]
            if count or shape is not None:
                self.note(f"type {dtype}", elements[0], len(held))
            if type(kept[0]) is summary.Digest:
                self._salt += 1
                self._parts.append(summary.of_digests(kept, self._salt))
                samples, _, lows, highs, *_ = zip(*kept, strict=True)
                self._note_rows(elements, np.array(samples), np.array(lows), np.array(highs))
            elif len(kept[0]):
                rows = np.array(kept)
                ends = rows.min(1), rows.max(1)
                if count <= _SMALL:
                    rows = np.sort(rows)[:, :: count // _BULK_SAMPLE + 1]
                elif self._exact:
                    rows = rows[:, summary.sample_places(count)]
                self._note_rows(elements, rows, *ends)

    def _note_rows(self, elements: Sequence[int], rows: Array, lows: Array, highs: Array) -> None:
        """What `add` notes of one element's numbers, for a row of each of many."""
        for ends, at in (lows, lows.argmin()), (highs, highs.argmax()):
            self._ends.append((ends[at].item(), elements[int(at)]))
        if rows.dtype.kind != "b":
            self._note_powers("peak", np.maximum(-lows.astype(float), highs), elements)
        if rows.dtype.kind != "b" and rows.shape[1] >= _LEAST_BULK:
            sizes = np.abs(rows if rows.dtype.kind == "f" else rows.astype(np.float64))
            sizes.sort()
            used = np.count_nonzero(sizes, 1)
            places = sizes.shape[1] - used + (_BULK * (used - 1)).astype(int)
            usual = sizes[np.arange(len(rows)), np.minimum(places, sizes.shape[1] - 1)]
            self._note_powers("bulk", usual * (used >= _LEAST_BULK // 2), elements)

    def _note_powers(self, aspect: str, numbers: Array, elements: Any) -> None:
        """Note the power of two of each number but 0."""
        if (used := np.flatnonzero(numbers)).size:
            powers = np.frexp(numbers[used])[1]
            counts = np.bincount(powers - (least := int(powers.min())))
            for step in np.flatnonzero(counts).tolist():
                first = elements[used[(powers == least + step).argmax()]]
                self.note(f"{aspect} {least + step}", int(first), int(counts[step]))

    def _note_shape(self, dtype: str, shape: Any, element: int, count: int) -> None:
        self._dtypes[dtype] += count
        if shape is not None:
            self._shapes[shape] += count
            self.note(f"shape {'x'.join(map(str, shape))}", element, count)

    def _read(self, values: Values) -> tuple[Array, int, tuple[float, float]]:
        """The sorted finite numbers or a sample, how many values are missing, and the extremes."""
        numbers, missing, self.all_finite = values.numbers, values.nulls, False
        bare = not (values.nulls or values.others)
        is_small = numbers is not None and numbers.size <= (_POOLED if self._exact else _SMALL)
        if self._exact and not (bare and is_small):
            self._salt += 1
            stats, ordered = summary.summarize(values, self._salt)
            self._parts.append(stats)
            self.all_finite = values.is_finite or 0 < stats.finite == stats.count
            return ordered, stats.missing, (stats.lowest, stats.highest)
        if numbers is None:
            ordered = np.empty(0)
        elif not is_small:
            ordered = np.sort(summary.sample_of(numbers))
            ordered = ordered[np.isfinite(ordered)]
        else:
            ordered = np.sort(numbers, axis=None)
            self._add_to_pool(ordered, values.lengths)
            if ordered.size and not (math.isfinite(ordered[0]) and math.isfinite(ordered[-1])):
                missing += int(np.count_nonzero(np.isnan(ordered)))
                ordered = ordered[np.isfinite(ordered)]
            self.all_finite = ordered.size == values.count
        return ordered, missing, (ordered[0].item(), ordered[-1].item()) if ordered.size else (0, 0)

    def _note_start(self, values: Values) -> None:
        if self._exact and (room := START - len(self._start)):
            numbers = np.asarray(values.lengths) if values.numbers is None else values.numbers
            if numbers.ndim <= 1:
                self._start += numbers[np.isfinite(numbers)][:room].astype(float).tolist()

    def _note_magnitudes(self, element: int, ordered: Array, peak: float) -> None:
        if not peak or ordered.dtype.kind == "b":
            return
        self.note(f"peak {math.frexp(peak)[1]}", element)
        if len(ordered) >= _LEAST_BULK:
            sizes = np.abs(ordered[:: len(ordered) // _BULK_SAMPLE + 1], dtype=np.float64)
            sizes.sort()
            if (used := int(np.count_nonzero(sizes))) >= _LEAST_BULK // 2:
                usual = sizes[len(sizes) - used + int(_BULK * (used - 1))]
                self.note(f"bulk {math.frexp(usual)[1]}", element)

    def _follow(self, numbers: Array) -> None:
        """Count how often one number differs from the one before, and how often it is lower."""
        tallies, previous = self.tallies, self._previous
        first, self._previous = numbers[0].item(), numbers[-1].item()
        tallies["pairs"] += len(numbers) - (previous is None)
        if previous is not None:
            tallies["changes"] += first != previous
            tallies["descents"] += first < previous
        if len(numbers) > 1:
            tallies["changes"] += int(np.count_nonzero(numbers[1:] != numbers[:-1]))
            tallies["descents"] += int(np.count_nonzero(numbers[1:] < numbers[:-1]))

    def _take_scalars(self) -> None:
        items, holders, kinds = self._scalars, self._scalar_holders, self._kinds
        values = from_scalars(items, kinds)
        if self._exact:
            self._salt += 1
            self._parts.append(summary.summarize(values, self._salt)[0])
        self.text_length = int(np.sum(values.lengths))
        self._note_types(kinds, values)
        self._note_start(values)
        numbers, gaps = values.numbers, _nulls_in(items, values.nulls)
        if numbers is not None:
            others = (
                [n for n, x in enumerate(items) if type(x) in (str, bytes)] if values.others else []
            )
            places = np.arange(len(items))
            places = np.delete(places, gaps + others) if gaps or others else places
            first, last = holders[0], holders[-1]  # An element gives a field one scalar at most.
            in_a_row = last - first == len(holders) - 1
            self._take_numbers(numbers, places + first if in_a_row else np.array(holders)[places])
            if numbers.dtype.kind == "f":
                gaps = sorted(gaps + places[np.isnan(numbers)].tolist())
        # The values between two missing ones make one entry, which saves a step for each.
        for before, at in itertools.pairwise([-1, *gaps, len(items)]):
            if at > before + 1:
                self._missing.append((holders[before + 1], at - before - 1, 0))
            if at < len(items):
                self._missing.append((holders[at], 1, 1))

    def _note_types(self, kinds: set[type], values: Values) -> None:
        items, kinds = self._scalars, kinds - {type(None)}
        # pandas marks a gap with NaN in a column of any type, so a NaN tells no type.
        has_nan = float in kinds and values.numbers is not None and np.isnan(values.numbers).any()
        types = [type(x) if x == x else None for x in items] if has_nan or len(kinds) > 1 else None
        for kind in kinds:
            if count := types.count(kind) if types else len(items) - values.nulls:
                first = next(n for n, x in enumerate(items) if type(x) is kind and x == x)
                self._dtypes[kind.__name__] += count
                self.note(f"type {kind.__name__}", self._scalar_holders[first], count)

    def _take_numbers(self, numbers: Array, holders: Array) -> None:
        if numbers.dtype.kind == "f" and not (finite := np.isfinite(numbers)).all():
            numbers, holders = numbers[finite], holders[finite]
        if len(numbers):
            self._follow(numbers)
            for at in (numbers.argmin(), numbers.argmax()):
                self._ends.append((numbers[at].item(), int(holders[at])))
        if numbers.dtype.kind != "b":
            self._note_powers("peak", numbers, holders)

    def take(self, held: int, place: Place) -> tuple[FieldStats, FieldSigns]:
        """All that has come since the last call, from `held` elements."""
        try:
            self.text_length = 0
            self._take_waiting()
            if self._scalars:
                self._take_scalars()
            self._note_presence(held)
            self.gaps.add(sorted(self._missing), place)
            stats = FieldStats.merged(self._parts)
            return replace(
                stats, dtypes=dict(self._dtypes), shapes=dict(self._shapes)
            ), self._signs(held, place)
        finally:
            self._clear()

    def _note_presence(self, held: int) -> None:
        start = 0 if "present" in self._known or not self.holders else self.holders[0]
        if self.holders:
            self.note("present", self.holders[0], len(self.holders))
        if len(self.holders) < held - start:
            absent = set(range(start, held)).difference(self.holders)
            self.note("absent", min(absent), len(absent))

    def _signs(self, held: int, place: Place) -> FieldSigns:
        forms = {name: Form(0, held, first) for name, first in self._known.items()}
        for name, (count, first) in self._forms.items():
            if name in forms:
                forms[name] = Form(count, held, self._known[name])
            elif len(forms) < MOST_FORMS:
                forms[name] = Form(count, held - first, self._known.setdefault(name, place(first)))
        ends = []
        for sign in (1, -1) if self._ends else ():
            value, element = min(self._ends, key=lambda end: (sign * end[0], end[1]))
            ends.append(Extreme(AnyFloat(float(value)), place(element)))
        start = sorted(self._start) if len(self._start) == START else []
        tallies = {name: int(n) for name, n in self.tallies.items()}
        low, high = ends or (None, None)
        return FieldSigns(forms, tallies, low, high, tuple(start[_START_STEP // 2 :: _START_STEP]))


def _nulls_in(items: list[Any], count: int) -> list[int]:
    """The positions of the `count` items that are None."""
    found = [-1]
    for _ in range(count):
        found.append(items.index(None, found[-1] + 1))
    return found[1:]
