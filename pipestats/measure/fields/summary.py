"""From a field's values to its statistics."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from pipestats.measure.blocks import Array, in_one_pass
from pipestats.measure.fields.values import Values
from pipestats.stats import Histogram, sketches
from pipestats.stats.fields import MOST_COUNTS, FieldStats

LARGE = 2**14  # An array of two or more dimensions with more values than this is not sorted.
_SAMPLE = 256  # About so many of a large array's values stand for it in the quantiles.
_ROW = 4096  # float32 sums stay accurate over so few values, and BLAS starts no thread for them.
# Sums of squares give the spread while the mean squared is under this many times the variance.
_NEAR_ZERO = 16
_SMALLEST, _LARGEST = 1e-12, 1e15  # Between these, float32 holds the squares and their sums.
_ONES = np.ones(_ROW, np.float32)
_LARGEST_WHOLE = 2**53
# The dot product of each row. numpy has `vecdot` from version 2.
_dots: Any = getattr(np, "vecdot", lambda a, b: (a[..., None, :] @ b[..., None]).ravel())


def is_large(numbers: Array) -> bool:
    return numbers.ndim > 1 and numbers.size > LARGE


def sample_of(numbers: Array) -> Array:
    """A copy of values from all over the array."""
    places = sample_places(numbers.size)
    source = numbers.ravel("K") if numbers.flags.forc else numbers.flat
    return cast(Array, source[places])


def _level(size: int) -> int:
    """The power of two that each value of a sample stands for."""
    return (size // _SAMPLE).bit_length()


@lru_cache(64)
def sample_places(size: int) -> Array:
    level = _level(size)
    steps = np.arange(size >> level)
    # A fixed step could stay in one column or channel, so each place moves on by a varying amount.
    return np.asarray((steps << level) + (steps * 2654435761 >> 7) % 2**level)


def summarize(values: Values, salt: int = 0) -> tuple[FieldStats, Array]:
    """The statistics, without dtypes and shapes, and the sorted finite numbers or a sample."""
    found: dict[str, Any] = {"count": values.count, "nulls": values.nulls}
    if len(values.lengths):
        found["lengths"] = Histogram.of(values.lengths)
    numbers, ordered = values.numbers, np.empty(0)
    if numbers is not None and numbers.size:
        numbers = numbers.view(np.uint8) if numbers.dtype.kind == "b" else numbers
        is_bytes = numbers.dtype == np.uint8 and is_large(numbers)
        ordered = (_counted if is_bytes else _sorted)(numbers, found, salt)
    if not values.texts:
        if values.others:  # They weren't read, so they can't be told apart.
            found.update(whole=None, registers=None)
        return FieldStats(**found), ordered
    data: list[Any] = [
        x.encode(errors="surrogatepass") if type(x) is str else x for x in values.texts
    ]
    registers = sketches.registers_of(np.fromiter(map(zlib.crc32, data), np.uint64, len(data)))
    if "finite" in found:
        texts = FieldStats(whole=None, registers=registers)
        return FieldStats.merged([FieldStats(**found), texts]), ordered
    return FieldStats(**found, whole=None, registers=registers), ordered


def _sorted(numbers: Array, found: dict[str, Any], salt: int) -> Array:
    """One sort gives the extremes, the quantiles and the distinct values."""
    ordered = np.sort(numbers, None, "stable" if numbers.itemsize == 1 else None)  # a radix sort
    if ordered.dtype.kind == "f" and not np.isfinite(ordered[[0, -1]]).all():
        found["nan"] = int(np.count_nonzero(np.isnan(ordered)))
        ordered = ordered[np.isfinite(ordered)]
        found["inf"] = numbers.size - found["nan"] - len(ordered)
    if len(ordered):
        is_edge = np.ones(len(ordered) + 1, bool)
        np.not_equal(ordered[1:], ordered[:-1], out=is_edge[1:-1])
        edges = is_edge.nonzero()[0]
        _from_counts(ordered[edges[:-1]], edges[1:] - edges[:-1], found)
        found["levels"] = sketches.levels_of(ordered, salt=salt)
    return ordered


def _from_counts(distinct: Array, counts: Array, found: dict[str, Any]) -> None:
    floats, finite = np.add(distinct, 0.0, dtype=np.float64), int(np.add.reduce(counts))
    low, high = distinct[0].item(), distinct[-1].item()
    # Scaled, since squares of huge numbers would overflow, with a warning from numpy.
    scale = max(abs(float(low)), abs(float(high)), 1.0) if max(-low, high) > 1e100 else 1.0
    middle = float(floats[len(floats) // 2])
    offsets = (floats if scale == 1 else floats / scale) - middle / scale
    shift = float(np.einsum("i,i", offsets, counts)) / finite  # Unlike `dot`, it starts no thread.
    offsets -= shift
    center = middle + shift * scale
    squares = float(np.einsum("i,i,i", offsets, offsets, counts)) * scale * scale
    found.update(finite=finite, lowest=low, highest=high, center=center, squares=squares)
    few = len(distinct) <= MOST_COUNTS and max(-low, high) < _LARGEST_WHOLE
    # pandas turns whole numbers to floats where one is missing, and they are still counted.
    if few and (distinct.dtype.kind != "f" or (floats == np.rint(floats)).all()):
        found["whole"] = dict(zip(distinct.astype(np.int64).tolist(), counts.tolist(), strict=True))
    else:
        exact = distinct.dtype.kind != "f" and max(-low, high) >= _LARGEST_WHOLE
        keys = distinct.astype(np.uint64) if exact else floats.view(np.uint64)
        found.update(whole=None, registers=sketches.registers_of(keys))


def _counted(numbers: Array, found: dict[str, Any], salt: int) -> Array:
    """Bytes are counted in place of a sort."""
    counts = np.bincount(flat := numbers.ravel("K"))
    _from_counts(np.flatnonzero(counts), counts[counts > 0], found)
    sample = np.sort(sample_of(flat))
    found["levels"] = sketches.levels_of(sample, _level(flat.size), salt)
    return sample


class Digest(NamedTuple):
    """What is kept of a large array of finite floats."""

    sample: Array
    size: int
    lowest: float
    highest: float
    center: float
    squares: float


def digest(numbers: Array) -> Digest | None:
    """A few passes in place of a sort. None where they wouldn't be exact."""
    flat = numbers.ravel("K")
    low, high, total, squares = in_one_pass(flat) or (*_extremes(flat), *sums_of(flat))
    is_usual = _SMALLEST < max(high, -low) < _LARGEST or low == high == 0
    if not (is_usual and math.isfinite(total)):
        return None
    center, squares = _moments(flat.size, total, squares)
    if center * center * flat.size > _NEAR_ZERO * squares:
        shift, squares = _moments(flat.size, *sums_of(flat - flat.dtype.type(center)))
        center = float(flat.dtype.type(center)) + shift
    return Digest(flat.take(sample_places(flat.size)), flat.size, low, high, center, squares)


