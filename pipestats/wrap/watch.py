"""`watch`: the methods through which an iterable hands out elements, measured."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from pipestats.aggregators import Aggregators
from pipestats.hooks import ask
from pipestats.notices import disabled
from pipestats.stats import Kind
from pipestats.wrap import items, wrapper
from pipestats.wrap.consumers import backlog
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.hot_path import measured_next
from pipestats.wrap.lengths import length_of
from pipestats.wrap.options import Options, check
from pipestats.wrap.probe import Probe

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

_TEE: type = type(itertools.tee(())[0])


def watch(iterable: T, tag: str, **options: Unpack[Options]) -> T:
    """A wrapper for `iterable` that records each element under `tag`, and changes nothing.

    It takes any iterable, async iterable, map-style dataset, loader or reader. The options are
    `aggregator`, `size`, `on_nonfinite`, `rows`, `key`, `by`, `fields`, `expect`, `lines`,
    `backlog` and `total`.
    """
    check_iterable(iterable, ("__iter__", "__aiter__", "__getitem__", "__next__", "__anext__"))
    if disabled():
        check(tag, options)
        return iterable
    probe = Probe(tag, kind_of(iterable), options)
    if tuning := ask("tuning", wrapper.innermost(iterable)):
        for handle in probe.handles:
            probe.guarded("its store", handle.add, tuning)
    return wrap_iterable(iterable, probe)  # type: ignore[no-any-return]


def kind_of(iterable: object) -> Kind:
    return Kind.LOADER if ask("is_loader", iterable) else Kind.ITERATOR


def check_iterable(iterable: object, methods: Iterable[str]) -> None:
    cls = type(iterable)
    if not any(getattr(cls, name, None) for name in methods):
        hint = "; call it first, or use stage()" if callable(iterable) else ""
        hint = "; only watch() takes an async one" if hasattr(cls, "__aiter__") else hint
        raise TypeError(f"iterable must be an iterable or a dataset, not {cls.__name__}{hint}")


def bytes_produced_stats(tag: str, aggregator: Aggregators = None) -> Callable[[T], T]:
    """A transformation that records each element's size under `tag`, as in tf.data."""
    return _transformation(tag, aggregator=aggregator)


def latency_stats(tag: str, aggregator: Aggregators = None) -> Callable[[T], T]:
    """A transformation that records each element's latency under `tag`, and takes no size."""
    return _transformation(tag, aggregator=aggregator, size=None)


def _transformation(tag: str, **options: Any) -> Callable[[T], T]:
    check(tag, options)
    return functools.partial(watch, tag=tag, **options)


def wrap_iterable(target: Any, probe: Probe, index: int = 0) -> Any:
    cursor = Cursor(probe, target, ends=StopIteration)
    cursor.index = index
    reader = ask("native_reader", target, lambda: _wrap(cursor, iter(target)))
    if reader is not None:
        wrapper.originals[reader] = target
        return reader
    if probe.kind == Kind.LOADER and _is_iterator(target):
        cursor.follow(target, target)
    return _wrap(cursor, target)


stand_in = wrap_iterable  # Pickles that users have saved refer to this name.


def _is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") or hasattr(type(value), "__anext__")


def _wrap(cursor: Cursor, target: Any) -> Any:
    cursor.target, cls = target, type(target)
    if pulls := getattr(cls, "__next__", None):
        cursor.function = target.__next__
    if hasattr(cls, "__anext__"):
        either: Any = (StopIteration, StopAsyncIteration)
        cursor.ends = either if pulls else StopAsyncIteration
    made = wrapper.make(cursor, _STYLE)
    return _real_tee(made, target) if cls is _TEE else made


def _real_tee(watched: Any, original: Any) -> Any:
    """`tee` leaves only a real tee unread, and a real one's copies count each element once."""
    uncopyable = itertools.compress(watched, itertools.repeat(True))
    (result,) = itertools.tee(uncopyable, 1)
    wrapper.originals[result] = original
    return result


def _passes(name: str, start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def begin_pass(self: Any) -> Any:
        cursor = self._pipestats
        source = cursor.target
        fresh = Cursor(cursor.probe, None, ends=StopIteration)
        if not _is_iterator(source):
            if cursor.probe.kind == Kind.LOADER:
                ask("before_pass", source)
            iterator = fresh.open(start, source)
            fresh.length = length_of(source)
            if cursor.probe.kind == Kind.LOADER:
                fresh.follow(source, iterator)
            return _wrap(fresh, iterator)
        # An iterator's `__iter__` may do nothing, rewind it, or make another.
        bare = wrapper.innermost(source)
        idle = _does_nothing(getattr(type(bare), name, None))
        before = {} if idle else _state(bare)
        iterator = start(source) if idle else fresh.open(start, source)
        if iterator is not source:
            return _wrap(fresh, iterator)
        if cursor.ended or (not idle and (not cursor.index or _changed(before, _state(bare)))):
            carried = cursor.carried + fresh.carried, cursor.carried_inner + fresh.carried_inner
            cursor.restart()
            cursor.carried, cursor.carried_inner = carried
        elif cursor.index and cursor.probe.options["backlog"]:  # Another loop takes over the pass.
            backlog.follow(cursor.probe)
        return self

    begin_pass.__name__ = name  # a bound method is pickled by this name
    return begin_pass


def _does_nothing(method: Any) -> bool:
    """Whether an iterator's `__iter__` is a built-in one, or uses no name, as `return self`."""
    return not getattr(getattr(method, "__code__", None), "co_names", ())


def _state(iterator: object) -> dict[str, Any]:
    return dict(getattr(iterator, "__dict__", ()))


def _changed(before: dict[str, Any], after: dict[str, Any]) -> bool:
    return any(before.get(name) is not value for name, value in after.items())


def _anext(self: Any) -> Any:
    cursor = self._pipestats
    return cursor.wait(cursor.target.__anext__)


def _advances(*marks: str, awaited: bool = False) -> Callable[[Any, Any], Any]:
    """A hook for a method that yields an element as `next` does, on types with all `marks`."""

    def hook(self: Any, method: Any) -> Any:
        cursor = self._pipestats
        if not all(hasattr(type(cursor.target), mark) for mark in marks):
            return None
        if awaited:
            return functools.partial(cursor.wait, method)
        return lambda *args, **kwargs: cursor.call(method, args, kwargs)

    return hook


_STYLE = wrapper.Style(
    wrap_iterable,
    specials={
        "__iter__": _passes("__iter__", iter),
        "__aiter__": _passes("__aiter__", aiter),
        "__reversed__": _passes("__reversed__", reversed),
        "__next__": measured_next,
        "__anext__": _anext,
        "__getitem__": items.getitem,
    },
    hooks={
        **dict.fromkeys(("__getitems__", "_getitems"), items.bulk),
        **dict.fromkeys(("send", "throw"), _advances("__next__", "send", "throw")),
        **dict.fromkeys(("asend", "athrow"), _advances("asend", "athrow", awaited=True)),
        "get_chunk": _advances("__next__", "get_chunk"),  # pandas' chunked readers
    },
)
