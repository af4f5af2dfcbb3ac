"""A wrapper's options: checking them, and carrying them to another process."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

from pipestats.aggregators import Aggregators, InMemoryAggregator, StatsAggregator, resolve
from pipestats.notices import check_callable, check_choice
from pipestats.stats import Measurement


class Options(TypedDict, total=False):
    aggregator: Aggregators
    size: Literal["payload", "pickle", "arrow"] | Callable[[Any], int] | None
    on_nonfinite: Literal["off", "count", "raise"]
    rows: Callable[[Any], int] | None
    key: Callable[[Any], object] | None
    by: Callable[[Any], object] | None


_DEFAULTS = dict.fromkeys(Options.__annotations__) | {"size": "payload", "on_nonfinite": "off"}
_FUNCTIONS = ("size", "rows", "key", "by")


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """All the options, with defaults, and the aggregators as a list."""
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(f"unknown option {name}=; the options are {', '.join(_DEFAULTS)}")
    full: dict[str, Any] = {**_DEFAULTS, **options}
    if full["size"] is not None and not callable(full["size"]):
        check_choice("size", full["size"], ("payload", "pickle", "arrow"), ", a callable or None")
    check_choice("on_nonfinite", full["on_nonfinite"], ("off", "count", "raise"))
    for name in _FUNCTIONS[1:]:
        check_callable(name, full[name])
    full["aggregator"] = resolve(full["aggregator"])
    return full


def portable(options: dict[str, Any]) -> dict[str, Any]:
    """The options in a form that always pickles: a lambda must not break a spawned worker."""
    functions = {name: _Packed(options[name]) for name in _FUNCTIONS if callable(options[name])}
    return {**options, **functions, "aggregator": [_portable(a) for a in options["aggregator"]]}


def _portable(aggregator: StatsAggregator) -> object:
    if type(aggregator).__module__.startswith("pipestats.") and isinstance(
        aggregator, InMemoryAggregator
    ):
        return aggregator
    try:
        pickle.dumps(aggregator)
    except Exception:
        return _Packed(aggregator)
    return aggregator  # to the caller's pickler, which may know how to pass a queue or a pipe


class _Packed:
    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            import cloudpickle

            return _unpack, (cloudpickle.dumps(self._value),)
        except Exception:
            try:
                return _unpack, (pickle.dumps(self._value),)
            except Exception:
                return Lost, ()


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
