"""Makes stages of a stream's steps as they are read. Only classes change, never their objects."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from pipestats.adapters import steps
from pipestats.adapters.base import Adapter
from pipestats.adapters.datasets.plan import INTERLEAVE, Place, Step, plan
from pipestats.store import open_stage, this_thread
from pipestats.wrap.stage import stage
from pipestats.wrap.watch import watch

Pairs = Iterator[tuple[Any, Any]]  # Each has a key, and an example or an Arrow table.

_LIBRARY = "datasets"


class _Thread(threading.local):
    start: Place | None = None  # A pass has begun, and this is the place of the next node.
    peeks = False  # The library is reading a few examples to learn their types.


class Passes:
    def __init__(self, adapter: Adapter, module: ModuleType) -> None:
        self._adapter, self._module, self._thread = adapter, module, _Thread()
        # A node's place is kept for each stage that reads it, since streams share their nodes.
        self._places: weakref.WeakKeyDictionary[Any, dict[str | None, Place]]
        self._places = weakref.WeakKeyDictionary()
        self._options = adapter.options

    def patch(self) -> None:
        with steps.known_version(_LIBRARY):
            cls = self._module.IterableDataset
            for name in ("__iter__", "iter"):
                self._adapter.replace(cls, name, self._reading(getattr(cls, name)))
            self._adapter.replace(cls, "_head", self._peeking(cls._head))
            for node in (nodes := [self._module._BaseExamplesIterable]):
                nodes += node.__subclasses__()
                for name in ("__iter__", "_iter_arrow"):
                    if inspect.isgeneratorfunction(method := vars(node).get(name)):
                        self._adapter.replace(node, name, self._staging(method))

    def _peeking(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def head(*args: Any, **kwargs: Any) -> Any:
            before, self._thread.peeks = self._thread.peeks, True
            try:
                return original(*args, **kwargs)
            finally:
                self._thread.peeks = before

        return head

    def _reading(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def read(stream: Any, /, *args: Any, **kwargs: Any) -> Any:
            examples = original(stream, *args, **kwargs)
            if self._thread.peeks:
                return examples
            found: list[Step] = []
            with steps.known_version(_LIBRARY):
                end, found = plan(stream._ex_iterable)
                examples = self._begin(Place(end), examples)
            names = [step.name for step in found]
            tags = steps.tags_of(self._adapter, stream, "stream", names, view=original.__name__)
            for step, tag in zip(found, tags.steps, strict=True):
                step.tag = tag
            return watch(examples, tags.whole, **self._options) if tags.whole else examples

        return read

    def _begin(self, place: Place, examples: Iterator[Any]) -> Iterator[Any]:
        self._thread.start = place
        try:
            yield from examples
        finally:
            if self._thread.start is place:  # A worker without a shard reads no node.
                self._thread.start = None

    def _staging(self, original: Callable[..., Pairs]) -> Callable[..., Pairs]:
        @functools.wraps(original)
        def read(node: Any, /, *args: Any, **kwargs: Any) -> Pairs:
            place, self._thread.start, step = self._thread.start, None, None
            with steps.known_version(_LIBRARY):
                place = place or self._places.get(node, {}).get(open_stage())
                step = place and place.step(node)
            if place is None or self._thread.peeks:
                return original(node, *args, **kwargs)
            options = steps.light_options(self._options, sized=not (step and step.sources))
            twin = _with_staged_function(node, step, options)
            if original.__name__ == "_iter_arrow":
                options["rows"] = len
            pairs, note = original(twin, *args, **kwargs), lambda: self._note(node, place, step)
            pairs = _staged(pairs, note, step, options) if step else _noting(pairs, note)
            return _pooled(pairs, open_stage(), place.branch) if place.pooled else pairs

        return read

    def _note(self, node: Any, place: Place, step: Step | None) -> None:
        """It comes with the first element, since loading a state makes some nodes anew."""
        with steps.known_version(_LIBRARY):
            for source, inner in place.of_sources(node, step):
                self._places.setdefault(source, {})[open_stage()] = inner


def _noting(pairs: Pairs, note: Callable[[], None]) -> Pairs:
    note()
    yield from pairs


def _staged(pairs: Pairs, note: Callable[[], None], step: Step, options: dict[str, Any]) -> Pairs:
    """The stage's elements are the examples, without their keys."""
    pair: Any = None

    def examples() -> Iterator[Any]:
        nonlocal pair
        note()
        for pair in pairs:
            yield pair[1]

    if step.name == INTERLEAVE:
        options = options | {"by": lambda _: f"dataset {pair.branch + 1}"}
    for _ in iter(watch(examples(), step.tag, **options)):
        yield pair


class _Drawn(tuple[Any, Any]):
    """A pair that tells which stream it is from. A count of reads would include the read-ahead."""

    branch: int | None


def _pooled(pairs: Pairs, reader: str | None, branch: int | None) -> Pairs:
    """Each read may come on another of the pool's threads, which work for the `reader` stage."""
    while True:
        if (state := this_thread()).context.tag is None:
            state.consumer = reader
        if (pair := next(pairs, None)) is None:
            return
        drawn = _Drawn(pair)
        drawn.branch = branch
        yield drawn


def _with_staged_function(node: Any, step: Step | None, options: dict[str, Any]) -> Any:
    """A second object with the node's own attributes, but for a batched function."""
    if not (step and step.call):
        return node
    twin: Any = object.__new__(_twin_class(type(node)))  # type: ignore[arg-type]
    twin.__dict__ = vars(node)
    twin.function = stage(node.function, step.call.tag, rows=_rows, **options)
    return twin


@functools.cache
def _twin_class(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__slots__": ("function",)})


def _rows(batch: Any) -> int:
    column = next(iter(batch.values()), ()) if isinstance(batch, Mapping) else batch
    return len(column) if hasattr(column, "__len__") else 0
