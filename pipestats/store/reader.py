"""Reads a store's files. It takes no lock on a file that has a writer."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from dataclasses import replace

from pipestats.disk import directory, system
from pipestats.stats import Snapshot
from pipestats.store import layout, suspensions
from pipestats.store.file import File, token_of
from pipestats.store.layout import DamagedError
from pipestats.store.parse import Contents, Parser, Tags

_TRIES = 5  # A copy that was made while a note changed twice fails its checksum.
_HEAD_BYTES = 256  # These hold the block that each new writer changes.


class _KnownFile:
    """One file and its last good bytes, which still count if the file is damaged or removed."""

    def __init__(self, token: str, log: suspensions.Log) -> None:
        self.parser = Parser(token, log)
        self.good, self._is_final = layout.MAGIC, False  # whether they were read without a writer
        self._ended: Contents | None = None  # the whole of it, as last read without a writer

    def read(self, copy: Callable[[], bytes], alive: bool, tags: Tags) -> Contents:
        for tries_left in reversed(range(_TRIES)):
            length, data, ended = len(self.good), copy(), self._ended
            # Each reset and each `auto` block leaves files behind, which seldom change again.
            if ended and not alive and tags is None and data == ended.data:
                return ended
            try:
                if len(data) < length:
                    raise DamagedError("it has shrunk")
                contents = self.parser.parse(data, alive, tags)
                break
            except DamagedError:
                if not tries_left:
                    raise
        # A call's age depends on when it is read.
        self._ended = None if alive or tags is not None or contents.calls else contents
        self.good, self._is_final = data, not alive
        return contents

    def if_unchanged(self, descriptor: int) -> bytes | None:
        """The bytes of a file without a writer, if it has had none since they were read."""
        good = self.good if self._is_final else b""
        is_whole = good and os.fstat(descriptor).st_size == len(good)
        is_same = is_whole and good.startswith(system.read_start(descriptor, _HEAD_BYTES))
        return good if is_same else None

    def remembered(self, tags: Tags) -> Contents:
        try:
            return replace(self.parser.parse(self.good, False, tags), calls=[])
        except DamagedError:  # The damage is in a lane that the last reading left out.
            return Contents()


class Reader:
    def __init__(self, complain: Callable[[str, str], None]) -> None:
        """`complain` is told the token of a file that can't be read, and why."""
        self._complain = complain
        self._files: dict[str, _KnownFile] = {}
        self._log = suspensions.Log()

    def read(self, path: str | None, own: File | None = None, tags: Tags = None) -> list[Contents]:
        """Every file's contents. `own` comes from memory, so it needs no directory."""
        found: dict[str, Contents] = {}
        self._log.folder = path
        known = list(self._files.items())
        if own:
            try:
                found[own.token] = self._file(own.token).read(own.copy, True, tags)
            except DamagedError as error:
                self._complain(own.token, f"this process's file is damaged: {error}")
        try:
            if path:
                directory.ensure(path, create=False)
            paths = directory.files(path) if path else []
        except OSError as error:
            paths = []
            if not isinstance(error, FileNotFoundError):
                self._complain("", f"{path} can't be read: {error.strerror}")
        for file in paths:
            token = token_of(file)
            if token not in found and not (own and token == own.token):
                try:
                    found[token] = self._read_file(file, token, tags)
                except (OSError, DamagedError) as error:
                    cause = error.strerror if isinstance(error, OSError) else error
                    self._complain(token, f"{file} can't be read: {cause}")
        for token, earlier in known:
            if token not in found:
                self._complain(token, f"a file in {path} has been removed")
                found[token] = earlier.remembered(tags)
        return _unless_suspended(list(map(_with_rank, found.values())))

    def _file(self, token: str) -> _KnownFile:
        return self._files.get(token) or self._files.setdefault(token, _KnownFile(token, self._log))

    def _read_file(self, path: str, token: str, tags: Tags) -> Contents:
        with system.opened(path) as (descriptor, alive):

            def copy() -> bytes:
                # One read to the very end: between two, a busy writer would always have moved on.
                for _ in range(_TRIES):
                    size = os.fstat(descriptor).st_size
                    if size > layout.MAX_FILE_BYTES:
                        break
                    data = system.read_start(descriptor, size + 1)
                    if len(data) <= size:
                        return data
                raise DamagedError("it is too large")

            if token not in self._files:
                regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
                heading = system.read_start(descriptor, len(layout.MAGIC)) if regular else b""
                layout.check_heading(heading)
            known = self._file(token)
            if alive:
                return known.read(copy, True, tags)
            last = known.if_unchanged(descriptor) or copy()
        # It is parsed after the lock is freed, since a new worker may be waiting to take it over.
        return known.read(lambda: last, False, tags)


def _unless_suspended(files: list[Contents]) -> list[Contents]:
    """No call is under way in a program that is seen, from outside, to be suspended."""
    if any(call.seconds >= suspensions.LONG for file in files for call in file.calls):
        mains = [a.process.get("pid") for a in files if a.alive and not a.process.get("worker")]
        if mains and all(type(pid) is int and system.is_stopped(pid) for pid in mains):
            return [replace(a, calls=[call for call in a.calls if call.dead]) for a in files]
    return files


def _with_rank(file: Contents) -> Contents:
    if file.rank is None:
        return file
    own = Snapshot(dict(file.stages), in_flight=(*file.calls, *file.interrupted))
    own, count = replace(own, turns=tuple(file.turns)).on_host("", file.rank), len(file.calls)
    file, calls = replace(file, turns=list(own.turns)), list(own.in_flight)
    return replace(file, stages=list(own.items()), calls=calls[:count], interrupted=calls[count:])
