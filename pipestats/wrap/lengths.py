"""A pass's length, where asking for it can neither take long nor change the program."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any

from pipestats.hooks import ask
from pipestats.notices import pass_signal
from pipestats.stats.histogram import MAX_VALUE

_EFFECTS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF", "FOR_ITER", "IMPORT_NAME")


def length_of(source: Any) -> int:
    """It is 0 where it isn't known."""
    try:
        if (length := ask("length", source)) is None:
            method = getattr(type(source), "__len__", None)
            code = getattr(method, "__code__", None)
            length = len(source) if method and (code is None or _only_reads(code)) else 0
    except Exception as error:
        pass_signal(error)
        return 0
    return int(length) if length <= MAX_VALUE else 0


@functools.lru_cache(256)
def _only_reads(code: CodeType) -> bool:
    """Whether it has no loop, stores nothing, and calls only `len`."""
    steps = list(dis.get_instructions(code))
    calls = sum(step.opname.startswith("CALL") for step in steps)
    lens = sum(step.opname == "LOAD_GLOBAL" and step.argval == "len" for step in steps)
    return calls <= lens and not any(step.opname in _EFFECTS for step in steps)
