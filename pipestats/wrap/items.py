"""Reads by index from a map-style dataset, one item or many at a time."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

from pipestats.hooks import ask
from pipestats.measure.fingerprint import fingerprint
from pipestats.notices import pass_signal
from pipestats.stats import Kind
from pipestats.store import ThreadState, this_thread
from pipestats.wrap.call import Call
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.hot_path import measured_call
from pipestats.wrap.keys import KeyFinder, key_finder
from pipestats.wrap.open_item import BULK, Item
from pipestats.wrap.probe import Probe
from pipestats.wrap.record import look_at_unseen


def _item_probe(probe: Probe) -> Probe:
    if probe.items is None:
        probe.items = Probe(probe.tag, Kind.ITEM, probe.options)
    return probe.items


class _Reader(Cursor):
    """A dataset's cursor for reads by index. The thread's open `Item` holds the index."""

    __slots__ = ("keys",)
    keys: KeyFinder | None

    def show_key(self, state: ThreadState, index: int) -> None:
        if key := state.item.key(index):
            for handle in self.probe.handles:
                self.probe.guarded("its store", handle.show_key, state, index, key)

    @property
    def _pipestats(self) -> _Reader:
        return self

    def _call(self) -> Call:
        return Call(self.probe, this_thread().item.index)

    def _has_ended(self, error: BaseException) -> bool:
        # Without `__iter__`, Python iterates by reading until an IndexError.
        return isinstance(error, IndexError) and _is_past_end(self.target, this_thread().item.index)


def getitem(self: Any, index: Any) -> Any:
    cursor = self._pipestats
    target = cursor.target
    if type(index) is not int and _is_selection(target, index):
        if not cursor.probe.used:
            cursor.probe.touch("__getitem__")
        return target[index]
    reader = cursor.reader or _new_reader(cursor)
    state = this_thread()
    outer = state.item
    try:
        if type(index) is int and 0 <= index < 2**63:
            state.item = Item(reader.probe, index, reader.keys)
            if reader.keys:
                reader.show_key(state, index)
            element = measured_call(reader, index)
        elif index is None or _is_many(index):
            state.item = Item(reader.probe, BULK, reader.keys, index)
            element = _read_many(reader, index)
        else:
            state.item = Item(reader.probe, index, reader.keys)
            element = reader.call(reader.function, (index,))
        state.item, cursor.probe.used = outer, True
        return element
    except BaseException:
        state.item = outer
        raise


def _new_reader(cursor: Cursor) -> _Reader:
    read = functools.partial(operator.getitem, cursor.target)
    reader = _Reader(_item_probe(cursor.probe), cursor.target, read)
    reader.keys = key_finder(cursor.target)
    cursor.reader = (
        reader  # It comes last, so that no interrupt or other thread finds it half made.
    )
    return reader


def read_each(wrapper: Any, /, indices: Any) -> list[Any]:
    """`[wrapper[index] for index in indices]`, with the set-up done once."""
    cursor, state, samples = wrapper._pipestats, this_thread(), []
    reader, outer = cursor.reader or _new_reader(cursor), state.item
    probe, first = reader.probe, None
    item = Item(probe, None, reader.keys)
    item.unseen = [] if probe.may_look_later else None
    is_trial = probe.may_look_later is None
    try:
        state.item = item
        for index in indices:
            if type(index) is int and 0 <= index < 2**63:
                item.index, item.keyless = index, ()
                if reader.keys:
                    reader.show_key(state, index)
                samples.append(measured_call(reader, index))
            else:
                samples.append(wrapper[index])
            if is_trial and len(samples) == 1:
                first = fingerprint(samples[0])
        if is_trial and len(samples) > 1:  # A dataset may fill one buffer again for each sample.
            is_own = first is not None and samples[0] is not samples[1]
            probe.may_look_later = is_own and fingerprint(samples[0]) == first
    finally:
        try:
            look_at_unseen(item, state)
        finally:
            state.item = outer
    cursor.probe.used = True
    return samples


def _read_many(reader: _Reader, indices: Any) -> Any:
    """The result is one element, with a row for each index."""
    batch = _Reader(reader.probe, reader.target, reader.function)
    if indices is not None:
        rows = len(indices)
        batch.count_rows = lambda *_: rows
    return batch.call(batch.function, (indices,))


getitem.__name__ = "__getitem__"  # a bound method is pickled by this name


def _is_many(index: Any) -> bool:
    return type(index) in (list, range) or getattr(index, "ndim", None) == 1


def _is_selection(target: Any, index: Any) -> bool:
    """Whether the index is a slice, a mask or a table's columns. Such reads are not recorded."""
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
    except Exception as error:
        pass_signal(error)
        return True


def bulk(wrapper: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `__getitems__` or Grain's `_getitems`, measured."""
    if ask("only_loops", wrapper._pipestats.target):
        return functools.partial(read_each, wrapper)
    return functools.partial(_getitems, wrapper._pipestats.probe, method)


def _getitems(probe: Probe, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    indices = args[0] if args else next(iter(kwargs.values()), None)
    call, state = Call(_item_probe(probe), BULK), this_thread()
    keys = key_finder(getattr(method, "__self__", None))
    outer = state.item
    try:
        # Copied first, since a dataset may sort or use up its argument.
        asked = list(indices) if type(indices) is tuple or _is_many(indices) else None  # type: ignore[arg-type]
        state.item = Item(call.probe, BULK, keys, asked)
        call.begin()
        batch = method(*args, **kwargs)
        call.stop()
        if type(batch) is not list or (batch and _is_collated(batch, asked)):
            call.produce(batch, None if asked is None else len(asked))
        elif batch:
            unknown = [None] * len(batch)  # If samples were left out, we can't tell which.
            call.produce_each(batch, asked if asked and len(asked) == len(batch) else unknown)
        call.close()
    except BaseException as error:
        call.abort(error)
        call.close()
        raise
    finally:
        state.item = outer
    probe.used = True
    return batch


def _is_collated(batch: list[Any], asked: list[Any] | None) -> bool:
    """Whether a list holds columns, as `[inputs, labels]` does, rather than samples."""
    if asked is None or len(batch) == len(asked):
        return False
    try:
        return all(column.shape[0] == len(asked) for column in batch)
    except Exception as error:
        pass_signal(error)
        return False
