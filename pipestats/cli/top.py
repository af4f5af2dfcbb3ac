"""`pipestats top`: running programs, live."""

from __future__ import annotations

import contextlib
import json
import os
import select
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from pipestats.cli import programs, screen
from pipestats.cli.files import CommandError
from pipestats.cli.programs import ProgramStore
from pipestats.cli.recent import Recent

_WAITING = "Waiting for a program that uses pipestats, such as `pipestats run train.py`."


class _Watched:
    """The programs on the screen. They may come and go."""

    def __init__(self, pid: int | None) -> None:
        found = programs.readable_stores() if pid is None else programs.of_program(pid)
        if pid is not None and not found[0].alive:
            raise CommandError(f"{found[0]} has died; `pipestats report {pid}` says where")
        self._pid = None if pid is None else found[0].pid
        self._met: set[str] = set()
        self.shown: dict[ProgramStore, Recent] = {}
        self._add(found)

    def _add(self, found: list[ProgramStore]) -> None:
        self._met.update(source.path for source in found)
        for source in found:
            if source.alive and self._pid in (None, source.pid):
                # A program that has ended stays until there is a new one to show.
                self.shown = {old: past for old, past in self.shown.items() if old.alive}
                self.shown[source] = Recent(source.snapshot)

    def refresh(self) -> None:
        for source, recent in self.shown.items():
            if source.alive:
                source.refresh()
                recent.add(source.snapshot)
        self._add(programs.readable_stores(skip=self._met))

    def draw(self, width: int, height: int | None = None) -> RenderableType:
        parts: list[RenderableType] = []
        room = height and height // max(len(self.shown), 1) - 1
        for source, recent in self.shown.items():
            state = "running" if source.alive else "ended"
            parts += [screen.draw(f"{source}, {state}", recent.frame(), width, room), Text()]
        return Group(*parts[:-1]) if parts else Text(_WAITING)


def main(arguments: Namespace) -> int:
    watched, console = _Watched(arguments.pid), Console(highlight=False)
    if arguments.once or arguments.json or not sys.stdout.isatty() or console.is_dumb_terminal:
        if not watched.shown:
            raise CommandError("no program of yours is recording; start one with `pipestats run`")
        time.sleep(arguments.interval)
        watched.refresh()
        if arguments.json:
            frames = [
                {"pid": source.pid, "program": source.name, "running": source.alive}
                | recent.frame().to_dict()
                for source, recent in watched.shown.items()
            ]
            print(json.dumps(frames, indent=2))
        else:
            console.print(watched.draw(console.width))
        return 0
    live = Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False)
    with contextlib.suppress(KeyboardInterrupt), _keyboard() as quits_within, live:
        while True:
            # rich would trust a COLUMNS from before the window was resized.
            if all(size := os.get_terminal_size(sys.stdout.fileno())):
                console.size = size.columns, size.lines
            live.update(watched.draw(console.width, console.height), refresh=True)
            ended = arguments.pid and not any(source.alive for source in watched.shown)
            if ended or quits_within(arguments.interval):
                break
            watched.refresh()
    if watched.shown:  # the last frame outlives the screen
        console.print(watched.draw(console.width))
    return 0


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits for some seconds, and says whether q was pressed."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield _sleep
        return
    import termios
    import tty

    keys = sys.stdin.fileno()

    def quits_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while select.select([keys], [], [], max(deadline - time.monotonic(), 0))[0]:
            pressed = os.read(keys, 64)
            if not pressed or b"q" in pressed.lower():
                return True
        return False

    settings = termios.tcgetattr(keys)
    tty.setcbreak(keys)
    try:
        yield quits_within
    finally:
        with contextlib.suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(keys, termios.TCSADRAIN, settings)


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return False
