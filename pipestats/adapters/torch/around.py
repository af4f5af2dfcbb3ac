"""The stages of a DataLoader's own process: the sampler before a batch, and pinning after it.

The sampler is never wrapped, since trainers inspect, replace and save it. The iterator's requests
to it are timed instead, one for each batch.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pipestats.notices import private_api
from pipestats.stats import Kind
from pipestats.store import this_thread
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.hot_path import measured_call, measured_next
from pipestats.wrap.probe import Probe

# Indices are no data, and a pinned batch is measured as the loader hands it out.
_ONLY_TIME = {"size": None, "on_nonfinite": "off", "fields": False, "expect": None}
_MESSAGES = ("torch.utils.data.", "torchdata.")  # Their own messages pass the pin thread too.


def _probe(fetch: Probe, kind: Kind) -> Probe:
    return Probe(f"{fetch.tag.rpartition('/')[0]}/{kind}", kind, fetch.options | _ONLY_TIME)


def _in_loader() -> bool:
    """Outside of a watched loader, these stages would be taken for what the loop waits on."""
    return this_thread().context.kind == Kind.LOADER


class Sampler:
    """One iterator's stage. It holds the iterator weakly, since freeing that ends the workers."""

    def __init__(self, fetch: Probe, iterator: Any, next_index: Callable[[Any], Any]) -> None:
        reference = weakref.ref(iterator)
        self._fetch = fetch
        self._ask: Callable[[], Any] = lambda: next_index(reference())
        self._cursor: Cursor | None = None

    def _stage(self) -> Cursor:
        if self._cursor is None:
            probe = _probe(self._fetch, Kind.SAMPLER)
            self._cursor = self._pipestats = Cursor(probe, None, self._ask, StopIteration)
        return self._cursor

    def begin_pass(self, start: Callable[[], None]) -> None:
        """`start` calls the sampler's `__iter__`, in which some samplers do all their work."""
        if (cursor := self._cursor) and not cursor.first:
            cursor.restart()
        self._stage().open(lambda _: start(), None) if _in_loader() else start()

    def next(self) -> Any:
        # A loader with workers goes on asking after the end.
        return measured_next(self) if _in_loader() and not self._stage().ended else self._ask()


class Pin:
    """One iterator's stage. The thread that is to pin the next batch holds it."""

    def __init__(self, fetch: Probe) -> None:
        self._fetch, self._loader, self._has_thread = fetch, fetch.tag.rpartition("/")[0], False
        self._pipestats: Cursor | None = None

    def expect_batch(self, iterator: Any) -> None:
        if thread := vars(iterator).get("_pin_memory_thread"):
            if not self._has_thread:
                self._has_thread, thread._pipestats_pin = True, self
        elif _in_loader():
            vars(threading.current_thread())["_pipestats_pin"] = self

    def call(self, pin: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        is_batch = data is not None and not type(data).__module__.startswith(_MESSAGES)
        # After a fetch that failed, the stage is still there for whatever pins next.
        if not (is_batch and (self._has_thread or _in_loader())):
            return pin(data, *args, **kwargs)
        if self._pipestats is None:
            self._pipestats = Cursor(_probe(self._fetch, Kind.PIN), pin, pin)
            if self._has_thread:
                this_thread().consumer = self._loader
        return measured_call(self, data, *args, **kwargs)


def intercept(replace: Callable[[Any, str, Any], None] = setattr) -> None:
    with private_api("DataLoader", "pinning isn't a stage"):
        module = sys.modules["torch.utils.data._utils.pin_memory"]
        if hasattr(pin := module.pin_memory, "_pipestats"):
            return

        @functools.wraps(pin)
        def pin_memory(data: Any, *args: Any, **kwargs: Any) -> Any:
            # The stage is taken away, since the function calls itself for each part of a batch.
            held = vars(threading.current_thread())
            if (stage := held.pop("_pipestats_pin", None)) is None:
                return pin(data, *args, **kwargs)
            try:
                return stage.call(pin, data, *args, **kwargs)
            finally:
                if stage._has_thread:
                    held["_pipestats_pin"] = stage

        pin_memory._pipestats = True  # type: ignore[attr-defined]
        replace(module, "pin_memory", pin_memory)
