"""scipy's sparse arrays and matrices: their stored values and indices."""

from __future__ import annotations

from itertools import chain, islice
from typing import Any

import numpy as np
import scipy.sparse

from pipestats.measure.blocks import BLOCK, Array, scan_numbers
from pipestats.measure.results import NonFinite, add_up
from pipestats.measure.rule import Rule, leaf, position_step
from pipestats.measure.walk import MAX_LEAVES, too_many_leaves

_BASES = tuple(
    getattr(scipy.sparse, name, scipy.sparse.spmatrix) for name in ("sparray", "spmatrix")
)


def _coordinates(x: Any) -> tuple[Array, ...]:
    return tuple(getattr(x, "coords", None) or (x.row, x.col))


def _size(x: Any) -> int:
    if x.format in ("lil", "dok"):
        # These hold Python objects; they are sized as COO would store them.
        index_bytes = 4 if max(x.shape) < 2**31 else 8
        return int(x.nnz * (x.dtype.itemsize + len(x.shape) * index_bytes))
    if x.format == "coo":
        return int(x.data.nbytes + sum(axis.nbytes for axis in _coordinates(x)))
    if x.format == "dia":
        return int(x.data.nbytes + x.offsets.nbytes)
    used = x.indptr[-1]
    return int(x.data[:used].nbytes + x.indices[:used].nbytes + x.indptr.nbytes)


def _compressed_position(x: Any, at: tuple[int, ...]) -> tuple[int, ...]:
    major, minor = int(np.searchsorted(x.indptr, at[0], side="right")) - 1, int(x.indices[at[0]])
    if x.format == "bsr":
        return major * x.blocksize[0] + at[1], minor * x.blocksize[1] + at[2]
    if len(x.shape) == 1:
        return (minor,)
    return (major, minor) if x.format == "csr" else (minor, major)


def _scan_diagonal(x: Any, values: Array, offset: int) -> NonFinite:
    # The ends of a diagonal lie outside the matrix, and may hold anything.
    first, stop = max(0, offset), max(0, min(x.shape[1], x.shape[0] + offset))
    return scan_numbers(
        values[first:stop], locate=lambda at: position_step((first + at[0] - offset, first + at[0]))
    )


def _scan_objects(x: Any) -> NonFinite:
    if x.nnz > MAX_LEAVES:
        raise too_many_leaves()
    values = chain.from_iterable(x.data) if x.format == "lil" else iter(x.values())

    def scan(start: int) -> NonFinite:
        block = np.fromiter(islice(values, BLOCK), x.dtype)
        return scan_numbers(block, locate=lambda at: _nth_position(x, start + at[0]))

    return add_up([("", scan(start)) for start in range(0, x.nnz, BLOCK)])


def _nth_position(x: Any, n: int) -> str:
    if x.format == "lil":
        keys = ((row, column) for row, columns in enumerate(x.rows) for column in columns)
    else:
        keys = x.keys()
    return position_step(np.atleast_1d(next(islice(keys, n, None))))


def _scan(x: Any) -> NonFinite:
    if x.format in ("lil", "dok"):
        return _scan_objects(x)
    if x.format == "coo":
        axes = _coordinates(x)
        return scan_numbers(x.data, locate=lambda at: position_step(axis[at] for axis in axes))
    if x.format == "dia":
        diagonals = zip(x.data, x.offsets.tolist(), strict=True)
        return add_up([("", _scan_diagonal(x, values, offset)) for values, offset in diagonals])
    values = x.data[: x.indptr[-1]]
    return scan_numbers(values, locate=lambda at: position_step(_compressed_position(x, at)))


def rule_for(cls: type) -> Rule | None:
    return leaf(_size, _scan) if issubclass(cls, _BASES) else None
