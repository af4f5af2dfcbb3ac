"""A pass's length, where asking for it can neither take long nor change the program."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from typing import Any

from pipestats.hooks import ask
from pipestats.notices import pass_signal
from pipestats.stats.histogram import MAX_VALUE
from pipestats.wrap.wrapper import innermost

_EFFECTS = ("STORE_ATTR", "STORE_SUBSCR", "FOR_ITER", "IMPORT_NAME")
_COMPILED = (types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType)


def length_of(source: Any) -> int:
    """It is 0 where it isn't known."""
    try:
        length = _len(_View(source))
    except Exception as error:
        pass_signal(error)
        return 0
    return length if 0 <= length <= MAX_VALUE else 0


class _View:
    """Stands for an object in its `__len__`, and raises where the object would run other code.

    A property or another object's `__len__` may query a database, so each gets a view too.
    """

    def __init__(self, target: Any) -> None:
        self._pipestats_target = innermost(target)

    def __getattr__(self, name: str) -> Any:
        target = self._pipestats_target
        found = inspect.getattr_static(target, name)
        if type(found) is property:
            return _call(found.fget, self)
        if type(found) in _COMPILED:
            return _view(found.__get__(target))
        return _view(found)

    def __getitem__(self, key: Any) -> Any:
        if type(self._pipestats_target) not in (list, tuple, dict):
            raise TypeError
        return _view(self._pipestats_target[key])

    def __eq__(self, other: object = None) -> bool:
        raise TypeError

    __bool__ = __eq__


def _view(value: Any) -> Any:
    return value if type(value) in (int, bool, float, str, types.NoneType) else _View(value)


def _len(view: _View) -> int:
    target = view._pipestats_target
    if (length := ask("length", target)) is None:
        method = type(target).__len__
        length = len(target) if type(method) in _COMPILED else _call(method, view)
    return int(length)


def _call(function: Any, view: _View) -> Any:
    """Run a copy of the function that knows no global name but `len`."""
    if not _only_reads(function.__code__):
        raise TypeError
    return types.FunctionType(function.__code__, {"__builtins__": {"len": _len}})(view)


@functools.lru_cache(256)
def _only_reads(code: types.CodeType) -> bool:
    """Whether it stores nothing, and has no loop and no handler that would hide a view's error."""
    names = {step.opname for step in dis.get_instructions(code)}
    return not names.intersection((*_EFFECTS, "POP_EXCEPT"))
