"""`watch`: the methods through which an iterable hands out elements, measured."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from pipestats.aggregators import Aggregators
from pipestats.notices import check_name, disabled
from pipestats.wrap import loaders, proxy
from pipestats.wrap.call import BULK, Call
from pipestats.wrap.cursor import Cursor, measured
from pipestats.wrap.options import Options, checked
from pipestats.wrap.probe import Probe

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


def watch(iterable: T, tag: str, **options: Unpack[Options]) -> T:
    """A stand-in for `iterable` that records each element under `tag`, and changes nothing.

    It takes any iterable, async iterable, map-style dataset, loader or reader. The options are
    `aggregator`, `size`, `on_nonfinite`, `rows`, `key` and `by`.
    """
    check_iterable(iterable, ("__iter__", "__aiter__", "__getitem__", "__next__", "__anext__"))
    if disabled():
        check_name("tag", tag)
        checked(options)
        return iterable
    probe = Probe(tag, "loader" if loaders.is_loader(iterable) else "iterator", options)
    return stand_in(iterable, probe)  # type: ignore[no-any-return]


def check_iterable(iterable: object, methods: Iterable[str]) -> None:
    cls = type(iterable)
    if not any(getattr(cls, name, None) for name in methods):
        hint = "; call it first, or use stage()" if callable(iterable) else ""
        raise TypeError(f"iterable must be an iterable or a dataset, not {cls.__name__}{hint}")


def bytes_produced_stats(tag: str, aggregator: Aggregators = None) -> Callable[[T], T]:
    """A transformation that records each element's size under `tag`, as in tf.data."""
    return _transformation(tag, aggregator=aggregator)


def latency_stats(tag: str, aggregator: Aggregators = None) -> Callable[[T], T]:
    """A transformation that records each element's latency under `tag`, and takes no size."""
    return _transformation(tag, aggregator=aggregator, size=None)


def _transformation(tag: str, **options: Any) -> Callable[[T], T]:
    checked(options)
    return functools.partial(watch, tag=check_name("tag", tag), **options)


def stand_in(target: Any, probe: Probe, index: int = 0) -> Any:
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(target, arrow.RecordBatchReader) and not proxy.is_wrapper(target):
        # Arrow reads from C++, past any stand-in, so it gets a real reader.
        batches = _iterator(Cursor(probe, target), iter(target))
        reader = arrow.RecordBatchReader.from_batches(target.schema, batches)
        proxy.originals[reader] = target
        return reader
    cursor = Cursor(probe, target, ends=StopIteration)
    cursor.index = index
    return _iterator(cursor, target)


def _iterator(cursor: Cursor, target: Any) -> Any:
    cursor.target, cursor.ends, cls = target, StopIteration, type(target)
    if hasattr(cls, "__next__"):
        cursor.function = target.__next__
    elif hasattr(cls, "__anext__"):
        cursor.ends = StopAsyncIteration
    return proxy.make(cursor, _METHODS, stand_in)


def _passes(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def begin_pass(self: Any) -> Any:
        cursor = self._pipestats
        source, cls = cursor.target, type(cursor.target)
        if not (hasattr(cls, "__next__") or hasattr(cls, "__anext__")):
            fresh = Cursor(cursor.probe, None, ends=StopIteration)
            if cursor.probe.kind == "loader":
                fresh.count_rows = loaders.row_counter(source, fresh)
            return _iterator(fresh, fresh.open(start, source))
        # An iterator. Its `__iter__` may do nothing, rewind it, or make another.
        if cls.__module__ == "builtins":
            return self
        fresh = Cursor(cursor.probe, None, ends=StopIteration)
        iterator = fresh.open(start, source)
        if iterator is not source:
            return _iterator(fresh, iterator)
        if cursor.ended or not cursor.index:
            carried = cursor.carried + fresh.carried, cursor.carried_inner + fresh.carried_inner
            cursor.restart()
            cursor.carried, cursor.carried_inner = carried
        return self

    return begin_pass


def _anext(self: Any) -> Any:
    cursor = self._pipestats
    if cursor.ends is not StopAsyncIteration:  # it is a sync iterator as well
        cursor = Cursor(cursor.probe, cursor.target, ends=StopAsyncIteration)
    return cursor.wait(cursor.target.__anext__)


def _resumes(name: str) -> property:
    """`send`, `throw` and their async forms yield elements too, but only on generators."""

    def get(self: Any) -> Any:
        cursor, cls = self._pipestats, type(self._pipestats.target)
        method = proxy.read(self, name)
        if name.startswith("a"):
            is_generator = hasattr(cls, "asend") and hasattr(cls, "athrow")
            return functools.partial(cursor.wait, method) if is_generator else method
        is_generator = hasattr(cls, "send") and hasattr(cls, "throw")
        return (lambda *args: cursor.call(method, args)) if is_generator else method

    return property(get)


def _item_probe(cursor: Cursor) -> Probe:
    probe = cursor.probe
    if probe.items is None:
        probe.items = Probe(probe.tag, "item", probe.options)
    return probe.items


def _getitem(self: Any, index: Any) -> Any:
    cursor = self._pipestats
    target = cursor.target
    if type(index) is not int and not _is_item(target, index):
        return target[index]
    call = Call(_item_probe(cursor), BULK if index is None else index)
    try:
        call.begin()
        element = target[index]
        call.stop()
        call.produce(element, len(index) if type(index) is list else None)
        call.close()
    except BaseException as error:
        # Without `__iter__`, Python iterates by reading until an IndexError.
        past_end = isinstance(error, IndexError) and _is_past_end(target, index)
        call.abort(error, IndexError if past_end else None)
        call.close()
        raise
    cursor.probe.used = True
    return element


def _is_item(target: Any, index: Any) -> bool:
    """A slice of a dataset, or a table's column, is no element."""
    if isinstance(index, str):
        return isinstance(target, Mapping) or not hasattr(type(target), "__iter__")
    return not isinstance(index, slice)


def _is_past_end(target: Any, index: Any) -> bool:
    if hasattr(type(target), "__iter__") or type(index) is not int:
        return False
    try:
        return index == len(target)
    except Exception:
        return True


def _getitems(self: Any, indices: Any) -> Any:
    cursor = self._pipestats
    call = Call(_item_probe(cursor), BULK)
    try:
        call.begin()
        batch = cursor.target.__getitems__(indices)
        call.stop()
        count = len(indices) if hasattr(indices, "__len__") else None
        if type(batch) is list and batch and len(batch) == count:
            call.produce_each(batch, indices)
        else:  # collated already
            call.produce(batch, count)
        call.close()
    except BaseException as error:
        call.abort(error)
        call.close()
        raise
    cursor.probe.used = True
    return batch


_METHODS = {
    "__iter__": _passes(iter),
    "__aiter__": _passes(aiter),
    "__reversed__": _passes(reversed),
    "__next__": measured,
    "__anext__": _anext,
    "__getitem__": _getitem,
    "__getitems__": _getitems,
    **{name: _resumes(name) for name in ("send", "throw", "asend", "athrow")},
}
