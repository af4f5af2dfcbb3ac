"""Starting afresh: a process moves on to a new file, and a `View` hides its earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pipestats.clock import EPOCH, now
from pipestats.disk import directory
from pipestats.stats import Snapshot
from pipestats.store.assembly import assemble
from pipestats.store.file import RETIRED, File
from pipestats.store.handle import StageHandle
from pipestats.store.parse import Contents
from pipestats.store.view import View

# Each of these forgets what it has gathered for the stages, and has not written yet.
on_restart: list[Callable[[list[StageHandle]], None]] = []


def forget(handles: list[StageHandle]) -> None:
    for hook in on_restart:
        hook(handles)


def view_from_now(
    path: str | None, found: list[Contents], own: list[File], sources: Sequence[Any]
) -> View:
    """It hides this process's `own` files and dead processes', which nobody may then take over."""
    start = now() + EPOCH
    hidden = {file.token for file in found if not file.alive} | {file.token for file in own}
    for token in hidden:
        directory.mark(path, RETIRED + token)
    since: dict[str | int, Snapshot] = {
        file.token: assemble([file], start) for file in found if file.token not in hidden
    }
    since.update(enumerate(source.read() for source in sources))
    return View(start, frozenset(hidden), since)


def close_idle(retired: list[File], found: Sequence[Contents] = ()) -> list[File]:
    """Returns the files that stay open, since their calls would otherwise seem to have died."""
    busy = {file.token for file in found if file.calls}
    for file in retired:
        if file.token not in busy:
            file.close()
    return [file for file in retired if file.token in busy]
