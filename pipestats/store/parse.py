"""From the bytes of one store file to plain values."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipestats.clock import EPOCH, now
from pipestats.stats import GroupStats, InFlight, Kind, Lane, Role, StageStats, Worker
from pipestats.stats.counters import COUNTERS, summed
from pipestats.stats.histogram import NANO
from pipestats.stats.sections import Section
from pipestats.stats.slowest import Slowest
from pipestats.stats.stage import RECENT
from pipestats.stats.worker import STREAMS
from pipestats.store import layout
from pipestats.store.calls import NO_THREAD, in_flight, key_at, open_slots
from pipestats.store.layout import DamagedError, Name
from pipestats.store.suspensions import Log
from pipestats.store.totals import Keep, Totals

_WORDS = struct.Struct(f"{layout.WORDS}q")
_CELL = struct.Struct("4q")
_NO_NOTE = (0, b"")
_BATCH = 32  # Lanes with tiny rings may be many, so this many are merged and cached as one.

Tags = Collection[str] | None  # the stages to read, or None for all


class _Blocks:
    """Where one lane's blocks begin and end in a file's bytes."""

    __slots__ = ("identity", "rings", "totals", "words")

    def __init__(self, identity: Name) -> None:
        self.identity, self.words = identity, 0
        self.rings: tuple[tuple[int, int, int], ...] = ()  # each with its capacity first
        self.totals: tuple[tuple[int, int, int], ...] = ()


@dataclass(eq=False, repr=False)
class Contents:
    """What one file held when it was read."""

    alive: bool = False
    token: str = ""
    process: dict[str, Any] = field(default_factory=dict)
    stages: list[tuple[str, StageStats]] = field(default_factory=list)
    cells: dict[Name, tuple[int, ...]] = field(default_factory=dict)
    groups: list[tuple[int, str, str, GroupStats]] = field(default_factory=list)
    calls: list[InFlight] = field(default_factory=list)
    interrupted: list[InFlight] = field(default_factory=list)  # the calls that Ctrl-C ended
    turns: list[InFlight] = field(default_factory=list)
    root: tuple[float, str] | None = None
    counters: list[str] = field(default_factory=list)  # the name of each of a lane's words
    data: bytes = b""
    words_at: list[int] = field(default_factory=list)  # where each lane's words begin in `data`

    @property
    def rank(self) -> int | None:
        """The writer's rank, in a job's store."""
        return rank if type(rank := self.process.get("rank")) is int else None

    def total(self, *counters: str) -> int:
        """The sum over all lanes of counters that no ring holds. It needs no snapshot."""
        wanted = [word for word, name in enumerate(self.counters) if name in counters]
        lanes = (_WORDS.unpack_from(self.data, at) for at in self.words_at)
        return sum(words[word] for words in lanes for word in wanted)


class Parser:
    """Reads one file again and again, and redoes only the lanes that changed."""

    def __init__(self, token: str, log: Log | None = None) -> None:
        self._token, self._log = token, log or Log()
        self._names: dict[bytes, Name] = {}
        self._lanes: dict[Name, tuple[int, StageStats]] = {}
        self._totals: dict[Name, tuple[bytes, Totals]] = {}
        self._spans: set[str] = set()
        self._stages: dict[str, tuple[list[StageStats], StageStats]] = {}
        self._values: dict[Name, tuple[bytes, Any]] = {}

    def parse(self, data: bytes, alive: bool, tags: Tags) -> Contents:
        try:
            return self._parse(data, alive, tags)
        except DamagedError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, struct.error) as error:
            raise DamagedError("a block holds impossible values") from error

    def _parse(self, data: bytes, alive: bool, tags: Tags) -> Contents:
        contents, view, busy = Contents(alive, self._token, data=data), memoryview(data), []
        lanes: dict[Name, _Blocks] = {}
        keys: dict[Name, memoryview] = {}
        notes: dict[Name, tuple[int, bytes]] = {}

        def blocks_of(identity: Name) -> _Blocks:
            return lanes.get(identity) or lanes.setdefault(identity, _Blocks(identity))

        for name, start, end in layout.blocks(data, self._names):
            if name[0] == "note":
                note = layout.read_note(view, start, end)
                if name[2] != "totals":
                    notes[name[2:]] = max(note, notes.get(name[2:], _NO_NOTE))
                elif note[0]:
                    blocks_of(name[4:]).totals += ((name[3], start, end),)
            elif name[0] == "cell":
                words = _CELL.unpack_from(data, start)
                if name[1] != "value" and min(words) < 0:
                    raise DamagedError("a count is negative")
                if name[1] == "group":
                    contents.groups.append((words[3], name[2], name[4], GroupStats(*words[:3])))
                else:
                    contents.cells[name[1:]] = words
            elif name[0] == "key":
                keys[name[1:]] = view[start:end]
            elif name[0] == "ring":
                blocks_of(name[2:]).rings += ((name[1], start, end),)
            elif name[0] != "padding":
                busy += [(name[2:], *slot[1:]) for slot in open_slots(name, view[start:end])]
                if name[0] == "lane":
                    blocks_of(name[2:]).words = start
                    contents.words_at.append(start)
        values: dict[Name, Any] = {
            n: self._value(n, note[1]) for n, note in notes.items() if note[0]
        }
        contents.process = values.get(("process",), {})
        contents.root = tuple(values[("root",)]) if ("root",) in values else None
        contents.counters, moment = values.get(("counters",), []), now()
        for identity, began, index in busy:
            if not contents.cells.get(("abandoned", identity[1]), (0,))[0]:
                thread = values.get(("thread", identity[1]), NO_THREAD)
                entry = (*identity, *thread, contents.process.get("pid", 0), abs(began), index)
                entry += (key_at(keys.get(identity[:2]), index),)
                call = self._call(entry, moment, not alive)
                if not began < 0:
                    contents.calls.append(call)
                elif alive:
                    contents.turns.append(call)
        self._spans = {identity[0] for identity in lanes if identity[2] == Kind.SPAN}
        batches = _batches(lanes.values(), tags)[::-1]
        lanes.clear()  # Each batch is freed once it is read, which lowers the peak of memory.
        while batches:
            batch = batches.pop()
            contents.stages.append((batch[0].identity[0], self._merged(batch, view, values)))
        contents.calls += [self._call(death, moment, True) for death in values.get(("deaths",), ())]
        for name, value in values.items():
            if name[0] == "section" and (tags is None or name[2] in tags):
                contents.stages.append((name[2], value()))
            elif name[0] == "interrupted":
                entry = (*name[1:], *values.get(("thread", name[2]), NO_THREAD), 0, *value[:2])
                entry += (key_at(keys.get(name[1:3]), value[1]),)
                contents.interrupted.append(self._call(entry, value[2], False))
        contents.stages = self._by_stage(contents.stages)
        return contents

    def _by_stage(self, parts: list[tuple[str, StageStats]]) -> list[tuple[str, StageStats]]:
        """Each stage's parts as one, which is made anew only if one of them has changed."""
        stages: dict[str, list[StageStats]] = {}
        for tag, part in parts:
            stages.setdefault(tag, []).append(part)
        for tag, found in stages.items():
            known = self._stages.get(tag)
            if not known or [*map(id, known[0])] != [*map(id, found)]:
                self._stages[tag] = found, StageStats.merged(found)
        return [(tag, self._stages[tag][1]) for tag in stages]

    def _value(self, name: Name, payload: bytes) -> Any:
        known = self._values.get(name)
        if known and known[0] == payload:
            return known[1]
        value: Any
        if name[0] == "section":  # It is decoded only for a reader that wants its stage.
            value = functools.cache(functools.partial(_section, name[1], payload))
        else:
            value = json.loads(payload)
        self._values[name] = payload, value
        return value

    def _call(self, entry: Any, moment: float, dead: bool) -> InFlight:
        return in_flight(entry, self._token, moment, dead, self._log)

    def _merged(
        self, batch: list[_Blocks], view: memoryview, values: dict[Name, Any]
    ) -> StageStats:
        counters = values.get(("counters",), [])
        threads = [tuple(values.get(("thread", a.identity[1]), NO_THREAD)) for a in batch]
        state = hash((len(counters), *threads, *(_state(blocks, view) for blocks in batch)))
        known = self._lanes.get(batch[0].identity)
        if not known or known[0] != state:
            parts = [self._lane(a, view, b, values) for a, b in zip(batch, threads, strict=True)]
            known = self._lanes[batch[0].identity] = state, StageStats.merged(parts)
        return known[1]

    def _saved(self, identity: Name, capacity: int, payload: bytes) -> Totals:
        """A large ring's totals change seldom, and a file has few such rings."""
        known = self._totals.get(identity)
        if not known or known[0] != payload:
            known = payload, Totals.from_bytes(payload)
        if capacity == layout.LARGE_RING:
            self._totals[identity] = known
        return known[1]

    def _lane(
        self, blocks: _Blocks, view: memoryview, thread: Any, values: dict[Name, Any]
    ) -> StageStats:
        counters = values.get(("counters",), [])
        counts = dict(zip(counters, _WORDS.unpack_from(view, blocks.words), strict=False))
        saved = {size: layout.read_note(view, *at)[1] for size, *at in blocks.totals}  # the newest
        rings = [(capacity, view[start:end]) for capacity, start, end in blocks.rings]
        # A larger ring takes over once its totals, which include the earlier rings', are written.
        rings = rings[:1] + [ring for ring in rings[1:] if ring[0] in saved]
        capacity, body = rings[-1] if rings else (0, memoryview(bytes(layout.COLUMNS_AT)))
        totals = self._saved(blocks.identity, capacity, saved.get(capacity, b""))
        lap, used = body[: layout.COLUMNS_AT].cast("q")
        if min([lap, used, *counts.values()]) < 0 or used > capacity or lap > totals.laps:
            raise DamagedError("a lane's counters contradict each other")
        if lap == totals.laps:
            noted = values.get(("section", Slowest.name, blocks.identity[0]))
            slow = noted().section(Slowest).floor if noted else 0.0
            keep = Keep.of(blocks.identity, capacity, self._spans, slow)
            totals = totals.plus(body[layout.COLUMNS_AT :], used, keep, self._log)
        if min(totals.first, totals.last, *totals.counts.values()) < 0 or not totals.last < 1e12:
            raise DamagedError("a lane holds impossible records")
        counts = summed((counts, totals.counts))
        # A counter that this program hasn't declared is taken to be a stage's.
        own = {n: counts.pop(n) for n in [*counts] if n in COUNTERS and COUNTERS[n].scope == "lane"}
        tag, name, kind, *where = blocks.identity
        has_ended = own.get("position") == int(totals.last * NANO)
        own["position"] = totals.position if kind in STREAMS and not has_ended else 0
        owner = Worker("", None, self._token, name, Role(thread[1]))
        first, last = (moment and moment + EPOCH for moment in (totals.first, totals.last))
        recent = b""
        for _, ring in reversed(rings):
            if len(recent) < 16 * RECENT:
                recent = (_recent(ring, totals.last) + recent)[-16 * RECENT :]
        lane = Lane(tag, owner, thread[0], Kind(kind), *where, first, last, recent, own)  # type: ignore[call-arg]
        shown = layout.SLOT.unpack_from(view, blocks.words + layout.SLOT_AT)[1]
        sections = totals.sections(thread[0], None if counts.get("errors") else shown)
        return StageStats(
            counts=counts,
            size_bytes=totals.sizes,
            latency_seconds=totals.latencies,
            lanes=(lane,),
            sections=sections,
        )


def _batches(lanes: Iterable[_Blocks], tags: Tags) -> list[list[_Blocks]]:
    batches: list[list[_Blocks]] = []
    filling: dict[str, list[_Blocks]] = {}  # by tag
    for lane in lanes:
        if not lane.words or (tags is not None and lane.identity[0] not in tags):
            continue
        tiny = bool(lane.rings) and lane.rings[-1][0] == layout.TINY_RING
        batch = filling.get(lane.identity[0], []) if tiny else []
        if not 0 < len(batch) < _BATCH:
            batches.append(batch := [])
        if tiny:
            filling[lane.identity[0]] = batch
        batch.append(lane)
    return batches


def _state(blocks: _Blocks, view: memoryview) -> bytes:
    """Bytes that change whenever the lane's figures do."""
    heads = [view[start : start + layout.COLUMNS_AT] for _, start, _ in blocks.rings]
    totals = [view[start:end] for _, start, end in blocks.totals]
    return b"".join([view[blocks.words : blocks.words + layout.SLOT_AT], *heads, *totals])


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
    return bytes((times.compress(whole, 1) + EPOCH).T.tobytes())
