"""Reading and writing the user's files, with one line for whatever goes wrong."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipestats.notices import printable

if TYPE_CHECKING:
    from pipestats.stats import Snapshot

_LARGEST = 2**28  # a checkpoint given by mistake must not fill the memory


class CommandError(Exception):
    """Ends the command with its message and exit code 2."""


class Request(NamedTuple):
    """The report that `run` is to give."""

    folder: str  # the job's store
    root: str | None
    rank: str | None
    own_rank: bool  # The store's other ranks are left out.
    save: str | None
    html: str | None


def say(message: str) -> None:
    print(f"pipestats: {printable(message)}", file=sys.stderr)


def load(path: str) -> Snapshot:
    from pipestats.stats import Snapshot  # It loads numpy, which `run` must not do early.

    try:
        if path == "-":
            data = sys.stdin.buffer.read(_LARGEST + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ValueError("not a pipestats snapshot: it is larger than 256 MiB")
        return Snapshot.from_json(data)
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CommandError(f"{'standard input' if path == '-' else path}: {error}") from None


def outputs(*paths: str | None, sources: Sequence[str] = ()) -> list[str | None]:
    """The paths made absolute, once it is clear that they can be written and spoil nothing."""
    taken = set(map(os.path.realpath, sources))
    for path in (path for path in paths if path is not None):
        real = os.path.realpath(path)
        folder = os.path.dirname(real)
        if real in taken:
            raise CommandError(f"can't write {path}: this command uses that file already")
        for problem, number in (
            (os.path.isdir(real), errno.EISDIR),
            (not os.path.isdir(folder), errno.ENOENT),
            (not os.access(path if os.path.exists(path) else folder, os.W_OK), errno.EACCES),
        ):
            if problem:
                raise CommandError(f"can't write {path}: {os.strerror(number)}")
        taken.add(real)
    return [path and os.path.abspath(path) for path in paths]


def write(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"can't write {path}: {error.strerror}") from None
