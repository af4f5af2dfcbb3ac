"""From a type to its rule: the user's own first, then its library's, then Python's."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np

from pipestats.measure.libraries import python
from pipestats.measure.rule import LAZY, UNKNOWN, Parts, Rule, type_name, unmeasurable
from pipestats.measure.walk import MAX_LEAVES
from pipestats.notices import pass_signal

# A package, and the file in libraries/ that is imported when one of its types is met.
_LIBRARIES = {
    "PIL": "pillow",
    "datasets.formatting": "huggingface",
    "google._upb": "protobuf",
    "google.protobuf": "protobuf",
    "grain": "grain",
    "jax": "jax",
    "jaxlib": "jax",
    "numpy": "numpy",
    "pandas": "pandas",
    "polars": "polars",
    "pyarrow": "arrow",
    "pydantic": "pydantic",
    "scipy": "scipy",
    "tensorflow": "tensorflow",
    "torch": "torch",
}

# The loops in size.py and scan.py handle these in line, so their rules can't be replaced.
_FIXED_TYPES = (object, type(None), bool, int, float, str, bytes, list, tuple, dict, np.ndarray)

# The caches start over when full, so that classes made per element are let go.
MAX_CACHED_TYPES = 512

QUICK_SIZES: dict[type, Callable[[Any], int]] = {}
"""Exact type -> payload function, filled by `sizeof`; never a table's type, and never rebound.

Call `sizeof` when the type is missing or the function raises.
"""

LEAF_SIZES: dict[type, Callable[[Any], int]] = {}
"""The size rules that never give parts, of types met in containers. It is quicker than `RULES`."""

_registered: dict[type, dict[str, Any]] = {}

# A child that is forked while another thread imports a module waits for that module forever.
_importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    _release = _importing.release
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_release, after_in_child=_release
    )


class _Rules(dict[type, Rule]):
    def __missing__(self, cls: type) -> Rule:
        rule = _find_rule(cls)
        if len(self) >= MAX_CACHED_TYPES:
            self.clear()
        self[cls] = rule
        return rule

    def clear(self) -> None:
        super().clear()
        LEAF_SIZES.clear()


RULES = _Rules()


def _find_rule(cls: type) -> Rule:
    if any("_pipestats_wrapper" in vars(base) for base in cls.__mro__):
        return LAZY
    rule = _library_rule(cls) or python.rule_for(cls)
    for base in cls.__mro__:
        if base in _registered:
            return rule._replace(**_registered[base])
    return rule


def _library_rule(cls: type) -> Rule | None:
    for base in cls.__mro__:
        packages = str(base.__module__).split(".")
        name = _LIBRARIES.get(packages[0]) or _LIBRARIES.get(".".join(packages[:2]))
        if name is not None:
            try:
                with _importing:
                    library = import_module(f"pipestats.measure.libraries.{name}")
                rule: Rule | None = library.rule_for(cls)
            except Exception as error:
                pass_signal(error)
                # A version that we don't fit, or a user's own module under the library's name.
                return UNKNOWN
            if rule is not None:
                return rule
    return None


def table_rows(x: object) -> int | None:
    """The rows of an Arrow batch or table, or of a pandas or polars DataFrame. Otherwise None."""
    try:
        rows = RULES[type(x)].rows
        return None if rows is None else rows(x)
    except Exception as error:
        pass_signal(error)
        return None


def register_type(
    cls: type,
    size: Callable[[Any], int] | None = None,
    children: Callable[[Any], Iterable[Any] | Mapping[Any, Any]] | None = None,
) -> None:
    """Teach `sizeof` and `count_nonfinite` a type and its subclasses, in this process.

    `size(x)` gives the payload in bytes. `children(x)` gives the values inside, as an iterable or
    as a mapping whose keys name them in paths. They are scanned, and summed if there is no `size`.
    """
    if not issubclass(type(cls), type):
        raise TypeError(f"cls must be a class, not a value of type {type_name(type(cls))}")
    if cls in _FIXED_TYPES:
        raise ValueError(
            f"cls must not be {type_name(cls)}, whose rule is fixed: "
            "register a subclass, or give the stage a size= function"
        )
    for name, function in (("size", size), ("children", children)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a callable or None, not {type_name(type(function))}")
    if size is None and children is None:
        raise ValueError("register_type needs size or children, or both: each is a callable")

    fields: dict[str, Any] = {"quick": None}
    if children is not None:
        fields["size"] = fields["scan"] = lambda x: _as_parts(children(x))
    if size is not None:
        fields["size"] = fields["quick"] = lambda x: _checked_size(x, size(x))
    _registered[cls] = fields
    RULES.clear()
    QUICK_SIZES.clear()


def _as_parts(children: Iterable[Any]) -> Parts:
    if isinstance(children, Mapping):
        return Parts(children.values(), children)
    return Parts(list(islice(children, MAX_LEAVES + 1)))


def _checked_size(x: object, size: Any) -> int:
    if isinstance(size, (int, np.integer)) and not isinstance(size, bool) and size >= 0:
        return operator.index(size)
    raise unmeasurable(x, "its registered size function must return an int of 0 or more")
