"""The calls that led here, and whose code each of them is."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

OURS, STANDARD = "pipestats", "python"  # These two stand in for a package's name.

_OUR_FOLDER = os.path.dirname(__file__) + os.sep
_STANDARD_FILES = os.path.dirname(os.__file__) + os.sep, "<frozen "
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]([^/\\]+)")


def package_of(file: str) -> str | None:
    """It is None for a file that is neither Python's nor installed, and so is the user's."""
    if file.startswith(_OUR_FOLDER):
        return OURS
    if installed := _INSTALLED.match(file):
        return installed[1]
    return STANDARD if file.startswith(_STANDARD_FILES) else None


def frames() -> Iterator[FrameType]:
    """The innermost comes first, and those of pipestats are left out."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_OUR_FOLDER):
            yield frame
        frame = frame.f_back


def arguments_of(frame: FrameType) -> list[Any]:
    """The current values of a function's positional parameters."""
    if not (names := frame.f_code.co_varnames[: frame.f_code.co_argcount]):
        return []  # A module has none, and its variables must not be cleared.
    variables = frame.f_locals
    arguments = [variables.get(name) for name in names]
    if type(variables) is dict:  # Before Python 3.13 it is a copy, which the frame would keep.
        variables.clear()
    return arguments


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
