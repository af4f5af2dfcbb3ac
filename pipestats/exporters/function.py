"""`export`: each window's figures, to a function of the user's."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable

from pipestats.aggregators import Aggregators, readable
from pipestats.aggregators.memory import steady
from pipestats.exporters.periodic import Publisher
from pipestats.hooks import ask
from pipestats.notices import check_number, disabled
from pipestats.stats import Snapshot

__all__ = ["export"]

_TIMEOUT_SECONDS = 10.0


def export(
    function: Callable[[dict[str, float]], object],
    every_seconds: float = 15,
    aggregator: Aggregators = None,
) -> Publisher:
    """Call `function` from a thread with each window's `to_dict()`, and at `close()` or exit.

    The first window begins at the aggregator's start. If a call raises, the next window covers its
    time too.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    if inspect.iscoroutinefunction(function):
        raise TypeError("function can't be async, since it is called from a thread with no loop")
    every_seconds = check_number("every_seconds", every_seconds)
    source = None if disabled() else steady(readable(aggregator))
    call, sent = ask("on_another_thread", function) or function, Snapshot()

    def send(outcome: str) -> None:
        nonlocal sent
        taken = source.snapshot() if source else sent
        if figures := (taken - sent).to_dict():
            call(figures)
        sent = taken

    name = getattr(function, "__qualname__", type(function).__name__)
    destination = os.urandom(8).hex()  # Each call is an export of its own.
    return Publisher(
        send, destination, f"export to {name}", every_seconds, _TIMEOUT_SECONDS, at_once=False
    )
