"""Takes a stage's elements, and writes their fields' statistics through at intervals."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipestats.clock import EPOCH, now
from pipestats.measure.fields.flatten import flatten
from pipestats.measure.fields.values import SCALARS, Values, from_scalars, plain
from pipestats.measure.rule import key_step
from pipestats.process import after_fork
from pipestats.stats import Kind
from pipestats.stats.codec import AnyFloat
from pipestats.stats.fields import MOST_FIELDS, Fields
from pipestats.stats.incidents import Incident, Incidents, Sighting
from pipestats.stats.signs import Signs
from pipestats.stats.text import quoted
from pipestats.store import StageHandle, before_read, on_restart
from pipestats.wrap.fields import expect, tokens
from pipestats.wrap.fields.field import Field
from pipestats.wrap.fields.thinning import Thinning

if TYPE_CHECKING:
    from pipestats.wrap.probe import Probe

# A killed worker loses no more than this many elements, or those of this many seconds.
MOST_HELD, LONGEST_HELD = 4096, 1.0
_MOST_TEXT = 2**25  # Texts are held until they are written, so long ones are written sooner.
_MOST_COPIED = 2**23  # values, in all of a stage's fields
# Writing comes sooner while it has taken no more than these seconds and this share of the time.
# The share is small because each stage has its own.
_FREE_SECONDS, _WRITING_SHARE = 0.01, 0.002

_holding: set[Collector] = set()
_process = object()  # A forked child has another. Asking for the pid would be a system call.
_finalizing: set[int] = set()  # the processes that flush as they exit
_collectors: weakref.WeakKeyDictionary[Any, dict[object, Collector]] = weakref.WeakKeyDictionary()

Place = tuple[Any, Any, str, float]  # an element's index, key, worker and time


class Collector:
    """All of a process's threads share it, and so do the wrappers made anew for each pass."""

    @classmethod
    def of(cls, probe: Probe) -> Collector:
        if (collector := probe.collector) and collector._process is _process:
            return collector  # type: ignore[no-any-return]
        rules, exact = probe.options["expect"] or {}, probe.options["fields"] != "signs"
        known = _collectors.setdefault(probe.handles[0], {})
        key = exact, tuple(rules), tuple(map(id, probe.handles))
        found = probe.collector = known.get(key) or known.setdefault(key, cls(probe, exact))
        found._process, probe.thinning = _process, found.thinning
        return found

    def __init__(self, probe: Probe, exact: bool) -> None:
        self._handles = list(map(weakref.ref, probe.handles))
        self._tag, self._exact, self._process = probe.tag, exact, _process
        # Only a loader's labels and masks matter, and its large arrays lie in unmapped memory.
        self._samples = probe.kind != Kind.LOADER
        self.thinning = Thinning() if not exact and probe.kind == Kind.CALL else None
        self._lock = threading.RLock()
        self._fields: dict[str, Field] = {}
        self._expected: dict[str, AnyFloat] = {}
        self._began, self._writing, self._due = now(), 0.0, 0.0
        self._busy, self._most = False, MOST_HELD
        self._clear()

    def _clear(self) -> None:
        self._places: list[Place] = []
        # Flat records that have the same keys: the first one's number, and their values in turn.
        self._keys: list[Any] = []
        self._first_row, self._cells = 0, list[Any]()
        self._row_types: set[tuple[type, ...]] = set()
        self._has_rows = True  # After a record that isn't flat, the next ones aren't tried.
        self._incidents: list[tuple[str, str, str, int, str]] = []
        self._probe: Probe | None = None

    def add_row(self, record: dict[Any, Any], place: Place) -> bool:
        """A shortcut for a flat record like those just before it. False leaves it to `add`."""
        if not self._keys or self._process is not _process:  # A parent's lock may be held for good.
            return False
        row = [*record.values()]
        types = tuple(map(type, row))
        with self._lock:
            if self._busy:
                return False
            try:
                self._busy = True
                has_room = len(self._places) + 1 < self._most and place[3] < self._due
                if is_taken := has_room and types in self._row_types and [*record] == self._keys:
                    self._places.append(place)
                    self._cells += row
                return is_taken
            finally:
                self._busy = False

    def add(self, probe: Probe, element: Any, place: Place) -> tuple[int, bool]:
        """Returns how many of the user's predicates raised, and whether a scan would be clean."""
        rules, outcome = probe.options["expect"], (0, False)
        with self._lock:
            if self._busy:  # A predicate or a signal handler has come back to this stage.
                return outcome
            try:
                self._busy, number = True, len(self._places)
                if not number:
                    self._hold(probe)
                self._places.append(place)
                if self._has_rows and type(element) is dict and (row := self._row(element, rules)):
                    if (keys := list(element)) != self._keys:
                        self._take_rows()
                        self._keys, self._first_row = keys, number
                    self._row_types.add(tuple(map(type, row)))
                    self._cells += row
                else:
                    with np.errstate(all="ignore"):
                        found = flatten(element, pixels=self._exact)
                        outcome = self._add_fields(probe, number, found, rules or {})
            finally:
                self._busy = False
            if number + 1 >= self._most or place[3] >= self._due:
                self.flush()
        return outcome

    def _row(self, record: dict[Any, Any], rules: object) -> Collection[Any]:
        """Its values, if they are all scalars and no rule needs to see them."""
        row: Collection[Any] = record.values()
        if rules or not SCALARS.issuperset(map(type, row)):
            row = tuple(map(plain, row))
            self._has_rows = not rules and SCALARS.issuperset(map(type, row))
        return row if self._has_rows else ()

    def _hold(self, probe: Probe) -> None:
        self._probe = probe  # It keeps its store, so that what is held can be written.
        _holding.add(self)
        if os.getpid() not in _finalizing:  # Unlike atexit, this runs in workers too.
            from multiprocessing.util import Finalize

            _finalizing.add(os.getpid())
            Finalize(None, flush_all, exitpriority=0)

    def _field(self, path: str) -> Field | None:
        if path not in self._fields:
            if len(self._fields) >= MOST_FIELDS:
                assert self._probe
                self._probe.warn_once(
                    ("fields", self._tag),
                    f"pipestats: {quoted(self._tag)} has met the limit of {MOST_FIELDS:,} fields, "
                    "and further ones are left out. Are ids used as the keys of a dict?",
                )
                return None
            self._fields[path] = Field(self._exact, self._samples)
        return self._fields[path]

    def _add_fields(
        self, probe: Probe, number: int, found: dict[str, list[Any]], rules: Mapping[str, Any]
    ) -> tuple[int, bool]:
        if self._keys:
            self._take_rows()
        failures, whole, clean = 0, {}, True
        for path, rule in rules.items():
            allowed = getattr(rule, "max_null_share", None)
            self._expected[path] = AnyFloat(1.0 if allowed is None else float(allowed))
        for path, items in found.items():
            if (field := self._fields.get(path) or self._field(path)) is None:
                clean = False
                continue
            if len(items) == 1 and type(item := items[0]) in SCALARS:
                field.add_scalars((number,), items, (type(item),))
                missing = int(item is None or item != item)
                clean = clean and not missing and item not in (math.inf, -math.inf)
                if path not in rules:
                    continue
                values = _joined(items)
            else:
                values = whole[path] = item if len(items) == 1 else _joined(items)
                missing = field.add(number, values, _MOST_COPIED // len(self._fields))
                clean = clean and len(items) == 1 and field.all_finite
            if path in rules:
                field.tallies.update(values=values.count, missing=missing)
                if missing > self._expected[path] * values.count:
                    field.note("gaps", number)
                failures += self._check(probe, number, path, rules[path], values, items)
        for path, values in whole.items():
            is_named = path.endswith(tokens.ENDINGS)
            if is_named and (detail := tokens.note(path, values, self._fields[path], whole)):
                self._incidents.append(("ignored", "", path, number, detail))
        return failures, clean

    def _check(
        self, probe: Probe, number: int, path: str, rule: Any, values: Values, items: list[Any]
    ) -> bool:
        """Returns whether the user's predicate raised."""
        broken: list[tuple[str, str]] = []

        def ask() -> None:
            if not all(expect.holds(rule, value) for value in expect.arguments(items)):
                broken.append(("its predicate", ""))

        raised = False
        if isinstance(rule, expect.Expect):
            broken += expect.failures(rule, values)
        else:
            raised = not probe.guarded(f"the predicate for {quoted(path)}", ask)
            self._fields[path].tallies.update(asked=1, raised=int(raised))
        self._incidents += [("expectation", part, path, number, how) for part, how in broken[:1]]
        return raised

    def _take_rows(self) -> None:
        """Flat records are kept whole, and turned into columns together."""
        keys, cells, self._keys, self._cells = self._keys, self._cells, [], []
        kinds, self._row_types = zip(*self._row_types, strict=True), set()
        numbers = list(range(self._first_row, self._first_row + len(cells) // (len(keys) or 1)))
        for place, (key, types) in enumerate(zip(keys, kinds, strict=False)):
            if field := self._field(key_step(key).removeprefix(".")):
                field.add_scalars(numbers, cells[place :: len(keys)], types)

    def flush(self) -> None:
        with self._lock:
            if self._probe and not self._busy:
                start = now()
                try:
                    self._busy = True
                    with np.errstate(all="ignore"):
                        self._probe.guarded("measuring", self._write)
                finally:
                    self._clear()
                    _holding.discard(self)
                    self._busy, end = False, now()
                self._writing += end - start
                affordable = self._began + (self._writing - _FREE_SECONDS) / _WRITING_SHARE
                self._due = min(affordable, end + LONGEST_HELD)

    def _write(self) -> None:
        self._take_rows()
        places = self._places

        def place(number: int) -> Sighting:
            index, key, worker, moment = places[number]
            return Sighting(moment + EPOCH, worker, index, key)

        taken = {path: field.take(len(places), place) for path, field in self._fields.items()}
        text = sum(field.text_length for field in self._fields.values())
        self._most = min(MOST_HELD, _MOST_TEXT * len(places) // (text + 1))
        incidents = [
            Incident(kind, cause, (replace(place(number), detail=detail),), path)
            for kind, cause, path, number, detail in self._incidents
        ]
        for path, field in self._fields.items():
            if jump := field.gaps.jump:
                field.gaps.jump = None
                incidents.append(Incident("nulls", "", (jump,), path))
        signs = {path: found[1] for path, found in taken.items()}
        for handle in filter(None, (reference() for reference in self._handles)):
            if self._exact:
                handle.add(Fields({path: found[0] for path, found in taken.items()}))
            handle.add(Signs(len(places), signs, dict(self._expected)))
            if incidents:
                handle.add(Incidents(tuple(incidents)))


def _joined(items: list[Any]) -> Values:
    """The values that one path has in an element, as one. Within a list they have no shape."""
    parts: list[Values] = [item for item in items if type(item) is Values]
    if scalars := [item for item in items if type(item) is not Values]:
        parts.append(
            replace(from_scalars(scalars), source=scalars[0] if len(items) == 1 else scalars)
        )
    if len(parts) == 1:
        return parts[0]
    numbers = [part.numbers.ravel() for part in parts if part.numbers is not None]
    return Values(
        "|".join(sorted({part.dtype for part in parts} - {"null"})),
        np.concatenate(numbers) if numbers else None,
        sum(part.nulls for part in parts),
        sum(part.others for part in parts),
        lengths=[length for part in parts for length in part.lengths],
        texts=[text for part in parts for text in part.texts],
    )


def flush_all() -> None:
    for collector in list(_holding):
        collector.flush()


@after_fork
def _forget() -> None:
    """What is held belongs to the parent, and one of its threads may have held a lock."""
    global _process
    _process = object()
    _holding.clear()
    _collectors.clear()


def _start_afresh(handles: list[StageHandle]) -> None:
    global _process
    _process = object()
    for handle in handles:
        _collectors.pop(handle, None)


before_read.append(flush_all)
on_restart.append(_start_afresh)
