"""One aggregator's store, as this process sees it: from its first write to its removal."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import platform
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pipestats import process
from pipestats.clock import EPOCH, now
from pipestats.disk import directory, job, system
from pipestats.notices import pass_signal, warn
from pipestats.stats import InFlight, Kind, Snapshot
from pipestats.stats.settings import Cores
from pipestats.stats.stage import S
from pipestats.stats.text import printable, quoted
from pipestats.store import calls, family, restart, threads
from pipestats.store.file import File
from pipestats.store.handle import StageHandle
from pipestats.store.membership import Membership
from pipestats.store.parse import Contents, Tags
from pipestats.store.reader import Reader
from pipestats.store.suspensions import Log, Witness
from pipestats.store.view import View

MAX_TAGS = 1000
OVERFLOW_TAG = "(too many tags)"

before_read: list[Callable[[], None]] = []  # These write what they have held back.
borrowed: set[str] = set()  # Other programs' stores, which wrappers unpickled here record into.


class Store:
    """A store without a path stays in this process's memory."""

    def __init__(self, path: str | None, owner: bool = False, creates: bool = False) -> None:
        self._path = path
        self._key: str | None = None  # A worker has yet to look up its parent's path under this.
        self.sources: list[Any] = []  # Each has a `read` that gives what other hosts recorded.
        self.relay: Any = None  # It is pickled with the store, and opens one on another host.
        self._owner, self._creates = owner, creates
        self._had_owner = owner  # Unlike `_owner`, it stays true in a forked child.
        self._is_default = False
        self._member = Membership()
        self._start = now() + EPOCH
        self._handles: dict[tuple[str, str, str], StageHandle] = {}
        self._tags: set[str] = set()
        self.spans: set[str] = set()  # the tags of spans, as snapshots show them
        self.absent: set[str] = set()  # the tags of which a consumer in this process is away
        self._said: set[object] = set()
        self._file: File | None = None
        self._retired: list[File] = []  # This process's earlier files, in which calls may be open.
        self._reset()
        stores.add(self)

    @classmethod
    def shared(cls, default: bool = False) -> Store:
        """A store that worker processes can reach."""
        try:
            key = family.DEFAULT if default else family.new_key()
            inherits = default or key in family.settings() or process.is_bootstrapping()
            path = family.default_path() if default else directory.new_path()
            store = cls(path, process.is_main_process() or not inherits, creates=True)
            store._key, store._is_default = key, default
            store._member.in_job = path == job.path()
            if store._owner:
                _own(store, key)
        except OSError as error:  # Without a free descriptor, even an import fails.
            store = cls(None)
            store._unwritable(error)
        return store

    @property
    def path(self) -> str | None:
        if self._key and not self._owner and not process.is_bootstrapping():
            key, self._key = self._key, None
            self._follow_parent(key)
        return self._path

    def _follow_parent(self, key: str) -> None:
        """Look up the parent's path, which a worker that is still importing can't know."""
        if self._file and not self._file.provisional:
            return
        path = family.default_path() if self._is_default else family.settings().get(key)
        self._path = path or (self._path if self._had_owner else None)
        if not self._path:
            self.warn_once(
                "store",
                "pipestats: an aggregator is made as this worker imports the program, but its "
                "parent had none from that line, so it won't see these counts. Make the aggregator "
                "before the worker, or pass it as an argument.",
            )

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._reader = Reader(_weakly(self._unreadable))
        self.groups: dict[str, set[str]] = {}
        self._abandon_file()

    def _abandon_file(self) -> None:
        file, self._file = self._file, None
        scratch = File(lambda error: None)
        for handle in list(self._handles.values()):
            for lane in handle.drop_lanes():
                lane.detach(scratch)
        if file:
            file.close()

    def restart(self) -> View:
        """Record into a new file from now on. Returns the view of all that comes after."""
        with self._lock:
            found, own = self.read(), [self._file] if self._file else []
            view = restart.view_from_now(self.path, found, self._retired + own, self.sources)
            handles, self._file = list(self._handles.values()), None
            for handle in handles:
                handle.drop_lanes()
            restart.forget(handles)
            self.file()  # Without a file in use, the program would seem to have ended.
            self._retired = restart.close_idle(self._retired, found) + own
        return view

    def share(self, view: View) -> None:
        """Leave this program's and rank's part of the view for the report of `pipestats run`."""
        if self._member.in_job and self.path:
            files = self._member.of_this_rank(self._member.of_this_program(self.read(tags=())))
            view.save(self.path, {file.token for file in files})

    def add_source(self, source: Any, relay: Any) -> None:
        self.sources.append(source)
        self.relay = relay or self.relay

    @property
    def is_unused(self) -> bool:
        """Whether nothing is recorded yet. A later `join` would lose the counts so far."""
        return self._file is None

    def join(self, path: str | None, relay: Any) -> None:
        """Record from now on as a worker in `path`, which a remote source reads."""
        if path:
            directory.ensure(path, create=True)
        if self._file:  # What it has recorded so far stays where it is.
            self._reset()
            restart.forget(list(self._handles.values()))
        self._path, self._key, self.relay, self._owner = path, None, relay, False
        self._member.in_job = False
        self.file()

    def rank(self) -> int | None:
        """This process's rank, if the store is a job's."""
        self._member.update_rank((self._file, *self._retired))
        return self._member.rank

    def cell(self, *name: str) -> memoryview:
        """Four words of this process's own, for a Run's figures."""
        return self.file().cell(*name)

    def add(self, section: S, tag: str = "") -> S:
        """Merge it into this process's section of that name. With no tag, it is the program's."""
        file, name = self.file(), ("section", section.name, tag)
        with file.lock:
            known: Any = file.sections.get(name)
            if known is None and (saved := file.read(name)):  # An earlier writer left it.
                known = section.decode(json.loads(saved), section.name)
            whole = file.sections[name] = section.merged([known, section] if known else [section])
            file.write_json(name, whole.encode())
        return whole

    def witness(self) -> Witness:
        """Start a thread that lets the time be left out for which this process is suspended."""
        return Witness(self.file().path and self.path)

    @property
    def suspensions(self) -> Log:
        return Log(self._path)

    def set_root(self, tag: str) -> None:
        self.file().write_json(("root",), [now() + EPOCH, tag])

    def stack_dump(self, call: InFlight) -> str | None:
        """What faulthandler writes for the thread of another process that is in the call."""
        for file in self.read(tags=()):
            if file.alive and file.process.get("pid") == call.pid and file.process.get("stacks"):
                return system.ask_stack(call.pid, call.thread, file.process["stacks"])
        return None

    def handle(self, prefix: str, tag: str, kind: Kind) -> StageHandle:
        self.rank()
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
            handle = self._handles.setdefault(
                (prefix, tag, kind), StageHandle(self, prefix, tag, kind)
            )
        return handle

    def file(self) -> File:
        if self._file and self._file.provisional and not process.is_bootstrapping():
            self._abandon_file()
        if self._file is None:
            with self._lock:
                if self._file is None:
                    self._file = self._claim()
                    if process.loader_worker() is None:
                        self.add(Cores(process.usable_cores()))
        return self._file

    def _claim(self) -> File:
        file = File(_weakly(self._unwritable))
        number, worker = process.loader_worker(), not self._owner
        pool = threads.pool_of(process.process_name()) if number is None else f"worker {number}"
        if self._key and process.is_bootstrapping() and not family.is_parents(self.path):
            file.provisional = True  # The parent ran this import too, and counted its calls.
        elif self.path:
            try:
                self._open_directory()
                file.claim(self.path, pool, self.rank(), self._member.family)
            except OSError as error:
                self._unwritable(error)
        calls.record_deaths(file)
        stacks = system.offer_stacks(self.path) if file.path and self.path else None
        ids = {"pid": os.getpid(), "parent": os.getppid(), "program": _program(), "stacks": stacks}
        self.rank()
        ids |= self._member.note()
        file.write_json(("process",), {**ids, "worker": worker and bool(self.path)})
        return file

    def _open_directory(self) -> None:
        assert self.path
        self._member.enter(self.path, self._creates, self._owner)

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
        for settle in before_read:
            settle()
        own = self._file
        found = self._reader.read(self.path, own, tags)
        # If our file was damaged, a new one has replaced it and lists the tags, so read again.
        return self._reader.read(self.path, self._file, tags) if own is not self._file else found

    def snapshot(self, tags: Tags = None, view: View | None = None) -> Snapshot:
        """With `tags`, it holds those stages alone, which takes less time."""
        if self._is_default and borrowed:
            self.warn_once(
                "borrowed",
                "pipestats: these statistics leave out wrappers that were unpickled here, since "
                "they count in the running program that pickled them "
                f"({printable(min(borrowed))}). To count them here, pickle the plain object "
                "(pipestats.unwrap) and wrap it after loading.",
            )
        self.rank()
        files, others = self.read(tags), [source.read() for source in self.sources]
        return (view or View()).snapshot(self._member, files, others, self._start, tags)

    def address(self) -> tuple[Any, ...]:
        """What `attach` needs to find the store from another process."""
        if self.path and self._creates and not os.path.isdir(self.path):
            with contextlib.suppress(OSError):
                self._open_directory()
        default_on = platform.node() if self._is_default else None
        return self.path, threads.open_stage(), self.relay, default_on


