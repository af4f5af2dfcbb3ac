"""Two summaries of bounded size that merge: one for quantiles, one for distinct values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A quantile sketch is a tuple of levels. Each holds sorted float64 points, and a point on level n
# stands for 2**n values. A level that grows past this many hands every other point up.
_POINTS = 256
_LEVELS = 10  # Levels further below the top hold under 1% of the weight, and are thinned early.
_BITS = 13  # The distinct sketch is a HyperLogLog, whose standard error is then 1.2%.
REGISTERS = 2**_BITS
_BLOCK = 2**13  # Longer temporary arrays come from the system each time, and take page faults.

Levels = tuple[bytes, ...]


def _thinned(points: NDArray[Any], step: int, salt: int = 0) -> NDArray[np.float64]:
    """The offset varies with the data, so that errors cancel and no generator is needed."""
    offset = hash((float(points[len(points) // 3]), len(points), salt)) // 7 % step
    return points[offset::step].astype(np.float64)


def levels_of(ordered: NDArray[Any], level: int = 0, salt: int = 0) -> Levels:
    """The sketch of sorted values, each of which stands for 2**level."""
    if not len(ordered):
        return ()
    shift = ((len(ordered) - 1) // _POINTS).bit_length()
    return (*[b""] * (level + shift), _thinned(ordered, 2**shift, salt).tobytes())


def merged_levels(parts: Sequence[Levels], salt: int) -> Levels:
    if len(parts := [part for part in parts if part]) < 2:
        return parts[0] if parts else ()
    top, levels, carried = max(map(len, parts)), list[bytes](), b""
    while len(levels) < top or carried:
        level = len(levels)
        pieces = [piece for part in parts for piece in (*part[level : level + 1],) if piece]
        pieces, carried = [*pieces, carried] if carried else pieces, b""
        data = b"".join(pieces)
        crowded = len(data) > 8 * (_POINTS if level >= top - _LEVELS else 1)
        if len(pieces) > 1 or crowded:
            points = np.sort(np.frombuffer(data))
            if crowded:
                odd = len(points) % 2  # A point left over stays, or its weight would be lost.
                carried, points = _thinned(points[odd:], 2, salt + level).tobytes(), points[:odd]
            data = points.tobytes()
        levels.append(data)
    return tuple(levels)


def weighted(levels: Levels) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The sorted points, and the share of all values that lies at or below each."""
    points = np.frombuffer(b"".join(levels))
    weights = np.repeat(2.0 ** np.arange(len(levels)), [len(level) // 8 for level in levels])
    order = points.argsort()
    return points[order], weights[order].cumsum() / weights.sum()


def registers_of(keys: NDArray[np.uint64]) -> bytes:
    """The distinct sketch of these 64-bit keys, which need not be well spread."""
    registers = np.zeros(REGISTERS, np.uint8)
    for start in range(0, len(keys), _BLOCK):
        mixed = keys[start : start + _BLOCK] + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((32, 0xD6E8FEB86659FD93), (29, 0xBF58476D1CE4E5B9)):
            mixed ^= mixed >> np.uint64(shift)
            mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(32)
        rest = (mixed >> np.uint64(_BITS)).view(np.int64).astype(np.float64)
        ranks = (65 - _BITS - np.frexp(rest)[1]).astype(np.uint8)
        np.maximum.at(registers, mixed.view(np.int64) & (REGISTERS - 1), ranks)
    return registers.tobytes()


def merged_registers(parts: Sequence[bytes]) -> bytes:
    if len(parts := [part for part in parts if part]) < 2:
        return parts[0] if parts else b""
    return bytes(np.frombuffer(b"".join(parts), np.uint8).reshape(-1, REGISTERS).max(axis=0))


def distinct_in(registers: bytes) -> int:
    """Ertl's estimator, which unlike the original has no bias between small and large counts."""
    ranks = np.bincount(np.frombuffer(registers, np.uint8)).tolist()
    empty = ranks[0] / REGISTERS
    if empty == 1:
        return 0
    series = empty + sum(empty ** (2**k) * 2 ** (k - 1) for k in range(1, 24))
    total = REGISTERS * series + sum(count / 2**rank for rank, count in enumerate(ranks) if rank)
    return round(float(REGISTERS**2 / (2 * math.log(2)) / total))
