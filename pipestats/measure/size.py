"""An element's serialized size."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from math import hypot
from typing import Any

from numpy import ndarray

from pipestats.compiled import compiled
from pipestats.measure.columns import BULK_LENGTH, CONTAINERS, Column
from pipestats.measure.libraries.numpy import PLAIN_DTYPES
from pipestats.measure.libraries.python import text_size
from pipestats.measure.registry import LEAF_SIZES, MAX_CACHED_TYPES, QUICK_SIZES, RULES
from pipestats.measure.results import UnmeasurableError
from pipestats.measure.rule import Parts, failure
from pipestats.measure.walk import Walk, holds_records
from pipestats.notices import pass_signal

_SIMPLE = (float, int, str, bytes)


def sizeof(x: object, method: str = "payload") -> int:
    """The bytes that `x` takes once serialized.

    "payload" counts its values alone, without framing, keys or parent buffers. "pickle" is
    `len(pickle.dumps(x, 5))`, and "arrow" the length of an Arrow IPC stream that holds it.

    Raises `UnmeasurableError`, a `TypeError`, if a part of `x` can't be sized.
    """
    if method == "payload":
        try:
            quick = QUICK_SIZES.get(type(x)) or _learn(type(x))
            return quick(x)
        except UnmeasurableError:
            raise
        except Exception as error:
            pass_signal(error)  # The full walk names the part at fault, which a shortcut can't.
        return _payload(x)
    if method == "pickle":
        from pipestats.measure.pickle_size import pickle_size

        return pickle_size(x)
    if method == "arrow":
        from pipestats.measure.ipc_size import ipc_size

        return ipc_size(x)
    raise ValueError(f"method must be 'payload', 'pickle' or 'arrow', not {method!r}")


def _learn(cls: type) -> Callable[[Any], int]:
    rule = RULES[cls]
    quick = _SHORTCUTS.get(cls) or rule.quick or _payload
    if rule.rows is None:
        if len(QUICK_SIZES) >= MAX_CACHED_TYPES:
            QUICK_SIZES.clear()
        QUICK_SIZES[cls] = quick
    return quick


def _payload(x: object) -> int:
    try:
        size = RULES[type(x)].size(x)
        return _SizeWalk().descend(x, size) if isinstance(size, Parts) else size
    except Exception as error:
        raise failure(x, error) from None


class _SizeWalk(Walk[int]):
    __slots__ = ()
    nothing = 0

    def measure(self, parts: Parts) -> int:
        values = parts.values
        total = parts.own_bytes
        if len(values) >= BULK_LENGTH and (uniform := _uniform_size(values)) is not None:
            return total + uniform
        if not holds_records(values):
            return total + self.one_by_one(values)
        for _, run, size in self.by_columns(values, _columns_size):
            total += self.one_by_one(run) if size is None else size
        return total

    def one_by_one(self, values: Iterable[Any]) -> int:
        total = 0
        for value in values:
            cls = type(value)
            if cls is float or (cls is int and value.bit_length() <= 64):
                total += 8
                continue
            try:
                size: Any = RULES[cls].size(value)
                total += self.descend(value, size) if type(size) is Parts else size
            except Exception as error:
                raise failure(value, error) from None
        return total

    def inside(self, root: Collection[Any], nested_leaves: int) -> _SizeWalk:
        """Take over from a shortcut that is partway through `root`."""
        self.spend(len(root) + nested_leaves)
        self.entered[id(root)] = root
        self.depth = 1
        return self


def _columns_size(columns: list[Column]) -> int | None:
    total = 0
    for cls, values in columns:
        size: Any = _simple_size(cls, values) if cls in _SIMPLE else None
        if size is not None:
            total += size
            continue
        for size in map(RULES[cls].size, values):
            if type(size) is Parts:
                return None
            total += size
    return total


def _uniform_size(values: Collection[Any]) -> int | None:
    """The size of values that all have one simple type, such as token ids. Otherwise None."""
    cls = type(next(iter(values)))
    if cls not in _SIMPLE or [*map(type, values)].count(cls) != len(values):
        return None
    return _simple_size(cls, values)


def _simple_size(cls: type, values: Collection[Any]) -> int | None:
    if cls is bytes:
        return sum(map(len, values))
    if cls is str:
        return sum(map(len if all(map(str.isascii, values)) else text_size, values))
    try:
        # The norm bounds every magnitude, in a quarter of the time of min() and max().
        return 8 * len(values) if cls is float or hypot(*values) < 2.0**63 else None
    except OverflowError:
        return None


# The shortcuts below run once per element of most pipelines. They save a call per common leaf,
# and the cost of a walk for a small element that is nested one level at most.


def _array_size(x: ndarray[Any, Any]) -> int:
    return x.nbytes if x.dtype in PLAIN_DTYPES else _payload(x)


def _container_size(x: Any, nested: bool = False) -> Any:
    """The size of a dict, list or tuple. If it is `nested` and needs a walk, the result is None."""
    if type(x) is dict:
        values = x.values()
    elif len(x) < BULK_LENGTH:
        values = x
    else:
        return _payload(x)
    total = nested_leaves = 0
    walk = None
    for value in values:
        cls = type(value)
        if (cls is int and (0 <= value < 10**9 or value.bit_length() <= 64)) or cls is float:
            total += 8
        elif cls in LEAF_SIZES:
            total += LEAF_SIZES[cls](value)
        elif cls is ndarray and value.dtype in PLAIN_DTYPES:
            total += value.nbytes
        elif (cls is str and value.isascii()) or cls is bytes:
            total += len(value)
        elif (
            cls in CONTAINERS
            and not (nested or walk)
            and len(value) < BULK_LENGTH
            and len(x) < BULK_LENGTH
            and (size := _container_size(value, True)) is not None
        ):
            total += size
            nested_leaves += len(value)
        else:
            rule = RULES[cls]
            size = rule.size(value)
            if rule.size is rule.quick and cls is not str:  # Text is quicker in line, above.
                LEAF_SIZES[cls] = rule.size
            elif type(size) is Parts:
                if nested:
                    return None
                walk = walk or _SizeWalk().inside(x, nested_leaves)
                size = walk.descend(value, size)
            total += size
    return total


def _quickest(shortcut: Callable[[Any], int]) -> Callable[[Any], int]:
    """The compiled function sizes plain values at any length, and gives the rest to `shortcut`."""
    module = compiled("pipestats.measure._size")
    return module.sizer(shortcut, LEAF_SIZES, ndarray, PLAIN_DTYPES) if module else shortcut


array_size = _quickest(_array_size)
_SHORTCUTS: dict[type, Callable[[Any], int]] = {
    ndarray: array_size,
    **dict.fromkeys(CONTAINERS, _quickest(_container_size)),
}
