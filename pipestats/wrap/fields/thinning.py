"""Under `run --check`, passes over a transform's outputs that are like many before them.

An output's outline is taken at once, so a later transform that works in place can't change it.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from pipestats.measure.fields.libraries import usual_tensor

# The checks need so many outputs to know what is usual, and so many alike to call a change lasting.
_FIRST_OF_ALL, _FIRST_ALIKE = 128, 24
_EVERY = 128  # One in so many of the rest keeps what is usual the commonest.
_MOST_OUTLINES, _MOST_PARTS, _DEEPEST = 1000, 16, 3
_LARGEST = 2**24  # An array with more values might not fit in memory as a copy.


class Thinning:
    def __init__(self) -> None:
        self._outputs = 0
        self._counts: dict[object, int] = {}  # by outline

    def skips(self, element: Any) -> bool:
        """An element that is skipped has no NaN, Inf or null."""
        self._outputs += 1
        if (outline := _outline(element, _DEEPEST)) is None:
            return False
        count = self._counts.get(outline, 0) + 1
        if count > 1 or len(self._counts) < _MOST_OUTLINES:
            self._counts[outline] = count
        return count > _FIRST_ALIKE and self._outputs > _FIRST_OF_ALL and count % _EVERY > 0


def _outline(x: Any, depth: int) -> object:
    """Types, shapes and magnitudes, or None for a value that needs a closer look."""
    cls = type(x)
    if cls is dict or cls is tuple or cls is list:
        # Padding and ignored labels are counted in full.
        is_text = cls is dict and ("input_ids" in x or "attention_mask" in x)
        if is_text or not depth or len(x) > _MOST_PARTS:
            return None
        parts = [_outline(part, depth - 1) for part in (x.values() if cls is dict else x)]
        return None if None in parts else (cls, *parts, *(x if cls is dict else ()))
    if cls is int:
        return cls, x.bit_length()
    if cls is float:
        return (cls, math.frexp(x)[1]) if math.isfinite(x) else None
    if cls is str or cls is bytes or cls is bool:
        return cls
    if cls is getattr(sys.modules.get("PIL.Image"), "Image", None):
        return None if x.mode == "F" else (x.mode, x.size)
    if cls is getattr(sys.modules.get("torch"), "Tensor", None):
        if x.dtype is sys.modules["torch"].uint8 and not x.is_nested:
            return x.dtype, x.shape
        cls = type(x := usual_tensor(x))
    return _of_array(x) if cls is np.ndarray and x.size <= _LARGEST else None


def _of_array(array: Any) -> object:
    """Bytes go by their shape, as images do. One sum shows both a NaN and the floats' magnitude."""
    dtype = array.dtype
    if dtype.char in "B?":
        return dtype, array.shape
    if dtype.char not in "fd" or not dtype.isnative:
        return None
    flat = array.ravel("K")
    squares = np.einsum("i,i->", flat, flat)
    return (dtype, array.shape, math.frexp(squares)[1] // 2) if math.isfinite(squares) else None
