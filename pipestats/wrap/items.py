"""Reads by index from a map-style dataset, one item or many at a time."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from pipestats.wrap.call import BULK, Call
from pipestats.wrap.probe import Probe


def _item_probe(probe: Probe) -> Probe:
    if probe.items is None:
        probe.items = Probe(probe.tag, "item", probe.options)
    return probe.items


def getitem(self: Any, index: Any) -> Any:
    cursor = self._pipestats
    target, rows = cursor.target, None
    if type(index) is not int:
        if _is_selection(target, index):
            if not cursor.probe.used:
                cursor.probe.touch("__getitem__")
            return target[index]
        rows = len(index) if _is_many(index) else None
    call = Call(_item_probe(cursor.probe), BULK if index is None or rows is not None else index)
    try:
        call.begin()
        element = target[index]
        call.stop()
        call.produce(element, rows)
        call.close()
    except BaseException as error:
        # Without `__iter__`, Python iterates by reading until an IndexError.
        past_end = isinstance(error, IndexError) and _is_past_end(target, index)
        call.abort(error, IndexError if past_end else None)
        call.close()
        raise
    cursor.probe.used = True
    return element


getitem.__name__ = "__getitem__"  # a bound method is pickled by this name


def _is_many(index: Any) -> bool:
    return type(index) in (list, range) or getattr(index, "ndim", None) == 1


def _is_selection(target: Any, index: Any) -> bool:
    """A slice or mask of a dataset, or a table's columns, is no element."""
    if type(index) is tuple:
        return any(part is ... or isinstance(part, slice) for part in index)
    if type(index) is list and index:
        index = index[0]
    if isinstance(index, str):
        return hasattr(type(target), "__iter__") and not isinstance(target, Mapping)
    if isinstance(index, numbers.Integral):
        return isinstance(index, bool)
    return index is ... or isinstance(index, slice) or "bool" in str(getattr(index, "dtype", ""))


def _is_past_end(target: Any, index: Any) -> bool:
    if hasattr(type(target), "__iter__") or type(index) is not int:
        return False
    try:
        return index == len(target)
    except Exception:
        return True


def bulk(wrapper: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `__getitems__` or Grain's `_getitems`, measured."""
    return functools.partial(_getitems, wrapper._pipestats.probe, method)


def _getitems(probe: Probe, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    indices = args[0] if args else next(iter(kwargs.values()), None)
    call = Call(_item_probe(probe), BULK)
    try:
        # Copied first, since a dataset may sort or use up its argument.
        asked = list(indices) if type(indices) is tuple or _is_many(indices) else None  # type: ignore[arg-type]
        call.begin()
        batch = method(*args, **kwargs)
        call.stop()
        if type(batch) is not list or (batch and _is_collated(batch, asked)):
            call.produce(batch, None if asked is None else len(asked))
        elif batch:
            unknown = [None] * len(batch)  # where samples were left out, no index is sure
            call.produce_each(batch, asked if asked and len(asked) == len(batch) else unknown)
        call.close()
    except BaseException as error:
        call.abort(error)
        call.close()
        raise
    probe.used = True
    return batch


def _is_collated(batch: list[Any], asked: list[Any] | None) -> bool:
    """Whether a list holds columns, as `[inputs, labels]` does, rather than samples."""
    if asked is None or len(batch) == len(asked):
        return False
    try:
        return all(column.shape[0] == len(asked) for column in batch)
    except Exception:
        return False
