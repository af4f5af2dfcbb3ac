"""How pipestats tells the user about a problem: argument errors and warnings."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

MAX_NAME_LENGTH = 1000
_PASSED_OVER = ("pipestats", "contextlib")  # A warning points to the first frame beyond these.

_said: set[str] = set()
latest: deque[str] = deque(maxlen=20)  # An engine's worker sends these warnings to its driver.
on_unknown_version: list[Callable[[str], None]] = []  # These get the message each time.


class PipestatsWarning(RuntimeWarning):
    """Something could not be measured, or a monitor has something to say."""


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")


def disabled() -> bool:
    """Whether the off switch is set."""
    return is_set("PIPESTATS_DISABLE")


def warn(message: str) -> None:
    """Warn at the user's line. Never raises: `-W error` must not break a pipeline."""
    latest.append(message)
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _PASSED_OVER:
        frame = frame.f_back
    try:
        # With no registry, messages that hold figures don't pile up in memory.
        warnings.warn_explicit(
            message, PipestatsWarning, frame.f_code.co_filename, frame.f_lineno or 0
        )
    except Exception:
        with contextlib.suppress(OSError):
            import logging

            logging.getLogger("pipestats").warning("%s", message)


@contextlib.contextmanager
def private_api(library: str, otherwise: str) -> Iterator[None]:
    """Around a use of a library's private names. If they have changed, it warns once."""
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        pass_signal(error)
        message = f"pipestats doesn't know this version of {library}, so {otherwise}."
        if message not in _said:
            _said.add(message)
            warn(message)
        for tell in on_unknown_version if library != "Python" else ():  # The store uses Python's.
            tell(message)


def pass_signal(error: Exception) -> None:
    """Raise the error again if a signal handler raised it: a timeout is no measuring failure."""
    if is_from_signal(error):
        raise error


def is_from_signal(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry and (inner := entry.tb_next):
        if has_interrupted(inner.tb_frame, entry.tb_frame):
            return True
        entry = inner
    return False


def has_interrupted(frame: FrameType, below: FrameType) -> bool:
    """A signal handler's frame is known by holding the frame that it interrupted."""
    for value in frame.f_locals.values():
        if (value[-1] if type(value) is tuple and value else value) is below:
            return True
    return False


def check_name(argument: str, value: object) -> str:
    """Return a tag, group or other name as plain text that any label or file can hold."""
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a non-empty string, not {type(value).__name__}")
    if not 0 < len(value) <= MAX_NAME_LENGTH:
        raise ValueError(
            f"{argument} must be a non-empty string of at most {MAX_NAME_LENGTH} characters"
        )
    try:
        return str.encode(value).decode()
    except UnicodeEncodeError:
        raise ValueError(
            f"{argument} must be text that UTF-8 can encode, but it holds a lone surrogate"
        ) from None


def check_integer(argument: str, value: Any, least: int | None = None) -> int:
    accepts = "an integer" if least is None else f"an integer of at least {least}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument} must be {accepts}, not {type(value).__name__}")
    if least is not None and int(value) < least:
        raise ValueError(f"{argument} must be {accepts}, not {value}")
    return int(value)


def check_number(argument: str, value: Any, above: float = 0) -> float:
    accepts = f"a finite number above {above}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be {accepts}, not {type(value).__name__}")
    if not above < float(value) < math.inf:
        raise ValueError(f"{argument} must be {accepts}, not {value}")
    return float(value)


def check_choice(argument: str, value: object, choices: Collection[str], also: str = "") -> None:
    if not (isinstance(value, str) and value in choices):
        accepts = ", ".join(f'"{choice}"' for choice in choices) + also
        got = repr(value) if isinstance(value, str | int | None) else type(value).__name__
        raise ValueError(f"{argument} must be one of {accepts}, not {got}")


def check_callable(argument: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{argument} must be a callable or None, not {type(value).__name__}")
