"""The values that the user's functions refer to by name. No code of the user's runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pipestats.adapters.naming import is_users_file

_MOST_FUNCTIONS = 64


def referred(function: object, cls: type | None = None) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Each value's namespace and name, also for the functions that this one refers to.

    These are globals, enclosed variables, and the attributes of `cls` and of the user's modules.
    """
    functions = [_plain(function)]
    for one in functions:
        if not (one and is_users_file(one.__code__.co_filename)):
            continue
        enclosed = {}
        for name, cell in zip(one.__code__.co_freevars, one.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It hasn't been assigned yet.
                enclosed[name] = cell.cell_contents
        names = dict.fromkeys((*names_in(one.__code__), *enclosed))
        spaces: list[Any] = [one.__globals__, enclosed, *map(vars, cls.__mro__ if cls else ())]
        for space in spaces:
            for name in [name for name in names if name in space]:
                value = space[name]
                if type(value) is ModuleType:
                    file = vars(value).get("__file__")
                    if file and is_users_file(file) and all(s is not vars(value) for s in spaces):
                        spaces.append(vars(value))
                elif not (called := _plain(value)):
                    yield space, name
                elif called not in functions and len(functions) < _MOST_FUNCTIONS:
                    functions.append(called)


def _plain(value: Any) -> FunctionType | None:
    while type(value) in (functools.partial, MethodType, staticmethod, classmethod):
        value = value.func if type(value) is functools.partial else value.__func__
    return value if type(value) is FunctionType else None


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that it names, also in its comprehensions and lambdas."""
    inner = (one for one in code.co_consts if type(one) is CodeType)
    return [*code.co_names, *(name for one in inner for name in names_in(one))]