stores: weakref.WeakSet[Store] = weakref.WeakSet()
_sweep_once = functools.cache(job.sweep)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Avoid a reference cycle, which would keep a store's files until a garbage collection."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (reference() or (lambda *_: None))(*arguments)


def _program() -> str:
    return os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""


def _own(store: Store, key: str) -> None:
    """Tell this process's workers the path, and remove the directory when the store ends."""
    from multiprocessing.util import Finalize

    _sweep_once()
    settings = family.settings()
    settings[key] = store.path
    # Unlike atexit, this runs after the children have been joined, and never in one of them.
    Finalize(store, remove, (weakref.ref(store), store.path), exitpriority=-100)
    Finalize(store, settings.pop, (key, None))
    if store._member.in_job:
        with contextlib.suppress(OSError):  # The first write reports it.
            store._open_directory()


def remove(reference: Callable[[], Store | None], path: str) -> None:
    if store := reference():  # A later exit hook may still ask for a snapshot.
        store._said.add("store")
        store._creates = False
        store.read(tags=())
        if store._member.in_job:  # Its last member removes it.
            return
    if not directory.remove(path):  # Windows and NFS keep a file that is open.
        if store:
            store._path = None
            store._abandon_file()
        gc.collect()  # A file stays mapped until its lanes, which are in cycles, are freed.
        if not directory.remove(path):
            directory.mark(path, directory.ENDED)


@process.after_fork
def _after_fork() -> None:
    for store in list(stores):
        store._owner, store.sources = False, []
        store._member.after_fork()
        store._retired = restart.close_idle(store._retired)
        store._reset()
