"""Nested builtins, taken apart a level at a time in C loops rather than a value at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from operator import iadd
from typing import Any

CONTAINERS = (dict, list, tuple)

# From this length, checking a container in C loops beats a Python loop over it.
BULK_LENGTH = 16

Column = tuple[type, list[Any]]
"""An exact type that is none of `CONTAINERS`, and values of that type."""


def as_columns(values: list[Any], depth: int, most: int) -> tuple[list[Column], int] | None:
    """All the leaves under `values`, in no order, and the summed lengths of their containers.

    It gives None if containers nest deeper than `depth` or their lengths sum to more than `most`.
    A cycle among them always does one or the other.
    """
    columns: list[Column] = []
    total = 0
    todo = [(values, 0)]
    while todo:
        level, nesting = todo.pop()
        for cls, group in _by_type(level):
            if cls not in CONTAINERS:
                columns.append((cls, group))
                continue
            total += sum(map(len, group))
            if nesting >= depth or total > most:
                return None
            todo += [(inner, nesting + 1) for inner in _contents(cls, group) if inner]
    return columns, total


def _by_type(values: list[Any]) -> Iterable[Column]:
    cls = type(values[0])
    if type(values[-1]) is cls and [*map(type, values)].count(cls) == len(values):
        return [(cls, values)]
    groups = defaultdict(list)
    for value in values:
        groups[type(value)].append(value)
    return groups.items()


def _contents(cls: type, group: list[Any]) -> list[list[Any]]:
    """The values in the containers. Like records are cut by field, as a field has one type."""
    flat: list[Any] = reduce(iadd, map(dict.values, group) if cls is dict else group, [])
    width = len(group[0])
    if cls is not list and len(group) >= BULK_LENGTH and len(flat) == width * len(group):
        return [flat[field::width] for field in range(width)]
    return [flat]
