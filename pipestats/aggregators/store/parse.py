"""From the bytes of one store file to plain values."""

from __future__ import annotations

import json
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipestats.aggregators.store import layout
from pipestats.aggregators.store.layout import EPOCH, DamagedError, Name
from pipestats.aggregators.store.tally import Tally
from pipestats.stats import Buffer, Finding, GroupStats, InFlight, Lane, StageStats
from pipestats.stats.stage import RECENT

_WORDS = struct.Struct(f"{layout.WORDS}q")
_CELL = struct.Struct("4q")
_NO_NOTE = (0, b"")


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
    nonfinite: int = 0  # in all lanes, read or not
    root: tuple[float, str] | None = None


def open_slots(name: Name, body: bytes | memoryview) -> Iterator[tuple[int, float, int]]:
    """The offset, start time and index of each call that a block shows in flight."""
    if name[0] in ("lane", "slots"):
        at, end = (layout.SLOT_AT, layout.RING_AT) if name[0] == "lane" else (0, len(body))
        for began, index in layout.SLOT.iter_unpack(body[at:end]):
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
            elif name[0] != "padding":
                timed.append((name, view[start:end]))
        values: dict[Name, Any] = {
            n: self._value(n, note[1]) for n, note in notes.items() if note[0]
        }
        contents.process = values.get(("process",), {})
        contents.root = tuple(values[("root",)]) if ("root",) in values else None
        moment = layout.now()
        for name, body in timed:
            tag = name[2]
            worker, thread = values.get(("seat", name[3]), ("", 0))
            abandoned = contents.cells.get(("abandoned", name[3]), (0,))[0]
            for _, began, index in () if abandoned else open_slots(name, body):
                pid = contents.process.get("pid", 0)
                death = (*name[2:], worker, thread, pid, began, index)
                contents.calls.append(self._call(death, moment, not alive))
            if name[0] != "lane":
                continue
            contents.nonfinite += sum(_WORDS.unpack_from(body)[layout.NAN : layout.INF + 1])
            if tags is None or tag in tags:
                tally = values.get(("totals", *name[1:]), Tally())
                contents.stages.append((tag, self._lane(name, body, tally, worker)))
        contents.calls += [self._call(death, moment, True) for death in values.get(("deaths",), ())]
        for name, value in values.items():
            if name[0] in ("findings", "touched") and (tags is None or name[1] in tags):
                contents.stages.append((name[1], value))
            elif name[0] == "interrupted":
                entry = (*name[1:], *values.get(("seat", name[2]), ("", 0)), 0, *value[:2])
                contents.interrupted.append(self._call(entry, value[2], False))
        return contents

    def _value(self, name: Name, payload: bytes) -> Any:
        known = self._values.get(name)
        if known and known[0] == payload:
            return known[1]
        value: Any = Tally.from_bytes(payload) if name[0] == "totals" else json.loads(payload)
        if name[0] == "findings":
            value = StageStats(findings=tuple(Finding(name[1], *entry) for entry in value))
        elif name[0] == "touched":
            value = StageStats(touched=tuple(value))
        self._values[name] = payload, value
        return value

    def _call(self, entry: Any, moment: float, dead: bool) -> InFlight:
        tag, seat, _, caller, consumer, _, worker, thread, pid, began, index = entry
        if not 0 < began < 1e12:
            raise DamagedError("a call has an impossible start")
        index, age = (index if index >= 0 else None), max(moment - began, 0.0)
        seat = f"{self._token}/{seat}"
        return InFlight(
            tag, worker, seat, index, began + EPOCH, age, caller, consumer, dead, pid, thread
        )

    def _lane(self, name: Name, body: memoryview, tally: Tally, worker: str) -> StageStats:
        words = _WORDS.unpack_from(body)
        state = words, tally.laps, worker
        known = self._lanes.get(name)
        if known and known[0] == state:
            return known[1]
        _, capacity, tag, seat, kind, caller, consumer, task = name
        ring, used = body[layout.RING_AT :], words[layout.USED]
        if min(words) < 0 or used > capacity or words[layout.LAP] > tally.laps:
            raise DamagedError("a lane's counters contradict each other")
        if words[layout.LAP] == tally.laps:
            tally = tally.plus(ring, used)
        if min(tally[:-2]) < 0 or not tally.last < 1e12:
            raise DamagedError("a lane holds impossible records")
        lane = Lane(
            tag,
            f"{self._token}/{seat}",
            worker,
            kind,
            caller,
            consumer,
            task,
            first=tally.first and tally.first + EPOCH,
            last=tally.last and tally.last + EPOCH,
            recent=_recent(ring, used, tally.last),
            elements=tally.latencies.count,
            busy_ns=tally.latencies.total + words[layout.BUSY],
            covered_ns=tally.covered_ns + words[layout.BUSY],
            self_ns=tally.self_ns + words[layout.SELF],
            gap_ns=tally.gap_ns + words[layout.GAP],
            passes=tally.passes,
            startup_ns=tally.startup_ns,
            startup_self_ns=tally.startup_self_ns,
            startup_elements=tally.startup_elements,
            closing_ns=words[layout.CLOSING],
            samples=words[layout.SAMPLES],
            sampled_ns=words[layout.SAMPLED],
            cpu_ns=words[layout.CPU],
            thread_ns=words[layout.THREAD],
            thread_cpu_ns=words[layout.THREAD_CPU],
            thread_starved_ns=words[layout.THREAD_STARVED],
            measuring_ns=words[layout.MEASURING],
        )
        stage = StageStats(
            tally.rows,
            words[layout.ERRORS],
            tally.unsized,
            *words[layout.NAN : layout.FAILURES + 1],
            size_bytes=tally.sizes,  # type: ignore[misc]
            latency_seconds=tally.latencies,
            buffer=Buffer(*words[layout.BUFFER_SIZE :]) if kind == "prefetch" else None,
            lanes=(lane,),
        )
        self._lanes[name] = state, stage
        return stage


def _recent(ring: memoryview, used: int, last: float) -> bytes:
    """The latest records: this lap's, after those of the lap before that are still whole."""
    times = np.frombuffer(ring, np.float64).reshape(layout.COLUMNS, -1)[layout.START : layout.INNER]
    if used < RECENT and times[1, -1]:
        times = np.concatenate((times[:, used - RECENT :], times[:, :used]), axis=1)
    else:
        times = times[:, max(used - RECENT, 0) : used]
    start, end = times
    whole = (start > 0) & (start <= end) & (end <= last)
    return bytes((times.T[whole] + EPOCH).tobytes())
