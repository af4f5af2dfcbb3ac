"""Scanning a dense array of numbers in bounded memory, for any library with a numpy view."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np

from pipestats.compiled import compiled
from pipestats.measure.results import CLEAN, Kind, NonFinite
from pipestats.measure.rule import position_step

Array = np.ndarray[Any, Any]
Locate = Callable[[tuple[int, ...]], str]
Classify = Callable[[Array], tuple[Array, Array] | None]
"""Gives a block's NaN and Inf masks, or None where it can tell cheaply that both are empty."""

# Values per block: a block stays in the cache between the passes over it.
BLOCK = 1 << 18

# OpenBLAS starts threads for a dot product of more than 10,000 values.
LONGEST_DOT = 8192

_FLOAT32, _floats = np.dtype(np.float32), compiled("pipestats.measure._floats")


def in_one_pass(a: Array) -> tuple[float, float, float, float] | None:
    """The least value, the greatest, the sum and the sum of squares, if compiled code can tell."""
    return _floats.figures(a) if _floats and a.dtype is _FLOAT32 else None


def blocks(shape: tuple[int, ...], limit: int = BLOCK) -> Iterator[tuple[Any, ...]]:
    """Indexes that cut an array into views of at most `limit` values, in row-major order."""
    if prod(shape) <= limit:
        yield (...,)
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= limit)
    step = limit // prod(shape[axis + 1 :])
    for outer in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def unravel(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, shape)))


def surely_finite(a: Array) -> bool:
    """One read of a float32, float64 or complex array. False only means that it may not be finite.

    That is the answer after an overflow, and for a large broadcast array, which is not read.
    Unlike `sum` and `dot`, no call here warns or obeys `np.errstate`.
    """
    if a.size <= LONGEST_DOT:
        return cmath.isfinite(np.vdot(a, a))
    if a.size <= BLOCK and (figures := in_one_pass(a)):  # It has less code to load than einsum.
        return cmath.isfinite(figures[2])
    if not a.flags.forc:
        if a.size > BLOCK and 0 in a.strides:
            return False
        return cmath.isfinite(np.einsum(a, range(a.ndim), ()))
    # Two streams from memory are faster than one, and a product keeps NaN and Inf (0 * Inf is NaN).
    flat, half = a.ravel("K"), (a.size + 1) // 2
    return cmath.isfinite(np.einsum("i,i->", flat[:half], flat[-half:]))


def classify_floats(block: Array) -> tuple[Array, Array] | None:
    with np.errstate(all="ignore"):
        finite = np.isfinite(block)
        if finite.all():
            return None
        nan = np.isnan(block)
    # A complex value with both a NaN and an infinite part counts once, as NaN.
    return nan, ~(finite | nan)


def classify_16_bits(infinity: int) -> Classify:
    """For 16-bit floats, which numpy converts slowly, by their bits: `infinity` is that of +Inf."""

    def classify(block: Array) -> tuple[Array, Array] | None:
        bits = block.view(np.dtype(np.uint16).newbyteorder(block.dtype.byteorder))
        magnitude = bits & np.uint16(0x7FFF)
        if magnitude.max() < infinity:
            return None
        return magnitude > infinity, magnitude == infinity

    return classify


def scan_blocks(
    a: Array,
    classify: Classify = classify_floats,
    mask: Array | None = None,
    locate: Locate = position_step,
) -> NonFinite:
    """Count exactly, leaving out the values where `mask` is true."""
    if not a.size:
        return CLEAN
    repeats = 1
    if mask is None and 0 in a.strides:
        # A broadcast array can be far larger than memory: read each stored value once.
        stored = a[tuple(slice(None if stride else 1) for stride in a.strides)]
        a, repeats = stored, a.size // stored.size
    nans = infs = start = 0
    path = None
    kind: Kind | None = None
    for index in blocks(a.shape):
        block = a[index]
        masks = classify(block)
        if masks is not None:
            nan, inf = masks
            if mask is not None:
                nan, inf = nan & ~mask[index], inf & ~mask[index]
            nans += int(np.count_nonzero(nan))
            infs += int(np.count_nonzero(inf))
            if path is None and (nans or infs):
                first = int(np.argmax(nan | inf))
                path = locate(unravel(start + first, a.shape))
                kind = "nan" if np.ravel(nan)[first] else "inf"
        start += block.size
    return CLEAN if path is None else NonFinite(nans * repeats, infs * repeats, 0, path, kind)


_classify_float16 = classify_16_bits(infinity=0x7C00)
classify_bfloat16 = classify_16_bits(infinity=0x7F80)


def scan_numbers(a: Array, mask: Array | None = None, locate: Locate = position_step) -> NonFinite:
    """Scan a plain array of any numeric dtype."""
    dtype = a.dtype
    if dtype.type.__module__ == "ml_dtypes":
        if "int" in dtype.name:
            return CLEAN
        classify = classify_bfloat16 if dtype.name == "bfloat16" else classify_floats
        return scan_blocks(a, classify, mask, locate)
    if dtype.kind not in "fc":
        return CLEAN
    if dtype.char == "e":
        return scan_blocks(a, _classify_float16, mask, locate)
    # Swapped bytes would need a cast, which warns of a signalling NaN.
    if dtype.char in "fdFD" and dtype.isnative and surely_finite(a):
        return CLEAN
    return scan_blocks(a, classify_floats, mask, locate)
