"""A lane's totals: what its ring is folded into, by the writer and by readers alike."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pipestats.stats.counters import summed
from pipestats.stats.histogram import NANO, Histogram
from pipestats.store import layout

# fmt: off
_FOLDED = (  # These counters follow from a ring's records.
    "elements", "rows", "unsized", "passes", "busy_ns", "covered_ns", "self_ns", "gap_ns",
    "startup_ns", "startup_self_ns", "startup_elements", "skipped",
)
# fmt: on
_SCALARS = struct.Struct(f"q2d{len(_FOLDED)}Q")
_HISTOGRAM = struct.Struct("q16sqqdHHB")
_MAGNITUDE, _LATEST = 2**63 - 1, int(np.float64(4e9).view(np.int64))
_sum = np.add.reduce


class Totals(NamedTuple):
    laps: int = 0
    first: float = 0.0
    last: float = 0.0
    sizes: Histogram = Histogram()
    latencies: Histogram = Histogram(NANO)
    counts: Mapping[str, int] = {}

    def plus(self, ring: memoryview, used: int) -> Totals:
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
        seconds *= NANO
        # Whole nanoseconds add up alike in any order, so a counter never falls by a rounding.
        latency, gap, nested = np.rint(seconds, out=seconds).astype(np.int64)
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
            flags = flags & (layout.FIRST | layout.STARTUP)
            first = (flags & layout.FIRST).astype(bool)
            gap[first] = 0
            new["passes"] = int(np.count_nonzero(first))
            new["startup_ns"] = int(_sum(latency[flags == layout.FIRST | layout.STARTUP]))
            early = (latency - nested)[flags >= layout.STARTUP]
            new.update(startup_self_ns=int(_sum(early)), startup_elements=len(early))
        new.update(covered_ns=covered, self_ns=own, gap_ns=int(_sum(gap)))
        size = whole[layout.SIZE]
        if size[size.argmin()] < 0:
            new["skipped"] = int(np.count_nonzero(size == layout.SKIPPED))
            new["unsized"] = int(np.count_nonzero(size == layout.UNSIZED)) + new["skipped"]
            size = size[size >= 0]
        return Totals(
            self.laps + 1,
            self.first or float(end[0]),
            float(end[-1]),
            self.sizes + Histogram.of(size),
            self.latencies + latencies,
            summed((self.counts, new)),
        )

    def to_bytes(self) -> bytes:
        """Most buckets are empty, so each has one bit, and only the others have a count."""
        counts = [self.counts.get(name, 0) % 2**64 for name in _FOLDED]
        parts = [_SCALARS.pack(*self[:3], *counts)]
        for h in (self.sizes, self.latencies):
            buckets = np.frombuffer(h.counts, np.int64)
            bits = buckets.astype(bool)
            width = 2 if h.count < 2**16 else 8
            filled = buckets[bits].astype(f"u{width}")
            figures = h.count, h.total.to_bytes(16, "little"), h.lowest, h.highest, h.squares
            head = _HISTOGRAM.pack(*figures, len(buckets), len(filled), width)
            parts += head, np.packbits(bits).tobytes(), filled.tobytes()
        return b"".join(parts)

    @classmethod
    def from_bytes(cls, data: bytes) -> Totals:
        if not data:
            return cls()
        laps, first, last, *counts = _SCALARS.unpack_from(data)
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
        return cls._make((laps, first, last, *histograms, dict(zip(_FOLDED, counts, strict=True))))
