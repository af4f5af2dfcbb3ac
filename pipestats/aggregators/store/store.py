"""One aggregator's store, as this process sees it: from its first write to its removal."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pipestats.aggregators import seats
from pipestats.aggregators.store import directory, layout, system
from pipestats.aggregators.store.file import File
from pipestats.aggregators.store.handle import Handle
from pipestats.aggregators.store.parse import Contents, open_slots
from pipestats.aggregators.store.reader import Reader, Tags, assemble
from pipestats.notices import pass_signal, warn
from pipestats.stats import Snapshot
from pipestats.stats.text import printable, quoted

MAX_TAGS = 1000
OVERFLOW_TAG = "(too many tags)"
_KEPT_DEATHS = 32

before_snapshot: list[Callable[[], None]] = []


class Store:
    """Without a path, it stays in this process's memory."""

    def __init__(self, path: str | None, owner: bool = False, creates: bool = False) -> None:
        self.path = path
        self.sources: list[Callable[[], Snapshot]] = []  # what other hosts recorded
        self.relay: Any = None  # pickled with the store, and called to get one on another host
        self._owner, self._creates = owner, creates
        self._default = False
        self._start = layout.now() + layout.EPOCH
        self._handles: dict[tuple[str, str, str], Handle] = {}
        self._tags: set[str] = set()
        self._said: set[object] = set()
        self._file: File | None = None
        self._directory: system.Held | None = None
        self._reset()
        stores.add(self)
        if owner:
            _remove_at_end(self)

    @classmethod
    def shared(cls, default: bool = False) -> Store:
        """A store that worker processes can reach."""
        try:
            path = directory.family_path() if default else directory.new_path()
            store = cls(path, owner=not default or seats.is_main_process(), creates=True)
        except OSError as error:  # with no descriptor left, not even a module can be imported
            store = cls(None)
            store._unwritable(error)
        store._default = default
        return store

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._reader = Reader(_weakly(self._unreadable))
        self.groups: dict[str, set[str]] = {}
        self._abandon_file()

    def _abandon_file(self) -> None:
        file, self._file = self._file, None
        for handle in list(self._handles.values()):
            lanes, handle.lanes = handle.lanes, {}
            handle.quick.clear()
            for lane in lanes.values():
                lane.detach()
        if file:
            file.close()

    def handle(self, prefix: str, tag: str, kind: str) -> Handle:
        handle = self._handles.get((prefix, tag, kind))
        if handle is None:
            if tag not in self._tags and len(self._tags) >= MAX_TAGS and tag != OVERFLOW_TAG:
                self.warn_once(
                    "tags",
                    f"pipestats has met its limit of {MAX_TAGS:,} tags at {quoted(tag)}; further "
                    f'ones count under "{OVERFLOW_TAG}". Is a tag made for each element? Use one '
                    "tag, with by= for groups or key= to name elements.",
                )
                return self.handle(prefix, OVERFLOW_TAG, kind)
            self._tags.add(tag)
            handle = self._handles.setdefault((prefix, tag, kind), Handle(self, prefix, tag, kind))
        return handle

    def file(self) -> File:
        if self._file is None:
            with self._lock:
                if self._file is None:
                    self._file = self._claim()
        return self._file

    def _claim(self) -> File:
        file = File(_weakly(self._unwritable))
        number, worker = seats.loader_worker(), not self._owner
        role = seats.role_of(seats.process_name()) if number is None else f"worker {number}"
        if self.path and self._default and worker and os.path.isdir(directory.family_path()):
            self.path = directory.family_path()  # a fork server made it under a key of its own
        if self.path:
            try:
                self._open_directory()
                file.claim(self.path, role)
            except OSError as error:
                self._unwritable(error)
        _bury(file)
        stacks = system.offer_stacks() if worker and file.path else None
        process = {"pid": os.getpid(), "parent": os.getppid(), "program": _program()}
        file.write_json(
            ("process",), {**process, "worker": worker and bool(self.path), "stacks": stacks}
        )
        return file

    def _open_directory(self) -> None:
        assert self.path
        directory.ensure(self.path, self._creates)
        if self._owner and os.name == "posix":
            # systemd-tmpfiles spares a directory that is locked.
            self._directory = system.Held(self.path)
            system.lock(self._directory.fileno(), shared=True)

    def _unwritable(self, error: OSError) -> None:
        pass_signal(error)
        self.warn_once(
            "store",
            f"pipestats can't write to {printable(self.path or 'a file')}: {error.strerror}. "
            "Statistics go on within each process, but the main one won't see all of its "
            "workers'. TMPDIR chooses the directory.",
        )

    def check(self) -> None:
        """Leave a file that has been overwritten, without waiting for a reader to notice."""
        if (file := self._file) and file.overwritten:
            self._unreadable(file.token, "this process's file has been overwritten")

    def _unreadable(self, token: str, problem: str) -> None:
        if self._file and token == self._file.token:
            self._abandon_file()
            for handle in list(self._handles.values()):
                handle.declare(False)
        self.warn_once(
            "store",
            f"pipestats: {printable(problem)}. What was last read from it still counts, and this "
            "process's statistics go on.",
        )

    def warn_once(self, key: object, message: str) -> None:
        """Warn once for the whole program: a marker file tells the other processes."""
        if key in self._said:
            return
        self._said.add(key)
        if directory.mark(self.path, f"warned-{directory.digest(key)}"):
            warn(message)

    def read(self, tags: Tags = None) -> list[Contents]:
        for settle in before_snapshot:
            settle()
        own = self._file
        found = self._reader.read(self.path, own, tags)
        # If it was damaged, its successor lists the tags.
        return self._reader.read(self.path, self._file, tags) if own is not self._file else found

    def snapshot(self, tags: Tags = None) -> Snapshot:
        """With `tags`, it holds those stages alone, which is quicker."""
        snapshot = assemble(self.read(tags), self._start, tags)
        others = [source() for source in self.sources]
        return Snapshot.merged([snapshot, *others]) if others else snapshot

    def address(self) -> tuple[Any, ...]:
        """What `attach` needs to find the store from another process."""
        if self.path and self._creates and not os.path.isdir(self.path):
            with contextlib.suppress(OSError):
                self._open_directory()
        return self.path, seats.open_stage(), self.relay


