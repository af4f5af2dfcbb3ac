"""What a measurement gives back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pipestats.notices import pass_signal

Kind = Literal["nan", "inf"]


class UnmeasurableError(TypeError):
    """An element has a part that can't be sized. The message never holds the element's contents.

    `cause` is a short, stable key: the qualified name of the part's type, or a limit's name.
    """

    def __init__(self, message: str, cause: str = "unknown") -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True, slots=True)
class NonFinite:
    """The NaN, Inf and null values in an element."""

    nan: int = 0
    inf: int = 0
    nulls: int = 0
    """Missing values, which are not NaN: None, Arrow nulls, NaT, pandas NA and masked values."""
    path: str | None = None
    """Where the first NaN or Inf is, such as `meta.w[3]`. Empty for a bare scalar."""
    kind: Kind | None = None
    """Which of the two that first one is."""
    unscanned: str | None = None
    """The type or limit that kept a part from being scanned. The counts are then lower bounds."""


CLEAN = NonFinite()
NAN = NonFinite(nan=1, path="", kind="nan")
INF = NonFinite(inf=1, path="", kind="inf")
NULL = NonFinite(nulls=1)


class PendingScan:
    """A scan that an accelerator may still be working on. It doesn't keep the element alive."""

    __slots__ = ("_cause", "_ready", "_result")

    def __init__(
        self, ready: Callable[[], bool], result: Callable[[], NonFinite], cause: str = "device"
    ) -> None:
        self._ready = ready
        self._result = result
        self._cause = cause

    def ready(self) -> bool:
        """Whether `result()` would return at once. Never waits."""
        try:
            return self._ready()
        except Exception as error:
            pass_signal(error)
            return True

    def result(self) -> NonFinite:
        """The counts, once the device has them."""
        try:
            return self._result()
        except Exception as error:
            pass_signal(error)
            # A device's fault surfaces in the pipeline's own next call; it isn't ours to raise.
            return NonFinite(unscanned=self._cause)


Found = NonFinite | PendingScan


def only_nulls(count: int) -> NonFinite:
    return NonFinite(nulls=count) if count else CLEAN


def combine(parts: Sequence[tuple[str, Found]]) -> Found:
    """Add up the scans of an element's parts, each given in order with its step of the path."""
    done = [(step, found) for step, found in parts if isinstance(found, NonFinite)]
    if len(done) == len(parts):
        return add_up(done)
    return PendingScan(
        lambda: all(isinstance(found, NonFinite) or found.ready() for _, found in parts),
        lambda: add_up([(step, wait_for(found)) for step, found in parts]),
    )


def wait_for(found: Found) -> NonFinite:
    return found if isinstance(found, NonFinite) else found.result()


def add_up(parts: Sequence[tuple[str, NonFinite]]) -> NonFinite:
    nan = inf = nulls = 0
    path = kind = unscanned = None
    for step, found in parts:
        nan += found.nan
        inf += found.inf
        nulls += found.nulls
        if path is None and found.path is not None:
            path, kind = step + found.path, found.kind
        unscanned = unscanned or found.unscanned
    if nan or inf or nulls or unscanned:
        return NonFinite(nan, inf, nulls, path, kind, unscanned)
    return CLEAN
