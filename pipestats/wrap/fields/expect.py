"""`expect=`: the user's own rules for fields."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipestats.measure.fields.values import Values
from pipestats.measure.rule import key_step

Rule = Any  # an Expect, or a predicate on the field's value


@dataclass(frozen=True)
class Expect:
    """What a field's values should be like. In a `shape`, None is any length."""

    min: float | None = None
    max: float | None = None
    dtype: Any = None  # a name such as "int64", a library's dtype, or int, float, bool or str
    shape: tuple[int | None, ...] | None = None
    max_null_share: float | None = None  # of null and NaN, over the whole stream

    def __post_init__(self) -> None:
        for name in ("min", "max", "max_null_share"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and value == value):
                raise TypeError(f"{name} must be a number or None, not {type(value).__name__}")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min must not be above max, but {self.min} is above {self.max}")
        if not 0 <= (self.max_null_share or 0) <= 1:
            raise ValueError(f"max_null_share must be from 0 to 1, not {self.max_null_share}")
        lengths = self.shape if isinstance(self.shape, tuple | list) else [self.shape and ""]
        if not all(length is None or isinstance(length, numbers.Integral) for length in lengths):
            raise TypeError("shape must be None, or a tuple of whole numbers and None")


def check_rules(rules: object) -> dict[str, Rule]:
    accepts = "expect must be a dict from a field's path to an Expect or a predicate"
    if not isinstance(rules, Mapping):
        raise TypeError(f"{accepts}, not {type(rules).__name__}")
    for path, rule in rules.items():
        if not isinstance(path, str) or not (isinstance(rule, Expect) or callable(rule)):
            raise TypeError(f"{accepts}, not from {type(path).__name__} to {type(rule).__name__}")
    return dict(rules)


def arguments(items: list[Any]) -> list[Any]:
    """What a predicate is called with, for the values that one path has in an element."""
    # A column of lists has an item for each row, and they all have one holder.
    holders = {id(one.holder[0]): one.holder for one in items if type(one) is Values and one.holder}
    columns = [found for holder in holders.values() if (found := _column(*holder)) is not None]
    return columns or [item.source if type(item) is Values else item for item in items]


def _column(holder: Any, path: str) -> Any:
    """The library's own Series, where the path names a whole one."""
    if not path:
        return holder
    for place, name in enumerate(getattr(holder, "columns", ())):
        if key_step(name) == path:
            return holder.iloc[:, place] if hasattr(holder, "iloc") else holder[name]
    return None


def holds(predicate: Callable[[Any], Any], value: Any) -> bool:
    """A predicate may answer for each value of a column or array. A null answer doesn't fail."""
    answer = predicate(value)
    if type(answer).__module__.startswith("pyarrow"):
        return False not in (answer.to_pylist() if hasattr(answer, "__len__") else [answer.as_py()])
    if isinstance(answer, list | tuple | Iterator):
        return all(one is None or one for one in answer)
    return bool(answer.all() if hasattr(answer, "all") else answer)


def failures(rule: Expect, values: Values) -> Iterator[tuple[str, str]]:
    """Each part of the rule that the values break, and what they are like instead."""
    numbers = values.numbers
    if numbers is not None and numbers.size:
        if rule.min is not None and (numbers < rule.min).any():
            yield f"min={rule.min}", f"goes down to {np.nanmin(numbers):.6g}"
        if rule.max is not None and (numbers > rule.max).any():
            yield f"max={rule.max}", f"goes up to {np.nanmax(numbers):.6g}"
    name = _name(rule.dtype)
    if rule.dtype is not None and values.dtype != "null" and not _is_of(values.dtype, name):
        yield f"dtype={name}", f"has the type {values.dtype}"
    if rule.shape is not None and not _fits(shape := _shape(values), rule.shape):
        yield f"shape={tuple(rule.shape)}", f"has the shape {shape}"


def _name(dtype: Any) -> str:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if type(dtype).__module__.startswith("pyarrow"):
        return {"float": "float32", "double": "float64"}.get(name, name)
    return name.rstrip("_").lower()


def _is_of(actual: str, wanted: str) -> bool:
    """A name without a width, such as "int", takes any width. A Python number has none."""
    actual = actual.removeprefix("list[").removesuffix("]") if "[" not in wanted else actual
    same = {"string": "str", "large_string": "str", "binary": "bytes"}
    actual, wanted = same.get(actual, actual), same.get(wanted, wanted)
    kinds = [name.rstrip("0123456789").removeprefix("u") for name in (actual, wanted)]
    return actual == wanted or (kinds[0] == kinds[1] and (actual in kinds or wanted in kinds))


def _shape(values: Values) -> tuple[int, ...]:
    if values.shape is not None:
        return values.shape
    is_sized = hasattr(values.source, "__len__") and not isinstance(values.source, str | bytes)
    return (len(values.source),) if is_sized else ()


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(b is None or a == b for a, b in pairs)
