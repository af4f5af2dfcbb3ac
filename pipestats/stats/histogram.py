"""A log-linear histogram of whole numbers (bytes or nanoseconds) that merges exactly."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

NANO = 10**9
MAX_VALUE = 2**50

# A bucket is a float64's exponent and top five mantissa bits: 32 per doubling, so that any value
# lies within 1.6% of its bucket's middle. Bucket 0 holds zero.
_SHIFT = 47
_OFFSET = 1023 * 32 - 2
_BUCKETS = 50 * 32 + 2
_UPPER = ((np.arange(_BUCKETS, dtype=np.int64) + _OFFSET + 1) << _SHIFT).view(np.float64)
_UPPER = _UPPER.astype(np.int64)


def _buckets(values: NDArray[np.float64]) -> NDArray[np.int64]:
    # One step down makes upper bounds inclusive, as Prometheus' `le` is.
    buckets = values.view(np.int64) - ((_OFFSET << _SHIFT) + 1)
    buckets >>= _SHIFT
    return buckets


@functools.lru_cache(1024)  # A stage's extremes are asked for again and again.
def _bucket_of(value: int) -> int:
    if value <= 0:
        return 0
    mantissa, exponent = math.frexp(value)
    return min(exponent * 32 + math.ceil(mantissa * 64) - 63, _BUCKETS - 1)


@functools.lru_cache(8)  # A scrape asks each stage for the same bounds.
def _buckets_of(bounds: tuple[int, ...]) -> NDArray[np.intp]:
    return np.array([_bucket_of(bound) for bound in bounds], np.intp)


@dataclass(frozen=True, repr=False, slots=True)
class Histogram:
    """A distribution. `min`, `max`, `mean`, `std` and quantiles are NaN while it is empty.

    The fields hold whole units; the properties give them divided by `scale`.
    """

    scale: int = 1
    count: int = 0
    total: int = 0
    lowest: int = 0
    highest: int = 0
    squares: float = 0.0
    counts: bytes = b""  # int64 for each bucket, from `lowest`'s to `highest`'s

    @classmethod
    def of(cls, values: NDArray[np.int64] | Sequence[int], scale: int = 1) -> Histogram:
        """The histogram of non-negative whole numbers."""
        whole = np.asarray(values, np.int64)
        count = len(whole)
        if not count:
            return cls(scale)
        low, high = int(whole[whole.argmin()]), int(whole[whole.argmax()])
        if low < 0:
            raise ValueError("a histogram takes no negative value")
        if low == high:
            counts = np.int64(count).tobytes()
            return cls(scale, count, low * count, low, low, float(low * low * count), counts)
        floats = whole.astype(np.float64)
        buckets = _buckets(floats)
        if low == 0 or high > MAX_VALUE:
            buckets = buckets.clip(0, _BUCKETS - 1)
        total = int(np.add.reduce(whole)) if high * count < 2**63 else sum(whole.tolist())
        squares = float(np.add.reduce(floats * floats))
        counts = np.bincount(buckets)[_bucket_of(low) :].astype(np.int64, copy=False).tobytes()
        return cls(scale, count, total, low, high, squares, counts)

    @classmethod
    def merged(cls, parts: Sequence[Histogram], scale: int) -> Histogram:
        parts = [part for part in parts if part.count]
        if len(parts) < 2:
            return parts[0] if parts else cls(scale)
        low, high = min([p.lowest for p in parts]), max([p.highest for p in parts])
        first = _bucket_of(low)
        counts = np.zeros(_bucket_of(high) + 1 - first, np.int64)
        count, total, squares = 0, 0, 0.0
        for part in parts:
            at = _bucket_of(part.lowest) - first
            counts[at : at + len(part.counts) // 8] += np.frombuffer(part.counts, np.int64)
            count, total, squares = count + part.count, total + part.total, squares + part.squares
        return cls(scale, count, total, low, high, squares, counts.tobytes())

    def __post_init__(self) -> None:
        width = _bucket_of(self.highest) + 1 - _bucket_of(self.lowest) if self.count else 0
        if len(self.counts) != 8 * width or self.scale < 1:
            raise ValueError("a histogram's buckets don't match its range")

    def check(self) -> Histogram:
        """Return the histogram, or raise a ValueError if its count and buckets disagree."""
        counts = np.frombuffer(self.counts, np.int64).tolist()
        if sum(counts) != self.count or min(counts, default=0) < 0 or self.squares < 0:
            raise ValueError("a histogram's buckets don't add up to its count")
        return self

    def _scaled(self, value: float) -> float:
        return value if self.scale == 1 else value / self.scale

    @property
    def sum(self) -> float:
        return self._scaled(self.total)

    @property
    def sum_squares(self) -> float:
        return self.squares / self.scale**2

    @property
    def min(self) -> float:
        return self._scaled(self.lowest) if self.count else math.nan

    @property
    def max(self) -> float:
        return self._scaled(self.highest) if self.count else math.nan

    @property
    def mean(self) -> float:
        return self.sum / self.count if self.count else math.nan

    @property
    def std(self) -> float:
        """The population standard deviation."""
        if not self.count:
            return math.nan
        variance = self.sum_squares / self.count - self.mean**2
        # The range bounds the rounding error of that difference.
        return min(math.sqrt(max(variance, 0.0)), (self.max - self.min) / 2)

    def quantile(self, q: float) -> float:
        """The least value with a share `q` of the samples at or below it, within 2%."""
        if not 0 <= q <= 1:
            raise ValueError(f"q must be between 0 and 1, not {q}")
        rank = math.ceil(q * self.count - 1e-9)
        if rank <= 1 or rank == self.count:
            return self.min if rank <= 1 else self.max
        low, high = self.bounds(int(self.dense().cumsum().searchsorted(rank)))
        return self._scaled(2 * low * high / (low + high) if low < high else low)

    def at_most(self, bounds: Sequence[int]) -> list[int]:
        """How many samples are at most each bound: exact for bounds of six significant bits."""
        counts: list[int] = self.dense().cumsum()[_buckets_of(tuple(bounds))].tolist()
        return counts

    def dense(self) -> NDArray[np.int64]:
        counts = np.zeros(_BUCKETS, np.int64)
        at = _bucket_of(self.lowest)
        counts[at : at + len(self.counts) // 8] = np.frombuffer(self.counts, np.int64)
        return counts

    def bounds(self, bucket: int) -> tuple[int, int]:
        low = int(_UPPER[bucket - 1]) + 1 if bucket else 0
        high = int(_UPPER[bucket]) if bucket < _BUCKETS - 1 else self.highest
        return max(low, self.lowest), min(high, self.highest)

    def __add__(self, other: Histogram) -> Histogram:
        if other.scale != self.scale:
            raise ValueError("histograms of different units can't be merged")
        return self.merged([self, other], self.scale)

    def __sub__(self, earlier: Histogram) -> Histogram:
        """What came since `earlier`. Its extremes are bucket bounds."""
        if not earlier.count:
            return self
        counts, at = self.dense(), _bucket_of(earlier.lowest)
        overlap = counts[at : at + len(earlier.counts) // 8]
        overlap -= np.frombuffer(earlier.counts, np.int64)
        if overlap[overlap.argmin()] < 0:
            raise ValueError("it holds samples that the later one lacks")
        used = counts.astype(bool).nonzero()[0]
        if not len(used):
            return Histogram(self.scale)
        first, last = int(used[0]), int(used[-1])
        return Histogram(
            self.scale,
            self.count - earlier.count,
            self.total - earlier.total,
            self.bounds(first)[0],
            self.bounds(last)[1],
            max(self.squares - earlier.squares, 0.0),
            counts[first : last + 1].tobytes(),
        )

    def __repr__(self) -> str:
        return f"Histogram(count={self.count}, sum={self.sum}, min={self.min}, max={self.max})"
