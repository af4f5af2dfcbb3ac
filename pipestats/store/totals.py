"""A lane's totals: what its ring is folded into, by the writer and by readers alike."""

from __future__ import annotations

import struct
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipestats.clock import EPOCH
from pipestats.stats.counters import summed
from pipestats.stats.histogram import NANO, Histogram
from pipestats.stats.history import MOST_BINS, Epochs, History
from pipestats.stats.sections import Section
from pipestats.stats.slowest import KEPT, SlowElement, Slowest
from pipestats.stats.worker import STREAMS
from pipestats.store import layout
from pipestats.store.layout import Name
from pipestats.store.suspensions import LONG, Log, within

# fmt: off
_FOLDED = (  # These counters follow from a ring's records.
    "elements", "rows", "unsized", "passes", "busy_ns", "covered_ns", "self_ns", "gap_ns",
    "startup_ns", "startup_self_ns", "startup_elements", "skipped",
)
# fmt: on
_SCALARS = struct.Struct(f"q2dq{len(_FOLDED)}Q")
_BINS, _LENGTH = struct.Struct("2dI"), struct.Struct("I")
_THREAD_BINS, _TINY_BINS = 32, 2  # A process may have thousands of threads, so theirs are fewer.
_OPENING = layout.FIRST | layout.STARTUP
_HISTOGRAM = struct.Struct("q16sqqdHHB")
_MAGNITUDE, _LATEST = 2**63 - 1, int(np.float64(4e9).view(np.int64))
_sum = np.add.reduce


class Keep(NamedTuple):
    """How much a lane keeps beside its counters."""

    bins: int
    epochs: bool
    slow: float  # No record that took less than this is among the stage's slowest.

    @classmethod
    def of(cls, lane: Name, capacity: int, spans: Container[str], slow: float) -> Keep:
        _, thread, kind, caller, consumer, _ = lane
        if capacity == layout.TINY_RING:
            return cls(_TINY_BINS, False, slow)
        if not thread.startswith("main#"):
            return cls(_THREAD_BINS, False, slow)
        is_outermost = consumer is None and (caller is None or caller in spans)
        return cls(MOST_BINS, is_outermost and kind in STREAMS, slow)


