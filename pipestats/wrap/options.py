"""A wrapper's options: checking them, and carrying them to another process."""

from __future__ import annotations

import contextlib
import pickle
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

from pipestats.aggregators import Aggregators, InMemoryAggregator, StatsAggregator, resolve
from pipestats.hooks import adapters
from pipestats.notices import check_callable, check_choice, check_integer, check_name
from pipestats.stats import Measurement
from pipestats.wrap import picklers
from pipestats.wrap.fields.expect import Expect, check_rules


class Options(TypedDict, total=False):
    aggregator: Aggregators
    size: Literal["payload", "sampled", "pickle", "arrow"] | Callable[[Any], int] | None
    on_nonfinite: Literal["off", "count", "raise"]
    rows: Callable[[Any], int] | None
    key: Callable[[Any], object] | None
    by: Callable[[Any], object] | None
    fields: bool
    lines: bool | None
    backlog: Callable[[], float] | None
    total: int | None
    expect: Mapping[str, Expect | Callable[[Any], object]] | None


_DEFAULTS = dict.fromkeys(Options.__annotations__) | {"size": "payload", "on_nonfinite": "off"}
_FUNCTIONS = ("size", "rows", "key", "by", "backlog")


def check(tag: object, options: Mapping[str, Any]) -> None:
    """Raise for a wrong argument, without making the default aggregator."""
    check_name("tag", tag)
    if _complete(options)["aggregator"] is not None:
        resolve(options["aggregator"])


def refuse_stream_options(options: Mapping[str, Any]) -> None:
    """A function's calls have no pass, and don't wait for work."""
    for name in ("backlog", "total"):
        if options.get(name) is not None:
            raise TypeError(f"{name}= needs a stream: give it to watch() on what the loop reads")


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """All the options, with defaults, and the aggregators as a list."""
    full = _complete(options)
    return {**full, "aggregator": resolve(full["aggregator"])}


def _complete(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(f"unknown option {name}=; the options are {', '.join(_DEFAULTS)}")
    full: dict[str, Any] = {**_DEFAULTS, **options}
    if full["size"] is not None and not callable(full["size"]):
        methods = "payload", "sampled", "pickle", "arrow"
        check_choice("size", full["size"], methods, ", a callable or None")
    check_choice("on_nonfinite", full["on_nonfinite"], ("off", "count", "raise"))
    for name in _FUNCTIONS[1:]:
        check_callable(name, full[name])
    # `run --check` passes "signs" for stages whose faults it wants, but not their statistics.
    if not (full["fields"] is None or type(full["fields"]) is bool or full["fields"] == "signs"):
        raise TypeError(f"fields must be True or False, not {type(full['fields']).__name__}")
    if full["lines"] is None:
        full["lines"] = any(adapter.options.get("lines") for adapter in adapters)
    elif type(full["lines"]) is not bool:
        raise TypeError(f"lines must be True or False, not {type(full['lines']).__name__}")
    if full["total"] is not None:
        full["total"] = check_integer("total", full["total"], 0)
    if full["expect"] is not None:
        full["expect"], full["fields"] = check_rules(full["expect"]), True
    return full


def portable(options: dict[str, Any]) -> dict[str, Any]:
    """The options in a form that always pickles: a lambda must not break a spawned worker."""
    if picklers.is_fingerprinting():
        # A store's path differs in each run, so it would defeat the cache. If such bytes are
        # loaded and used after all, `Lost` warns.
        return {"aggregator": [Lost()]}
    functions = {name: _carried(options[name]) for name in _FUNCTIONS if callable(options[name])}
    if rules := options["expect"]:
        functions["expect"] = {path: _carried(rule) for path, rule in rules.items()}
    return {**options, **functions, "aggregator": [_carried(a) for a in options["aggregator"]]}


_local = threading.local()


def _carried(value: object) -> object:
    """The value itself if the caller's pickler is sure to cope, else a packed copy."""
    if type(value).__module__.startswith("pipestats.") and isinstance(value, InMemoryAggregator):
        return value
    if getattr(_local, "busy", False):
        return Lost()  # an option led back to a wrapper, as `key=self.name` does
    _local.busy = True
    try:
        return value if _travels(value) else _Packed(value)
    finally:
        _local.busy = False


def _travels(value: object) -> bool:
    """Whether it can be pickled as it is. Only then can it share objects or hold a queue."""
    if type(value) is types.FunctionType:
        return False
    trial = _Trial()
    try:
        trial.dump(value)
    except Exception:
        return False
    return trial.shares_memory or not trial.from_script


class _Trial(pickle.Pickler):
    """A dry run, which notes what a value is made of."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=lambda data: None), protocol=5)
        self.starting = picklers.is_starting_process()
        self.shares_memory = False
        self.from_script = False  # A worker can't import what is defined under the main guard.

    def reducer_override(self, obj: Any) -> Any:
        named = isinstance(obj, type | types.FunctionType)
        module = str((obj if named else type(obj)).__module__)
        self.from_script |= module == "__main__"
        if self.starting and not named and module.startswith("multiprocessing."):
            self.shares_memory = True
            return tuple, ()  # to pickle it twice would hand over its descriptors twice
        return NotImplemented


class _Packed:
    """A pickle within the pickle, so that failing to write or read it breaks nothing else."""

    def __init__(self, value: object) -> None:
        self._data = b""
        for dumps in (_dumps_whole, pickle.dumps):
            with contextlib.suppress(Exception):
                self._data = dumps(value)
                break

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._data,)


def _dumps_whole(value: object) -> Any:
    import cloudpickle

    return cloudpickle.dumps(value)


def _unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception:
        return Lost()


class Lost(StatsAggregator):
    """Stands for a function or aggregator that could not be pickled. Each use is a failure."""

    def __call__(self, element: object) -> Any:
        raise pickle.PicklingError

    def record(self, measurement: Measurement) -> None:
        raise pickle.PicklingError
