"""What the program calls an object that it is making, and where it makes it.

This reads bytecode. Reading a frame's variables would keep their values alive.
"""

from __future__ import annotations

import dis
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from pipestats.callers import OURS, frames, package_of

DISGUISE = "<pipestats>"  # the file of a function of ours that passes for a library's
_RUNNERS = "accelerate", "dask", "distributed", "pyspark", "ray", "torch"  # They run user code.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PURPOSES = {
    "training": r"train(ing)?",
    "validation": r"val(id(ation)?)?|eval(uation)?",
    "test": r"test(ing)?",
}
_base_name = functools.lru_cache(maxsize=256)(os.path.basename)


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    """A package that is run with `-m` is the user's, wherever it is installed."""
    if file.endswith(DISGUISE):
        return False
    main = str(getattr(sys.modules.get("__main__"), "__package__", None)).partition(".")[0]
    package = package_of(file)
    return package is None or (package == main and main not in (OURS, *_RUNNERS))


def place_of(frame: FrameType) -> str:
    return f"{_base_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def users_lines() -> tuple[str, ...]:
    """The lines of the user's own code that led here, innermost first, such as "train.py:12"."""
    return tuple(place_of(frame) for frame in frames() if is_users(frame))


def purpose_of(name: str) -> str:
    """What a name such as `val_loader` or `trainloader` says, if it says one thing only."""
    words = [word.lower() for word in _WORD.findall(name.rpartition(".")[2])]
    said = [
        purpose
        for purpose, pattern in _PURPOSES.items()
        if any(re.fullmatch(f"({pattern})(data)?(loader)?", word) for word in words)
    ]
    return said[0] if len(said) == 1 else ""


def makers() -> Iterator[FrameType]:
    """The frames from the one that calls the constructor outwards."""
    # Calls whose result is discarded are those of one `__init__` to another.
    return itertools.dropwhile(lambda frame: _fate(frame.f_code, frame.f_lasti) is None, frames())


def naming() -> dict[str, str]:
    """The `source`, `place` and `purpose` of what the caller is making, where they can be told.

    The object is followed outwards for as long as each function returns it.
    """
    found: list[dict[str, str]] = []
    for frame in makers():
        code = frame.f_code
        variable, returned = _fate(code, frame.f_lasti) or ("", False)
        function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        for name in (variable, function if returned else "") if is_users(frame) else ():
            if name and not name.startswith("<"):
                found.append(
                    {"source": name, "place": place_of(frame), "purpose": purpose_of(name)}
                )
        if not returned:
            break
    return ([one for one in found if one["purpose"]] or found or [{}])[-1]


@functools.lru_cache(maxsize=256)
def _fate(code: CodeType, offset: int) -> tuple[str, bool] | None:
    """The variable that takes the running call's result, and whether the function returns it."""
    steps: list[tuple[str, object]] = []
    for one in dis.get_instructions(code):
        if one.offset > offset and one.opname == "STORE_FAST_LOAD_FAST":
            steps += zip(("STORE_FAST", "LOAD_FAST"), one.argval, strict=True)
        elif one.offset > offset and one.opname != "EXTENDED_ARG":
            steps.append((one.opname.removesuffix("_BORROW").removesuffix("_CHECK"), one.argval))
    (first, name), (second, attribute), *_ = *steps, ("", ""), ("", "")
    if first in ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"):
        returning = ("LOAD_FAST", name), ("RETURN_VALUE", None)
        return str(name), returning in itertools.pairwise(steps)
    if first.startswith("LOAD_") and second == "STORE_ATTR":
        return f"{name}.{attribute}", False
    return None if first == "POP_TOP" else ("", first == "RETURN_VALUE")
