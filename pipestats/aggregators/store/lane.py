"""The writer of one lane: one thread's records of one stage under one caller."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from pipestats.aggregators.seats import Seat, Site
from pipestats.aggregators.store import layout
from pipestats.aggregators.store.file import File
from pipestats.aggregators.store.layout import LAP, USED, Name
from pipestats.aggregators.store.tally import Tally
from pipestats.stats import Finding, Measurement
from pipestats.stats.histogram import NANO
from pipestats.stats.stage import FINDINGS

if TYPE_CHECKING:
    from pipestats.aggregators.store.handle import Handle

QUICK_SECONDS = 100e-6  # a stage below this samples CPU time once a lap, not once a stride
_STRIDE = 17  # a prime, so that it doesn't keep step with batches or workers
_WARM_UP = 12


class Slot:
    """Where a call shows other processes that it is in flight."""

    __slots__ = ("began", "index")

    def __init__(self, memory: memoryview) -> None:
        self.bind(memory)

    def bind(self, memory: memoryview) -> None:
        self.began, self.index = memory[:8].cast("d"), memory[8:16].cast("q")


class LaneWriter:
    """Only its seat's thread records here, so it takes no lock. One last store publishes."""

    # fmt: off
    __slots__ = (
        "__weakref__", "_callers", "_ended", "_file", "_findings", "_groups", "_handle",
        "_identity", "_lap", "_promoted", "_ring", "_sizing", "_skipped", "_skipped_to", "_slots",
        "_tally", "abandoned", "began", "capacity", "due", "ends", "flags", "fresh", "generation",
        "index", "inners", "limit", "nested", "rows", "seen", "site", "sizes", "slot", "spare",
        "spent", "starts", "used", "words",
    )
    # fmt: on

    def __init__(self, handle: Handle, file: File, identity: Name, site: Site) -> None:
        self._handle, self._file, self._identity = handle, file, identity
        self.site = site
        self.nested = identity[3] is not None
        self.generation, self.fresh = 0, True
        self.seen, self.spent = 0, 0.0  # recent elements, and their time
        self._callers: set[Site] = set()  # from which calls take the hot path
        self._promoted, self._sizing = 0, 0.0  # bare records since the last sample; one's cost
        self._skipped = self._skipped_to = 0.0  # seconds since the last record, and up to when
        self.due = True  # whether the next call should read the CPU clock
        self.spare: list[Slot] = []
        self._slots: list[Slot] = []
        self._groups: dict[str, memoryview] = {}
        self._findings: list[list[object]] = file.read_json(("findings", *identity), [])
        large = ("lane", layout.LARGE_RING, *identity) in file.blocks
        self._open(layout.LARGE_RING if large else layout.SMALL_RING)
        self._ended = self._last  # the end of the last element of the latest pass to finish
        self.slot = Slot(file.blocks[("lane", self.capacity, *identity)][layout.SLOT_AT :])
        self.began, self.index = self.slot.began, self.slot.index

    def _open(self, capacity: int, seed: Tally | None = None) -> None:
        size = layout.RING_AT + 8 * layout.COLUMNS * capacity
        body = self._file.block(("lane", capacity, *self._identity), size)
        if seed:
            self._file.write(("totals", capacity, *self._identity), seed.to_bytes())
        tally = Tally.from_bytes(self._file.read(("totals", capacity, *self._identity)))
        words = body[: layout.SLOT_AT].cast("q")
        # An earlier writer may have died in the middle of a fold or of a record.
        used = words[USED] if words[LAP] == tally.laps else 0
        self._bind(body, capacity, tally, used)

    def _bind(self, body: memoryview, capacity: int, tally: Tally, used: int) -> None:
        ring, step = body[layout.RING_AT :], 8 * capacity
        columns = [ring[i * step : (i + 1) * step] for i in range(layout.COLUMNS)]
        for column in columns[layout.INNER :]:
            column[8 * used :] = bytes(step - 8 * used)
        size, start, end, inner, rows, flags = columns
        views = start.cast("d"), end.cast("d"), size.cast("q"), inner.cast("d")
        more = rows.cast("q"), flags.cast("q"), body[: layout.SLOT_AT].cast("q")
        # No call from here on, so an interrupt can't leave half of the old ring bound.
        self.starts, self.ends, self.sizes, self.inners = views
        self.rows, self.flags, self.words = more
        self.words[USED], self.words[LAP] = used, tally.laps
        self._ring, self._tally, self._lap = ring, tally, tally.laps
        self.capacity, self.limit, self.used = capacity, used, used

    def detach(self) -> None:
        """In a forked child: a call that is open must not write into the parent's file."""
        self._file = File(lambda error: None)
        self._groups = {}
        self._open(layout.SMALL_RING)
        for slot in (self.slot, *self._slots):
            slot.bind(memoryview(bytearray(layout.SLOT.size)))
        self.began, self.index = self.slot.began, self.slot.index

    def seat(self, seat: Seat) -> None:
        """Begin anew for the thread that now holds the seat."""
        self._file.write_json(("seat", seat.id), [seat.worker, seat.thread])
        self.abandoned = self._file.cell("abandoned", seat.id)
        seat.add_lane(self)
        self.abandoned[0] = seat.abandoned
        self.generation, self.fresh, self.site.index = seat.generation, True, 0

    @property
    def quick(self) -> bool:
        return self.seen >= _WARM_UP and self.spent < self.seen * QUICK_SECONDS

    def sampled(self, sizing: float) -> None:
        """A call on the general path has ended. The first few all sample."""
        self.due, self._sizing = self.seen < _WARM_UP, min(sizing, 2 * self._sizing) or sizing

    def promote(self, caller: Site) -> None:
        self._callers.add(caller)
        self._handle.quick[caller] = self

    def _demote(self) -> None:
        for caller in self._callers:
            self._handle.quick.pop(caller, None)
        self._callers = set()

    @property
    def _last(self) -> float:
        return self.ends[self.used - 1] if self.used else self._tally.last

    def skip(self, start: float, end: float) -> None:
        """The consumer took no step in this time, so it is left out of the open gap."""
        if 0 < self._last <= start and end > self._skipped_to:
            self._skipped += end - max(start, self._skipped_to)
            self._skipped_to = end
            self._demote()

    def end_pass(self, moment: float) -> None:
        """Count the consumer's time on the last element, which no later record will show."""
        if self._last > self._ended:  # an exhausted iterator may be asked again
            self._ended = self._last
            self.words[layout.GAP] += int(max(moment - self._last - self._skipped, 0.0) * NANO)

    def pause(self) -> None:
        """Make room, and send the next call down the general path for a sample."""
        self._demote()
        self.due = True
        # The hot path can't afford to time itself, so it is taken to cost what sizing does.
        self.words[layout.MEASURING] += int(max(self._promoted, 0) * self._sizing * NANO)
        if self._file.overwritten:
            self._handle.store.check()  # which detaches this lane
        if self.used == self.capacity:
            self._fold()
        stride = self.capacity if self.quick else _STRIDE
        self.limit = min(self.used + stride, self.capacity)
        self._promoted = self.limit - self.used

    def free_slot(self) -> Slot:
        if not self.began[0]:
            return self.slot
        if not self.spare:
            name = ("slots", len(self._slots), *self._identity)
            body = self._file.block(name, layout.SLOTS_PER_BLOCK * layout.SLOT.size)
            slots = [Slot(body[at:]) for at in range(0, len(body), layout.SLOT.size)]
            self._slots += slots
            self.spare += slots
        return self.spare.pop()

    def record(self, start: float, end: float, inner: float, flags: int, m: Measurement) -> None:
        if m.nan or m.inf or m.nulls or m.unscanned or m.finding:
            self.scanned(m)
        if m.failures:
            self.words[layout.FAILURES] += m.failures
        size = m.size_bytes
        if size is None:
            size = layout.UNSIZED if m.unsized else layout.SIZE_OFF
        group = None if m.group is None else self._groups.get(m.group) or self._group(m.group)
        if self.used >= self.limit:
            self.pause()
        i = self.used
        self.starts[i] = start
        self.ends[i] = end
        self.sizes[i] = size
        if inner:
            self.inners[i] = inner
        if m.rows != 1:
            self.rows[i] = m.rows - 1
        if flags or self._skipped:
            self.flags[i] = flags | int(self._skipped * NANO) << layout.FLAG_BITS
            self._skipped = 0.0
        self.words[USED] = self.used = i + 1
        self._promoted -= 1
        if group:
            group[0] += 1
            group[1] += m.rows
            group[2] += size if size > 0 else 0

    def _group(self, name: str) -> memoryview:
        kept = self._handle.group(name)
        cell = self._groups.get(kept)
        if cell is None:
            cell = self._file.cell("group", self._identity[0], self._identity[1], kept)
            cell[3] = cell[3] or int(layout.now() * NANO)
            self._groups[kept] = cell
        return cell

    def scanned(self, m: Measurement) -> None:
        if m.finding:  # before the counts, so that whoever sees them can also see where
            self.found(m.finding)
        self.words[layout.NAN] += m.nan
        self.words[layout.INF] += m.inf
        self.words[layout.NULLS] += m.nulls
        self.words[layout.UNSCANNED] += m.unscanned

    def found(self, f: Finding) -> None:
        """Keep a finding, in place of an earlier form of it."""
        f = f if f.time else replace(f, time=layout.now() + layout.EPOCH)
        with self._file.lock:
            known = {(entry[-1], entry[0]): entry for entry in self._findings}
            known[f.time, f.index] = [f.index, f.key, f.path, f.kind, f.worker, f.time]
            first, *rest = known.values()
            self._findings = [first, *rest[-FINDINGS:]]
            self._file.write_json(("findings", *self._identity), self._findings)

    def interrupted(self, start: float, end: float) -> None:
        """Keep where Ctrl-C found the thread, since it may well have been stuck."""
        index = -1 if self._slots else self.index[0]  # calls that overlap have other slots
        self._file.write_json(("interrupted", *self._identity), [start, index, end])

    def _fold(self) -> None:
        """Move the full ring into the totals. An interrupted fold can be run again."""
        before = self._tally
        if before.laps == self._lap:
            self._tally = before.plus(self._ring, self.used)
        tally, capacity = self._tally, self.capacity
        self._file.write(("totals", capacity, *self._identity), tally.to_bytes())
        lap_seconds = self.ends[capacity - 1] - self.ends[0]
        sparse = self._ring[8 * capacity * layout.INNER :]
        sparse[:] = bytes(len(sparse))
        self.words[USED], self.words[LAP], self._lap, self.used = 0, tally.laps, tally.laps, 0
        if before.laps:
            mean = (tally.latencies.total - before.latencies.total) / capacity / NANO
            self.seen, self.spent = _WARM_UP, _WARM_UP * mean
        if capacity == layout.SMALL_RING and lap_seconds < capacity * QUICK_SECONDS:
            self.words[layout.BUFFER_SIZE] = self.words[layout.BUFFER_CAPACITY] = 0
            self._open(layout.LARGE_RING, Tally(last=tally.last))