stores: weakref.WeakSet[Store] = weakref.WeakSet()
_swept = False


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Spares a store the cycle that would keep its files until the next garbage collection."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (reference() or (lambda *_: None))(*arguments)


def _program() -> str:
    return os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""


def _bury(file: File) -> None:
    """Keep a record of the calls in which the file's last writer died, and free their slots."""
    pid = file.read_json(("process",), {}).get("pid", 0)
    deaths = []
    for name, body in list(file.blocks.items()):
        for at, began, index in open_slots(name, body):
            seat = file.read_json(("seat", name[3]), ["", 0])
            deaths.append([*name[2:], *seat, pid, began, index])
            body[at : at + 8].cast("d")[0] = 0.0
    if deaths:
        file.write_json(("deaths",), (file.read_json(("deaths",), []) + deaths)[-_KEPT_DEATHS:])


def _remove_at_end(store: Store) -> None:
    from multiprocessing.util import Finalize

    global _swept
    if not _swept:
        _swept = True
        directory.sweep()
    # Unlike atexit, this runs after the children have been joined, and never in one of them.
    Finalize(store, remove, (weakref.ref(store), store.path), exitpriority=-100)


def remove(reference: Callable[[], Store | None], path: str) -> None:
    if store := reference():  # a later exit hook may still ask for a snapshot
        store._said.add("store")
        store._creates = False
        store.read(tags=())
    directory.remove(path)


def _after_fork() -> None:
    for store in list(stores):
        store._owner, store.sources = False, []
        store._directory = None
        store._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