def of_digests(digests: Sequence[Digest], salt: int) -> FieldStats:
    """The statistics of arrays of one size."""
    samples, sizes, lows, highs, centers, squares = zip(*digests, strict=True)
    count, means = sum(sizes), np.array(centers)
    levels = sketches.levels_of(np.sort(np.concatenate(samples)), _level(sizes[0]), salt)
    moments = float(means.mean()), sum(squares) + count * float(means.var())
    return FieldStats(
        count,
        0,
        0,
        0,
        count,
        min(lows),
        max(highs),
        *moments,
        whole=None,
        levels=levels,
        registers=None,
    )


@lru_cache(64)
def _ones(size: int) -> Array:
    """A row of ones. Its length divides the size if it can, which leaves no rest."""
    return _ONES[: next((n for n in range(_ROW, _ROW // 4, -1) if not size % n), _ROW)]


def sums_of(flat: Array, squares_only: bool = False) -> tuple[float, float]:
    """The sum of the values and that of their squares, by a dot product for each row.

    That is twice as quick as einsum, but it obeys `np.errstate`.
    """
    ones, total, squares = _ones(flat.size), 0.0, 0.0
    if rest := flat.size % len(ones):
        flat, last = flat[:-rest], flat[-rest:].astype(np.float64)
        total, squares = float(last.sum()), float(last @ last)
    rows = flat.reshape(-1, len(ones))
    squares += sum(_dots(rows, rows).tolist())
    return total if squares_only else total + sum(_dots(rows, ones).tolist()), squares


def _extremes(flat: Array) -> tuple[float, float]:
    return float(np.minimum.reduce(flat)), float(np.maximum.reduce(flat))


def _moments(count: int, total: float, squares: float) -> tuple[float, float]:
    """The mean, and the squares of the distances from it."""
    return total / count, max(squares - total * total / count, 0.0)
