"""From the bytes of one store file to plain values."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipestats.clock import EPOCH, now
from pipestats.stats import GroupStats, InFlight, Kind, Lane, Role, StageStats, Worker
from pipestats.stats.counters import COUNTERS, summed
from pipestats.stats.sections import Section
from pipestats.stats.stage import RECENT
from pipestats.store import layout
from pipestats.store.layout import DamagedError, Name
from pipestats.store.totals import Totals

_WORDS = struct.Struct(f"{layout.WORDS}q")
_CELL = struct.Struct("4q")
_NO_NOTE, _NO_TOTALS = (0, b""), Totals()
NO_THREAD = ("", Role.OTHER, 0)  # A thread's note holds its name, its role and the kernel's id.


@dataclass(eq=False, repr=False)
class Contents:
    """What one file held when it was read."""

    length: int = 0
    alive: bool = False
    process: dict[str, Any] = field(default_factory=dict)
    stages: list[tuple[str, StageStats]] = field(default_factory=list)
    cells: dict[Name, tuple[int, ...]] = field(default_factory=dict)
    groups: list[tuple[int, str, str, GroupStats]] = field(default_factory=list)
    calls: list[InFlight] = field(default_factory=list)
    interrupted: list[InFlight] = field(default_factory=list)  # as they were at that moment
    root: tuple[float, str] | None = None
    counters: list[str] = field(default_factory=list)  # the name of each of a lane's words
    words: list[memoryview] = field(default_factory=list)  # of all lanes, read or not

    def total(self, *counters: str) -> int:
        """The sum over all lanes of counters that no ring holds. It needs no snapshot."""
        wanted = [word for word, name in enumerate(self.counters) if name in counters]
        return sum(words.cast("q")[word] for words in self.words for word in wanted)


def open_slots(name: Name, body: bytes | memoryview) -> Iterator[tuple[int, float, int]]:
    """The offset, start time and index of each call that a block shows in flight."""
    if name[0] in ("lane", "slots"):
        at = layout.SLOT_AT if name[0] == "lane" else 0
        for began, index in layout.SLOT.iter_unpack(body[at:]):
            if began:
                yield at, began, index
            at += layout.SLOT.size


class Parser:
    """Reads one file again and again, and redoes only the lanes that changed."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._names: dict[bytes, Name] = {}
        self._lanes: dict[Name, tuple[object, StageStats]] = {}
        self._values: dict[Name, tuple[bytes, Any]] = {}

    def parse(self, data: bytes, alive: bool, tags: Collection[str] | None) -> Contents:
        """Where `tags` is given, other stages' lanes are left out."""
        try:
            return self._parse(data, alive, tags)
        except DamagedError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, struct.error) as error:
            raise DamagedError("a block holds impossible values") from error

    def _parse(self, data: bytes, alive: bool, tags: Collection[str] | None) -> Contents:
        contents = Contents(len(data), alive)
        view, timed = memoryview(data), []
        rings: dict[Name, list[tuple[int, memoryview]]] = {}
        notes: dict[Name, tuple[int, bytes]] = {}
        for name, start, end in layout.blocks(data, self._names):
            if name[0] == "note":
                note = layout.read_note(view, start, end)
                notes[name[2:]] = max(note, notes.get(name[2:], _NO_NOTE))
            elif name[0] == "cell":
                words = _CELL.unpack_from(data, start)
                if name[1] != "value" and min(words) < 0:
                    raise DamagedError("a count is negative")
                if name[1] == "group":
                    contents.groups.append((words[3], name[2], name[4], GroupStats(*words[:3])))
                else:
                    contents.cells[name[1:]] = words
            elif name[0] == "ring":
                rings.setdefault(name[2:], []).append((name[1], view[start:end]))
            elif name[0] != "padding":
                timed.append((name, view[start:end]))
        values: dict[Name, Any] = {
            n: self._value(n, note[1]) for n, note in notes.items() if note[0]
        }
        contents.process = values.get(("process",), {})
        contents.root = tuple(values[("root",)]) if ("root",) in values else None
        contents.counters, moment = values.get(("counters",), []), now()
        for name, body in timed:
            identity = name[2:]
            thread = values.get(("thread", identity[1]), NO_THREAD)
            abandoned = contents.cells.get(("abandoned", identity[1]), (0,))[0]
            for _, began, index in () if abandoned else open_slots(name, body):
                entry = (*identity, *thread, contents.process.get("pid", 0), began, index)
                contents.calls.append(self._call(entry, moment, not alive))
            if name[0] == "lane":
                contents.words.append(body)
                if tags is None or identity[0] in tags:
                    counts = dict(zip(contents.counters, _WORDS.unpack_from(body), strict=False))
                    stage = self._lane(identity, thread, counts, rings.get(identity, []), values)
                    contents.stages.append((identity[0], stage))
        contents.calls += [self._call(death, moment, True) for death in values.get(("deaths",), ())]
        for name, value in values.items():
            if name[0] == "section" and (tags is None or name[2] in tags):
                contents.stages.append((name[2], value()))
            elif name[0] == "interrupted":
                entry = (*name[1:], *values.get(("thread", name[2]), NO_THREAD), 0, *value[:2])
                contents.interrupted.append(self._call(entry, value[2], False))
        return contents

    def _value(self, name: Name, payload: bytes) -> Any:
        known = self._values.get(name)
        if known and known[0] == payload:
            return known[1]
        value: Any
        if name[0] == "section":  # It is decoded only for a reader that wants its stage.
            value = functools.cache(functools.partial(_section, name[1], payload))
        else:
            value = Totals.from_bytes(payload) if name[0] == "totals" else json.loads(payload)
        self._values[name] = payload, value
        return value

    def _call(self, entry: Any, moment: float, dead: bool) -> InFlight:
        tag, thread, _, caller, consumer, _, worker, role, native, pid, began, index = entry
        if not 0 < began < 1e12:
            raise DamagedError("a call has an impossible start")
        index, age = (index if index >= 0 else None), max(moment - began, 0.0)
        owner = Worker("", None, self._token, thread, Role(role))
        return InFlight(
            tag, worker, owner, index, began + EPOCH, age, caller, consumer, dead, pid, native
        )

    def _lane(
        self,
        identity: Name,
        thread: Any,
        counts: dict[str, int],
        rings: list[tuple[int, memoryview]],
        values: dict[Name, Any],
    ) -> StageStats:
        # A larger ring takes over once its totals, which include the earlier rings', are written.
        rings = rings[:1] + [ring for ring in rings[1:] if ("totals", ring[0], *identity) in values]
        capacity, body = rings[-1] if rings else (0, memoryview(bytes(layout.COLUMNS_AT)))
        totals = values.get(("totals", capacity, *identity), _NO_TOTALS)
        lap, used = body[: layout.COLUMNS_AT].cast("q")
        state = counts, capacity, lap, used, totals.laps, thread
        known = self._lanes.get(identity)
        if known and known[0] == state:
            return known[1]
        if min([lap, used, *counts.values()]) < 0 or used > capacity or lap > totals.laps:
            raise DamagedError("a lane's counters contradict each other")
        if lap == totals.laps:
            totals = totals.plus(body[layout.COLUMNS_AT :], used)
        if min(totals.first, totals.last, *totals.counts.values()) < 0 or not totals.last < 1e12:
            raise DamagedError("a lane holds impossible records")
        counts = summed((counts, totals.counts))
        # Another program's own counter is taken for a stage's.
        own = {n: counts.pop(n) for n in [*counts] if n in COUNTERS and COUNTERS[n].scope == "lane"}
        tag, name, kind, *where = identity
        owner = Worker("", None, self._token, name, Role(thread[1]))
        first, last = (moment and moment + EPOCH for moment in (totals.first, totals.last))
        recent = b"".join(_recent(body, totals.last) for _, body in rings)[-16 * RECENT :]
        lane = Lane(tag, owner, thread[0], Kind(kind), *where, first, last, recent, own)  # type: ignore[call-arg]
        stage = StageStats(
            counts=counts, size_bytes=totals.sizes, latency_seconds=totals.latencies, lanes=(lane,)
        )
        self._lanes[identity] = state, stage
        return stage


def _section(name: str, payload: bytes) -> StageStats:
    return StageStats(sections={name: Section.load(name, json.loads(payload), name)})


def _recent(body: memoryview, last: float) -> bytes:
    """A ring's latest records: this lap's, after those of the lap before that are still whole."""
    used = body[: layout.COLUMNS_AT].cast("q")[layout.USED]
    columns = np.frombuffer(body[layout.COLUMNS_AT :], np.float64).reshape(layout.COLUMNS, -1)
    times = columns[layout.START : layout.INNER]
    if used < RECENT and times[1, -1]:
        times = np.concatenate((times[:, used:][:, used - RECENT :], times[:, :used]), axis=1)
    else:
        times = times[:, max(used - RECENT, 0) : used]
    start, end = times
    whole = (start > 0) & (start <= end) & (end <= last)
    return bytes((times.T[whole] + EPOCH).tobytes())
