"""Under `run --check`, passes over a transform's outputs that are like many before them.

An output's outline is taken at once, so a later transform that works in place can't change it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pipestats.measure.blocks import LONGEST_DOT, in_one_pass
from pipestats.measure.fields.summary import sums_of
from pipestats.measure.lending import usual_tensor
from pipestats.notices import pass_signal

# The checks need so many outputs to know what is usual, and so many alike to call a change lasting.
_FIRST_OF_ALL, _FIRST_ALIKE = 128, 24
_EVERY = 1024  # One in so many of the rest keeps what is usual the commonest.
_MOST_OUTLINES, _MOST_PARTS, _DEEPEST = 1000, 16, 3
_LARGEST = 2**24  # An array with more values might not fit in memory as a copy.
_FLOATS = frozenset(map(np.dtype, "fd"))

# From a value and the depth that is left to its types, shapes and magnitudes, or else to None.
Outliner = Callable[[Any, int], object]


class Thinning:
    def __init__(self) -> None:
        self._outputs = 0
        self._counts: dict[object, int] = {}  # by outline

    def skips(self, element: Any) -> bool:
        """An element that is skipped has no NaN, Inf or null."""
        self._outputs += 1
        try:
            outline = _outliners[type(element)](element, _DEEPEST)
        except Exception as error:  # The closer look says what is wrong.
            pass_signal(error)
            return False
        if outline is None:
            return False
        count = self._counts.get(outline, 0) + 1
        if count > 1 or len(self._counts) < _MOST_OUTLINES:
            self._counts[outline] = count
        return count > _FIRST_ALIKE and self._outputs > _FIRST_OF_ALL and count % _EVERY > 0


class _Outliners(dict[type, Outliner]):
    def __missing__(self, cls: type) -> Outliner:
        if cls is getattr(sys.modules.get("PIL.Image"), "Image", None):
            return self.setdefault(cls, _of_image)
        if cls is getattr(sys.modules.get("torch"), "Tensor", None):
            return self.setdefault(cls, _of_tensor)
        return lambda *_: None


def _of_image(image: Any, _: int) -> object:
    return None if (mode := image.mode) == "F" else (mode, image.size)


def _of_parts(x: Any, depth: int) -> object:
    cls = type(x)
    if not depth or len(x) > _MOST_PARTS:
        return None
    outline: list[object] = [cls]
    if cls is dict:
        if "input_ids" in x or "attention_mask" in x:  # Padding is counted in full.
            return None
        outline += x
        x = x.values()
    for part in x:
        if (found := _outliners[type(part)](part, depth - 1)) is None:
            return None
        outline.append(found)
    return tuple(outline)


def _of_tensor(x: Any, depth: int) -> object:
    if x.dtype is sys.modules["torch"].uint8 and not x.is_nested:
        return x.dtype, x.shape
    return None if (array := usual_tensor(x)) is None else _of_array(array, depth)


def _of_array(array: Any, _: int) -> object:
    """Bytes go by their shape, as images do. One sum shows both a NaN and the floats' magnitude."""
    dtype = array.dtype
    if dtype.char in "B?":
        return dtype, array.shape
    if dtype not in _FLOATS or array.size > _LARGEST:
        return None
    if array.size <= LONGEST_DOT:
        squares = float(np.vdot(array, array))
    elif figures := in_one_pass(array):
        squares = figures[3]
    else:
        with np.errstate(all="ignore"):
            squares = sums_of(array.ravel("K"), squares_only=True)[1]
    return (dtype, array.shape, math.frexp(squares)[1] // 2) if math.isfinite(squares) else None


_outliners = _Outliners(dict.fromkeys((dict, list, tuple), _of_parts))
_outliners.update(dict.fromkeys((str, bytes, bool), lambda x, _: type(x)))
_outliners[int] = lambda x, _: (int, x.bit_length())
_outliners[float] = lambda x, _: (float, math.frexp(x)[1]) if math.isfinite(x) else None
_outliners[np.ndarray] = _of_array
