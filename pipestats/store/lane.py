"""The writer of one lane: one thread's records of one stage under one caller."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

from pipestats.clock import now
from pipestats.stats.counters import COUNTERS
from pipestats.stats.histogram import NANO
from pipestats.store import layout
from pipestats.store.calls import Slot
from pipestats.store.file import File
from pipestats.store.layout import LAP, LARGE_RING, SMALL_RING, TINY_RING, USED, Name
from pipestats.store.suspensions import LONG, Log
from pipestats.store.threads import StageContext, ThreadState
from pipestats.store.totals import Keep, Totals

if TYPE_CHECKING:
    from pipestats.store.handle import StageHandle

_BRIEF_SECONDS = 100e-6  # A faster stage samples CPU time once per ring, not once per stride.
_QUICK_SECONDS = 0.01  # Elements that come faster get a large ring, since a cold fold takes 1 ms.
_STRIDE = 17  # a prime, so that it doesn't keep step with batches or workers
_SAMPLE_SECONDS = 0.25  # The stride grows until this much of the stage's time lies between samples.
# A call on the general path costs up to 200 us, which is 0.5% of this. The stride leaves this much
# of the stage's time for each call that a sample sends there.
_GENERAL_SECONDS = 0.04
_BRIEF_LAPS = 4  # A brief stage with a large ring samples once in so many laps.
_GROWTH = 8  # The stride is the square of the number of samples so far, divided by this.
_WARM_UP = 12  # A lane's first so many calls all sample.
_HEAD_WORDS = layout.COLUMNS_AT // 8  # The columns follow them in `head`.
_STARTUP_WORD = struct.pack("q", layout.STARTUP)
_COLD_SECONDS = 5e-6  # Cold caches add at most this much to the hot path.
_TOTALS_ROOM = 416  # Totals soon grow to nearly this many bytes, as their histograms fill.
_COSTLY_SECONDS = 50e-6  # A lane whose measuring costs more pauses often, to count that cost.

Where = tuple[str | None, str | None, bool]  # A lane's caller, consumer and task.


class LaneWriter:
    """Only its own thread records here, so it takes no lock. One last write publishes a record."""

    # fmt: off
    __slots__ = (
        "__weakref__", "_callers", "_ended", "_file", "_folded_to", "_groups", "_identity", "_lap",
        "_left", "_peak", "_promoted", "_samples", "_sizing", "_skipped", "_skipped_to", "_slots",
        "_totals", "_words", "abandoned", "began", "capacity", "context", "due", "ends", "fresh",
        "general_calls", "generation", "handle", "head", "index", "inners", "limit", "nested",
        "provisional", "seen", "sizes", "slot", "spare", "spent", "starting", "starts", "used",
        "where",
    )
    # fmt: on
    path_readings = 10  # Apart from sizing, the hot path costs so many readings of the clock.

    def __init__(self, handle: StageHandle, file: File, identity: Name, where: Where) -> None:
        self.handle, self._identity, self.where = handle, identity, where
        self.context = StageContext(handle.tag, handle.kind)
        self.nested, self.provisional = where[0] is not None, file.provisional
        self.generation, self.fresh = 0, True
        self.seen, self.spent = 0, 0.0  # recent elements, and their time
        self._callers: tuple[StageContext, ...] = ()  # from which calls take the hot path
        self._promoted, self._sizing = 0, 0.0  # Hot records since a sample, and the cost of one.
        self._skipped = self._skipped_to = 0.0  # seconds since the last record, and up to when
        self._samples = self._peak = 0
        self.general_calls = 1  # those on the general path in the latest sample, itself included
        self._left = 0  # The next sample comes this many records after `limit`.
        self.starting = False  # whether the hot path's next records are part of start-up
        self.due = True  # whether the next call should read the CPU clock
        self.spare: list[Slot] = []
        self._slots: tuple[Slot, ...] = ()
        self.slot = Slot(self._open_in(file))
        self.began, self.index = self.slot.began, self.slot.index
        self._ended = self.last  # the end of the last element of the latest pass to finish

    def _open_in(self, file: File) -> memoryview:
        """Returns the memory of the lane's own slot."""
        self._file = file
        self._groups: dict[str, memoryview] = {}
        self._words = file.integers(("lane", 0, *self._identity), layout.SLOT_AT + layout.SLOT.size)
        self._open_ring(self._first_capacity())
        return self._words.cast("B")[layout.SLOT_AT :]

    def _first_capacity(self) -> int:
        """The capacity of an earlier writer's ring, or else the usual one if there is room."""
        file = self._file
        if file.read(("totals", LARGE_RING, *self._identity)):
            return LARGE_RING
        for capacity in (SMALL_RING, TINY_RING):
            if ("ring", capacity, *self._identity) in file.blocks:
                return capacity
        return SMALL_RING if file.grants_ring(SMALL_RING) else TINY_RING

    def _saved_totals(self, capacity: int) -> Totals:
        return Totals.from_bytes(self._file.read(("totals", capacity, *self._identity)))

    def _open_ring(self, capacity: int, seed: Totals | None = None) -> None:
        head = self._file.integers(("ring", capacity, *self._identity), layout.ring_bytes(capacity))
        if seed:
            self._file.write(("totals", capacity, *self._identity), seed.to_bytes())
        totals = self._saved_totals(capacity)
        # An earlier writer may have died in the middle of a fold or of a record.
        used = head[USED] if head[LAP] == totals.laps else 0
        ring, step = head.cast("B")[layout.COLUMNS_AT :], 8 * capacity
        columns = [ring[i * step : (i + 1) * step] for i in range(layout.COLUMNS)]
        for column in columns[layout.INNER :]:
            column[8 * used :] = bytes(step - 8 * used)
        size, start, end, inner = columns[: layout.EXTRA_ROWS]
        views = start.cast("d"), end.cast("d"), size.cast("q"), inner.cast("d")
        # No call from here on, so an interrupt can't leave half of the old ring bound.
        self.starts, self.ends, self.sizes, self.inners = views
        self.head, head[USED], head[LAP] = head, used, totals.laps
        self._totals: Totals | None = None
        self._lap, self._folded_to = totals.laps, totals.last
        self.capacity, self.limit, self.used = capacity, used, used

    def detach(self, scratch: File) -> None:
        """Keep an open call from writing into a file that is damaged, or is a parent's."""
        self._open_in(scratch)
        for slot in (self.slot, *self._slots):
            slot.bind(memoryview(bytearray(layout.SLOT.size)))
        self.began, self.index = self.slot.began, self.slot.index

    def take_over(self, thread: ThreadState) -> None:
        """Begin anew for the thread that now has this state."""
        self._file.write_json(("thread", thread.id), [thread.worker, thread.role, thread.thread])
        self.abandoned = self._file.cell("abandoned", thread.id)
        thread.add_lane(self)
        self.abandoned[0] = thread.abandoned
        self.generation, self.fresh, self.context.index = thread.generation, True, 0

    def count(self, counter: str, amount: int) -> None:
        """Add to a counter of the table, or set it if it is a gauge."""
        if (word := self._file.words.get(counter)) is None:
            word = self._file.word(counter)
        try:  # noqa: SIM105 (only a damaged file makes a word overflow)
            self._words[word] = amount if COUNTERS[counter].gauge else self._words[word] + amount
        except ValueError:
            pass

    def counted(self, counter: str) -> int:
        """A counter's value, with what earlier writers of this lane have added."""
        return self._words[self._file.word(counter)]

    def begin_pass(self, length: int) -> None:
        """The next record is the first of so many, or of an unknown number if that is 0."""
        if length or "pass_length" in self._file.words:
            totals = self._totals or self._saved_totals(self.capacity)
            self._totals = None if self.capacity == TINY_RING else totals
            self.count("earlier_elements", totals.counts.get("elements", 0) + self.used)
            self.count("pass_length", length)

    @property
    def is_brief(self) -> bool:
        return self.seen >= _WARM_UP and self.spent < self.seen * _BRIEF_SECONDS

    def sampled(self, sizing: float) -> None:
        """Note the end of a call on the general path. A lane's first few calls all sample."""
        self.due = self.seen < _WARM_UP
        if self.due:
            self._note_cost(sizing)

    def measured(self, seconds: float) -> None:
        """Count what one call's measuring took, where that was timed."""
        amount = int(seconds * NANO)
        self.count("measuring_ns", amount)
        if amount > self._peak:
            self._peak = amount
            self.count("measuring_peak_ns", amount)

    def _note_cost(self, seconds: float) -> None:
        """The estimate at most doubles, since one slow call may have met a garbage collection."""
        self._sizing = min(seconds, 2 * self._sizing) or seconds

    def promote(self, caller: StageContext) -> None:
        """Let calls from this caller take the hot path, until `demote`."""
        if self.provisional:  # Only the general path notices that the worker has started.
            return
        if caller not in self._callers:
            self._callers += (caller,)
        self.handle.hot_lanes[caller] = self

    def demote(self) -> None:
        for caller in self._callers:
            self.handle.hot_lanes.pop(caller, None)
        self._callers = ()

    @property
    def last(self) -> float:
        """The end of the latest record."""
        return self.ends[self.used - 1] if self.used else self._folded_to

    def suspended(self, start: float, end: float) -> float:
        return self._log.seconds(start, end) if end - start >= LONG else 0.0

    @property
    def _log(self) -> Log:
        return store.suspensions if (store := self.handle.store) else Log()

    def skip(self, start: float, end: float) -> None:
        """Leave this time out of the gap before the next element, since no step ran in it."""
        if 0 < self.last <= start and end > self._skipped_to:
            self._skipped += end - max(start, self._skipped_to)
            self._skipped_to = end
            self.demote()

    def end_pass(self, moment: float, length: int) -> None:
        """Count the consumer's time on the last element, which no later record will show."""
        if self.last > self._ended:  # an exhausted iterator may be asked again
            self._ended = self.last
            self.count("whole_passes", 1)
            self.count("longest_pass", max(length, self.counted("longest_pass")))
            # The hot path writes no position, so readers work it out from this time.
            self.count("position", int(self.last * NANO))
            idle = self._skipped + self.suspended(self.last, moment)
            self.count("gap_ns", int(max(moment - self.last - idle, 0.0) * NANO))

    def pause(self, end: float) -> int:
        """Make room, and send the next call down the general path if it is due. Returns `used`.

        The hot path can't afford to time itself. It passes the `end` of the call that it is
        recording, and the others since the last pause are taken to have cost the same.
        """
        moment = now()
        if end:
            sizing, reading = moment - end, min(-now() + now(), -now() + now())
            # After a long call the caches are cold, which slows the rest of the path as well.
            cold = 0.0 if self.is_brief else min(sizing, _COLD_SECONDS)
            self._note_cost(sizing + cold + self.path_readings * reading)
        self.count("measuring_ns", int(max(self._promoted, 0) * self._sizing * NANO))
        if self._file.overwritten:
            self.handle.store.check()  # which detaches this lane
        if self.used == self.capacity:
            self._fold()
        if not self._left:
            self.demote()
            self.due, self._left = True, self._stride()
            self._samples += not self.starting
        room = self.capacity - self.used
        self._promoted = min(self._left, room, _STRIDE if self._sizing > _COSTLY_SECONDS else room)
        self.limit, self._left = self.used + self._promoted, self._left - self._promoted
        if self.starting:
            self.flag_startup(True)
        return self.used

    def _stride(self) -> int:
        """The calls until the next sample. It grows as samples add up, since each is costly."""
        if self.is_brief:
            return self.capacity * (_BRIEF_LAPS if self.capacity == LARGE_RING else 1) - self.used
        rate = self.seen / self.spent if self.spent else 0.0
        grown = min(self._samples**2 // _GROWTH, _SAMPLE_SECONDS * rate)
        return int(max(_STRIDE, grown, self.general_calls * _GENERAL_SECONDS * rate)) | 1

    def flag_startup(self, starting: bool) -> None:
        """The hot path writes no flags, so they are set ahead of it, and cleared after start-up."""
        at = layout.COLUMNS_AT + 8 * layout.FLAGS * self.capacity
        words = self.head.cast("B")[at + 8 * self.used : at + 8 * self.limit]
        words[:] = (_STARTUP_WORD if starting else bytes(8)) * (self.limit - self.used)
        self.starting = starting
        if self.due and not starting:
            self.demote()

    def free_slot(self) -> Slot:
        if not self.began[0]:
            return self.slot
        if not self.spare:
            name = ("slots", len(self._slots), *self._identity)
            body = self._file.block(name, layout.SLOTS_PER_BLOCK * layout.SLOT.size)
            slots = [Slot(body[at:]) for at in range(0, len(body), layout.SLOT.size)]
            self._slots += tuple(slots)
            self.spare += slots
        return self.spare.pop()

    def prepare(self, rows: int, name: str | None, size: int, end: float = 0.0) -> None:
        """Give the next record its rows, and count it in its group."""
        i = self.used if self.used < self.limit else self.pause(end)
        if rows != 1:
            self.head[_HEAD_WORDS + layout.EXTRA_ROWS * self.capacity + i] = rows - 1
        if name is not None:
            group = self._groups.get(name) or self._group(name)
            group[0] += 1
            group[1] += rows
            group[2] += size if size > 0 else 0

    def record(
        self,
        start: float,
        end: float,
        inner: float,
        flags: int,
        size: int,
        rows: int,
        name: str | None,
    ) -> None:
        self.prepare(rows, name, size)
        i = self.used
        self.starts[i] = start
        self.ends[i] = end
        self.sizes[i] = size
        if inner:
            self.inners[i] = inner
        if flags or self._skipped:
            flags |= int(self._skipped * NANO) << layout.FLAG_BITS
            self.head[_HEAD_WORDS + layout.FLAGS * self.capacity + i] = flags
            self._skipped = 0.0
        self.head[USED] = self.used = i + 1
        self._promoted -= 1

    def _group(self, name: str) -> memoryview:
        kept = self.handle.group(name)
        cell = self._groups.get(kept)
        if cell is None:
            cell = self._file.cell("group", self._identity[0], self._identity[1], kept)
            cell[3] = cell[3] or int(now() * NANO)
            self._groups[kept] = cell
        return cell

    def interrupted(self, start: float, end: float) -> None:
        """Keep where Ctrl-C found the thread, since it may well have been stuck."""
        index = -1 if self._slots else self.index[0]  # calls that overlap have other slots
        self._file.write_json(("interrupted", *self._identity), [start, index, end])

    def _fold(self) -> None:
        """Move the full ring into the totals. An interrupted fold can be run again."""
        capacity, ring = self.capacity, self.head.cast("B")[layout.COLUMNS_AT :]
        totals = before = self._totals or self._saved_totals(capacity)
        if before.laps == self._lap:
            keep = Keep.of(self._identity, capacity, self.handle.spans, self.handle.slow)
            totals = before.plus(ring, self.used, keep, self._log)
            if totals.slow:
                worker = self._file.read_json(("thread", self._identity[1]), [""])[0]
                errors = self._file.words.get("errors")
                shown = None if errors is not None and self._words[errors] else self.index[0]
                self.handle.add_slow(totals.slowest(worker, shown))
        # Lanes with tiny rings may be many, so their totals aren't kept in memory as well.
        self._totals = None if capacity == TINY_RING else totals
        self._file.write(("totals", capacity, *self._identity), totals.to_bytes(), _TOTALS_ROOM)
        lap_seconds, self._folded_to = self.ends[capacity - 1] - self.ends[0], totals.last
        sparse = ring[8 * capacity * layout.INNER :]
        sparse[:] = bytes(len(sparse))
        self.head[USED], self.head[LAP], self._lap, self.used = 0, totals.laps, totals.laps, 0
        if before.laps:
            mean = (totals.latencies.total - before.latencies.total) / capacity / NANO
            self.seen, self.spent = _WARM_UP, _WARM_UP * mean
        quick = capacity < LARGE_RING and lap_seconds < capacity * _QUICK_SECONDS
        if quick and self._file.grants_ring(LARGE_RING):
            try:
                self._open_ring(LARGE_RING, totals)
            except BaseException:  # Readers may already follow the new ring, so finish the move.
                self._open_ring(LARGE_RING, totals)
                raise
