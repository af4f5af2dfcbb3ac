"""The file that a table was read from, as the key of a stage's elements."""

from __future__ import annotations

import os
from collections.abc import Callable

from pipestats.store import LATEST, ThreadState, this_thread
from pipestats.wrap.probe import Probe

shown: dict[tuple[ThreadState, str], str | None] = {}  # the latest file, by thread and tag


def name_of(path: object) -> str | None:
    """Of an address it is only the last part, since the rest may hold a password."""
    name = os.fsdecode(path) if isinstance(path, str | os.PathLike) else None
    return name.partition("?")[0].rpartition("/")[2] if name and "://" in name else name


def show(state: ThreadState, probe: Probe, file: str | None) -> None:
    """The stage's next elements on this thread come from this file."""
    if shown.get((state, probe.tag), "") is not file:
        shown[state, probe.tag] = file
        for handle in probe.handles:
            probe.guarded("its store", handle.show_key, state, LATEST, file or "")


def key_of(tag: str) -> Callable[[object], str | None]:
    """A `key=` for the stage."""
    return lambda _: shown.get((this_thread(), tag))
