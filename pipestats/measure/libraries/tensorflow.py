"""TensorFlow's eager tensors, dense, ragged and sparse."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from pipestats.measure.blocks import Array, scan_numbers
from pipestats.measure.results import CLEAN, NonFinite
from pipestats.measure.rule import LAZY, Parts, Rule, position_step, unmeasurable

_widths: dict[int, int] = {}  # the bytes of a value, by its dtype's number


def _on_host(x: Any) -> bool:
    return ":CPU:" in x.backing_device


def _view(x: Any) -> Array:
    if not _on_host(x):
        # TensorFlow has no way to ask whether a result is ready without waiting for it.
        raise unmeasurable(x, "reading it would wait for its device")
    # The public numpy() copies.
    return np.asarray(x._numpy())


def _dtype_of(x: Any) -> Any:
    """A tensor's dtype is one of the library's own objects, and `==` on those is slow."""
    if (dtype := x.dtype) is tf.variant or dtype is tf.resource:
        raise unmeasurable(x, "it is a handle to values kept elsewhere")
    return dtype


def _size(x: Any) -> int:
    """The public `dtype`, its `size` and `shape` are Python code, which is slow after a read."""
    if (width := _widths.get(x._datatype_enum())) is None:
        if (dtype := _dtype_of(x)) is tf.string:
            view = _view(x)
            return sum(map(len, view.flat if view.ndim else [x._numpy()]))
        width = _widths[x._datatype_enum()] = int(dtype.size)
    for length in x._shape_tuple():  # `_num_elements` overflows at 2**31.
        width *= length
    return width


def _has_floats(x: Any) -> bool:
    dtype = _dtype_of(x)
    return bool(dtype.is_floating or dtype.is_complex)


def _scan(x: Any) -> NonFinite:
    return scan_numbers(_view(x)) if _has_floats(x) else CLEAN


def _scan_ragged(x: Any) -> NonFinite:
    def locate(at: tuple[int, ...]) -> str:
        for splits in map(_view, reversed(x.nested_row_splits)):
            row = int(np.searchsorted(splits, at[0], side="right")) - 1
            at = (row, at[0] - int(splits[row]), *at[1:])
        return position_step(at)

    return scan_numbers(_view(x.flat_values), locate=locate) if _has_floats(x) else CLEAN


def _scan_sparse(x: Any) -> NonFinite:
    if not _has_floats(x):
        return CLEAN
    return scan_numbers(_view(x.values), locate=lambda at: position_step(_view(x.indices)[at]))


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, tf.__internal__.EagerTensor):
        return Rule(_size, _scan, _size, may_serialize=_on_host, to_arrow=_view)
    if issubclass(cls, tf.RaggedTensor):
        return Rule(lambda x: Parts((x.flat_values, *x.nested_row_splits)), _scan_ragged)
    if issubclass(cls, tf.SparseTensor):
        return Rule(lambda x: Parts((x.values, x.indices)), _scan_sparse)
    # A symbolic tensor has no values yet, and reading a variable is recorded by a gradient tape.
    if issubclass(cls, (tf.Tensor, tf.Variable, tf.data.Dataset)):
        return LAZY
    return None