class Totals(NamedTuple):
    laps: int = 0
    first: float = 0.0
    last: float = 0.0
    position: int = 0  # the records since the latest pass began
    sizes: Histogram = Histogram()
    latencies: Histogram = Histogram(NANO)
    counts: Mapping[str, int] = {}
    history: History = History()  # Its times, and the epochs', are readings of the clock.
    epochs: Epochs = Epochs(0.0, 1.0)
    # The latest lap's slowest records, which aren't saved: seconds, own seconds, end and position.
    slow: Sequence[tuple[float, float, float, int]] = ()

    def plus(self, ring: memoryview, used: int, keep: Keep, log: Log) -> Totals:
        """The totals one lap on, with the ring's first `used` records added."""
        if not used:
            return self
        floats = np.frombuffer(ring, np.float64).reshape(layout.COLUMNS, -1)[:, :used]
        whole = floats.view(np.int64)
        start, end, inner = floats[layout.START], floats[layout.END], floats[layout.INNER]
        # Checked on the bits: np.errstate sets a context variable, which can crash Python 3.11
        # if a finalizer does it.
        if (whole[layout.START : layout.INNER + 1] & _MAGNITUDE).max() > _LATEST:
            raise layout.DamagedError("a record has an impossible time")
        seconds = np.empty((3, used))
        np.subtract(end, start, out=seconds[0])
        np.subtract(start[1:], end[:-1], out=seconds[1, 1:])
        seconds[1, 0] = start[0] - self.last if self.last else 0.0
        seconds[2] = inner
        if seconds.max() >= LONG:
            _without_suspensions(seconds, start, end, log)
        seconds *= NANO
        # Whole nanoseconds add up alike in any order, so a counter never falls by a rounding.
        latency, gap, nested = np.rint(seconds, out=seconds).astype(np.int64)
        steady, first = latency, np.empty(0, np.intp)
        latencies = Histogram.of(latency, NANO)
        covered = own = latencies.total
        if gap[gap.argmin()] < 0:
            covered += int(_sum(np.maximum(np.minimum(gap, 0), -latency)))
            np.maximum(gap, 0, out=gap)
        if np.count_nonzero(nested):
            own -= int(_sum(np.minimum(nested, latency, out=nested)))
        rows = used + int(_sum(whole[layout.EXTRA_ROWS]))
        new = {"elements": used, "rows": rows, "busy_ns": latencies.total}
        if np.count_nonzero(flags := whole[layout.FLAGS]):
            gap = np.maximum(gap - (flags >> layout.FLAG_BITS), 0)
            flags = flags & _OPENING
            first = np.flatnonzero(flags & layout.FIRST)
            gap[first] = 0
            new["passes"] = len(first)
            steady = latency * (flags != _OPENING)
            new["startup_ns"] = latencies.total - int(_sum(steady))
            early = (latency - nested)[flags >= layout.STARTUP]
            new.update(startup_self_ns=int(_sum(early)), startup_elements=len(early))
        new.update(covered_ns=covered, self_ns=own, gap_ns=int(_sum(gap)))
        size = whole[layout.SIZE]
        if size[size.argmin()] < 0:
            new["skipped"] = int(np.count_nonzero(size == layout.SKIPPED))
            new["unsized"] = int(np.count_nonzero(size == layout.UNSIZED)) + new["skipped"]
            size = size[size >= 0]
        sizes, history = Histogram.of(size), None
        if not len(first):  # Most laps of a quick stage fit into one bin, and cost little.
            times = latencies.total / NANO, own / NANO, new["gap_ns"] / NANO
            sums = used, rows, sizes.count, sizes.total, *times
            history = self.history.plus_one(end[0], end[-1], sums)
        if history is None:
            size, columns = whole[layout.SIZE], np.ones((len(History.COLUMNS), used))
            columns[1:] = whole[layout.EXTRA_ROWS], size >= 0, size, steady, steady - nested, gap
            columns[1] += 1
            columns[4:] /= NANO
            history = self.history.plus(end, np.maximum(columns, 0, out=columns), keep.bins)
        epochs = self.epochs
        if keep.epochs:
            epochs = self._epochs_plus(new, first, start, latency, steady, gap)
        slow = []
        for i in _longest(latency) if latencies.highest / NANO >= keep.slow else ():
            if latency[i] / NANO < keep.slow:
                break
            began = first[: first.searchsorted(i, "right")]
            alone = 0 if flags[i] & layout.STARTUP else max(int(latency[i] - nested[i]), 0)
            position = i - int(began[-1]) if len(began) else self.position + i
            slow.append((int(latency[i]) / NANO, alone / NANO, float(end[i]), position))
        return Totals(
            self.laps + 1,
            self.first or float(end[0]),
            float(end[-1]),
            used - int(first[-1]) if len(first) else self.position + used,
            self.sizes + sizes,
            self.latencies + latencies,
            summed((self.counts, new)),
            history,
            epochs,
            slow,
        )

    def _epochs_plus(self, new: Mapping[str, int], first: Any, start: Any, *times: Any) -> Epochs:
        passes, (latency, steady, gap) = self.counts.get("passes", 0), times
        if not len(first):
            sums = 0, 0, len(start), 0, new["busy_ns"] / NANO, new["gap_ns"] / NANO
            return self.epochs.plus_one(passes - 1, passes - 1, sums) or self.epochs
        opens = np.zeros(len(start))
        opens[first] = 1
        columns = (
            opens,
            opens * start,
            np.ones(len(start)),
            (latency - steady) / NANO,
            steady / NANO,
            gap / NANO,
        )
        return self.epochs.plus(
            np.maximum(passes - 1 + opens.cumsum(), 0), np.array(columns), _THREAD_BINS
        )

    def slowest(self, worker: str, shown: int | None) -> list[SlowElement]:
        """A position is an element's index only if the latest call's index, `shown`, agrees."""
        holds = shown in (self.position - 1, self.position)
        return [
            SlowElement(position if holds else None, None, worker, seconds, own, end, True)
            for seconds, own, end, position in self.slow
        ]

    def sections(self, worker: str, shown: int | None) -> dict[str, Section]:
        found: list[Section] = [Slowest(tuple(self.slowest(worker, shown)))] if self.slow else []
        if (history := self.history).sums:
            found.append(History(history.start + EPOCH, history.width, history.sums))
        if self.epochs.sums:
            table = self.epochs.table.copy()
            table[:, 1] += EPOCH * table[:, 0]
            found.append(Epochs(self.epochs.start, self.epochs.width, table.tobytes()))
        return {section.name: section for section in found}

    def to_bytes(self) -> bytes:
        """Most buckets are empty, so each has one bit, and only the others have a count."""
        counts = [self.counts.get(name, 0) % 2**64 for name in _FOLDED]
        parts = [_SCALARS.pack(*self[:4], *counts)]
        for h in (self.sizes, self.latencies):
            buckets = np.frombuffer(h.counts, np.int64)
            bits = buckets.astype(bool)
            width = 2 if h.count < 2**16 else 8
            filled = buckets[bits].astype(f"u{width}")
            figures = h.count, h.total.to_bytes(16, "little"), h.lowest, h.highest, h.squares
            head = _HISTOGRAM.pack(*figures, len(buckets), len(filled), width)
            parts += head, np.packbits(bits).tobytes(), filled.tobytes()
        for bins in (self.history, self.epochs):
            parts += _BINS.pack(bins.start, bins.width, len(bins.sums)), bins.sums
        return _without_zeros(b"".join(parts))

    @classmethod
    def from_bytes(cls, data: bytes) -> Totals:
        if not data:
            return cls()
        data = _with_zeros(data)
        laps, first, last, position, *counts = _SCALARS.unpack_from(data)
        at, histograms = _SCALARS.size, []
        for scale in (1, NANO):
            count, total, low, high, squares, length, filled, width = _HISTOGRAM.unpack_from(
                data, at
            )
            at += _HISTOGRAM.size
            bits = np.frombuffer(data, np.uint8, (length + 7) // 8, at)
            buckets = np.zeros(length, np.int64)
            where = np.unpackbits(bits, count=length).view(bool)
            buckets[where] = np.frombuffer(data, f"u{width}", filled, at + len(bits))
            at += len(bits) + filled * width
            total = int.from_bytes(total, "little")
            histograms.append(Histogram(scale, count, total, low, high, squares, buckets.tobytes()))
        bins = []
        for kind in (History, Epochs):
            start, width, length = _BINS.unpack_from(data, at)
            at += _BINS.size + length
            bins.append(kind(start, width, data[at - length : at]))
        named = dict(zip(_FOLDED, counts, strict=True))
        return cls._make((laps, first, last, position, *histograms, named, *bins, ()))


def _without_zeros(data: bytes) -> bytes:
    """Small numbers in wide words are mostly zero bytes. zlib would let go of the GIL."""
    bits = np.packbits(np.frombuffer(data, np.uint8)).tobytes()
    return _LENGTH.pack(len(data)) + bits + data.translate(None, b"\0")


def _with_zeros(packed: bytes) -> bytes:
    (length,) = _LENGTH.unpack_from(packed)
    bits = np.frombuffer(packed, np.uint8, (length + 7) // 8, _LENGTH.size)
    data, rest = np.zeros(length, np.uint8), _LENGTH.size + len(bits)
    data[np.unpackbits(bits, count=length).view(bool)] = np.frombuffer(packed[rest:], np.uint8)
    return data.tobytes()


def _without_suspensions(seconds: Any, start: Any, end: Any, log: Log) -> None:
    """Shorten the latencies, gaps and nested times during which the program was suspended."""
    latency, gap, inner = seconds
    long = np.flatnonzero((latency >= LONG) | (gap >= LONG))
    stretches = log.until(float(end[long].max())) if len(long) else []
    for i in long if stretches else ():
        gap[i] -= within(stretches, start[i] - gap[i], start[i])
        paused = within(stretches, start[i], end[i])
        latency[i] -= paused
        if inner[i] > paused / 2:
            inner[i] = max(inner[i] - paused, 0.0)


def _longest(latency: Any) -> list[int]:
    """The places of the few longest calls, the longest first."""
    least = np.partition(latency, -KEPT)[-KEPT] if len(latency) > KEPT else 0
    places = np.flatnonzero(latency >= max(least, 1))
    return places[np.argsort(-latency[places], kind="stable")[:KEPT]].tolist()  # type: ignore[no-any-return]
