"""What a library's value holds, in a form that `flatten` knows: an array, Arrow data or parts."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pipestats.measure.registry import MAX_CACHED_TYPES, RULES
from pipestats.measure.rule import Parts, same_as

_LONGEST_RANGE = 2**24  # A longer one would take too much memory as an array.


def contents(x: Any) -> Any:
    """It gives None, or raises, where the values are out of reach."""
    cls: Any = type(x)
    return _reader(cls)(x)


@lru_cache(MAX_CACHED_TYPES)
def _reader(cls: type) -> Callable[[Any], Any]:
    packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return next((_READERS[name] for name in packages if name in _READERS), _by_rule)


def _by_rule(x: Any) -> Any:
    rule = RULES[type(x)]
    if rule.to_arrow:
        return rule.to_arrow(x) if rule.may_serialize(x) else None
    if type(x) is range:
        return np.arange(x.start, x.stop, x.step) if len(x) <= _LONGEST_RANGE else None
    parts = rule.size(x)
    return parts if type(parts) is Parts else None


def _buffer(x: Any) -> Any:
    # A copy, since a held view keeps its owner from being resized.
    return np.array(x)


def _arrow(x: Any) -> Any:
    return same_as(x.as_py()) if hasattr(type(x), "as_py") else _by_rule(x)


def _datasets(x: Any) -> Any:
    """The scan's parts have the unread columns too, as Arrow data."""
    is_row = type(x).__module__.startswith("datasets.formatting")
    return RULES[type(x)].scan(x) if is_row else _by_rule(x)


def _pandas(x: Any) -> Any:
    import pandas as pd

    rule = RULES[type(x)]
    if rule.rows:
        return rule.scan(x)
    if isinstance(x, pd.RangeIndex | pd.arrays.SparseArray):
        return np.asarray(x)
    if isinstance(x, pd.Categorical) and x.categories.inferred_type.startswith("mixed"):
        return np.asarray(x, object)
    return _by_rule(x.to_timestamp() if isinstance(x, pd.arrays.PeriodArray) else x)


def _polars(x: Any) -> Any:
    import polars as pl
    import pyarrow as pa

    from pipestats.measure.libraries.polars import chunks

    if not isinstance(x, pl.Series):
        return _by_rule(x)
    if x.dtype == pl.Object:
        return np.fromiter(x.to_list(), object, len(x))
    return pa.chunked_array(chunks(x))  # Joining the chunks could use polars' thread pool.


def _protobuf(x: Any) -> Any:
    """`ListFields` leaves out a number that is 0, which would bend every figure."""
    if not hasattr(type(x), "ListFields"):
        return _by_rule(x)
    found = {f.name: getattr(x, f.name) for f in x.DESCRIPTOR.fields if not f.has_presence}
    found.update((field.name, value) for field, value in x.ListFields())
    return Parts(found.values(), found)


def _scipy(x: Any) -> Any:
    if not hasattr(type(x), "tocoo"):
        return _by_rule(x)
    return x.tocoo(copy=False).data


def _tensorflow(x: Any) -> Any:
    name = {"RaggedTensor": "flat_values", "SparseTensor": "values"}.get(type(x).__name__)
    return same_as(getattr(x, name)) if name else _by_rule(x)


def _lent(tensor: Any) -> Any:
    """`.numpy()` would make the tensor non-resizable for good."""
    return np.from_dlpack(tensor)


def _torch(x: Any) -> Any:
    import torch

    rule = RULES[type(x)]
    if not rule.to_arrow:
        return _by_rule(x)
    with torch._C.DisableTorchFunctionSubclass():
        if not x.is_cpu:
            return None
        x = x.detach()
        if x.is_nested:
            return Parts(x.unbind())
        if x.layout is not torch.strided:
            x = x._values() if x.layout is torch.sparse_coo else x.values()
        if x.dtype is torch.bool:  # Old releases of torch and numpy can't lend booleans.
            return _lent(x.view(torch.uint8)).view(np.bool_)
        # numpy lacks these types, and torch's own conversion would start threads.
        if x.dtype is torch.bfloat16:
            bits = _lent(x.view(torch.int16)).astype(np.int32)
            return np.asarray(bits << 16).view(np.float32)
        if x.dtype.is_floating_point and x.element_size() == 1:
            every = torch.arange(256, dtype=torch.uint8, device="cpu").view(x.dtype).float()
            return np.asarray(_lent(every)[_lent(x.view(torch.uint8))])
        return -_lent(torch._neg_view(x)) if x.is_neg() else _lent(x)


_READERS: dict[str, Callable[[Any], Any]] = {
    "array": _buffer,
    "datasets": _datasets,
    "google": _protobuf,
    "pandas": _pandas,
    "polars": _polars,
    "pyarrow": _arrow,
    "scipy": _scipy,
    "tensorflow": _tensorflow,
    "torch": _torch,
}
