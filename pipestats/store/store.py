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
from pipestats.store import family, threads
from pipestats.store.file import RETIRED, File
from pipestats.store.handle import StageHandle
from pipestats.store.parse import NO_THREAD, Contents, key_at, open_slots
from pipestats.store.reader import Reader, Tags, assemble
from pipestats.store.suspensions import Log, Witness
from pipestats.store.view import View

MAX_TAGS = 1000
OVERFLOW_TAG = "(too many tags)"
_KEPT_DEATHS = 32

before_read: list[Callable[[], None]] = []
on_restart: list[Callable[[list[StageHandle]], None]] = []  # These forget what they have gathered.
borrowed: set[str] = set()  # Other programs' stores, which wrappers unpickled here record into.


class Store:
    """Without a path, it stays in this process's memory."""

    def __init__(self, path: str | None, owner: bool = False, creates: bool = False) -> None:
        self._path = path
        self._key: str | None = None  # A worker has yet to look up its parent's path under this.
        self.sources: list[Any] = []  # Each has a `read` that gives what other hosts recorded.
        self.relay: Any = None  # It is pickled with the store, and opens one on another host.
        self._owner, self._creates = owner, creates
        self._had_owner = owner  # It stays true in a forked child.
        self._is_default = self._in_job = False
        self._rank: int | None = None
        self._start = now() + EPOCH
        self._handles: dict[tuple[str, str, str], StageHandle] = {}
        self._tags: set[str] = set()
        self.spans: set[str] = set()  # the tags of spans, as snapshots show them
        self._said: set[object] = set()
        self._file: File | None = None
        self._retired: list[File] = []  # This process's earlier files, in which calls may be open.
        self._directory: system.Held | None = None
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
            store._in_job = path == job.path()
            if store._owner:
                _own(store, key)
        except OSError as error:  # with no descriptor left, not even a module can be imported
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
        """An import can't know the parent's path, and a fork server has a family of its own."""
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
            lanes, handle.lanes = handle.lanes, {}
            handle.hot_lanes.clear()
            handle.slow = 0.0
            for lane in lanes.values():
                lane.detach(scratch)
        if file:
            file.close()

    def restart(self) -> View:
        """Record into a new file from now on. Returns the view of all that comes after."""
        with self._lock:
            files, start, own = self.read(), now() + EPOCH, self._file
            hidden = {a.token for a in files if not a.alive or (own and a.token == own.token)}
            hidden |= {file.token for file in self._retired}
            for token in hidden:
                directory.mark(self.path, RETIRED + token)
            since: dict[str | int, Snapshot] = {
                file.token: assemble([file], start) for file in files if file.token not in hidden
            }
            since.update(enumerate(source.read() for source in self.sources))
            handles, self._file = list(self._handles.values()), None
            for handle in handles:
                handle.lanes, handle.slow = {}, 0.0
                handle.hot_lanes.clear()
            for forget in on_restart:
                forget(handles)
            self.file()  # Without a file in use, the program would seem to have ended.
            # A closed file's open calls would seem to have died.
            busy = {file.token for file in files if file.calls}
            for file in self._retired:
                if file.token not in busy:
                    file.close()
            self._retired = [a for a in self._retired if a.token in busy] + ([own] if own else [])
        return View(start, frozenset(hidden), since)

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
            for forget in on_restart:
                forget(list(self._handles.values()))
        self._path, self._key, self.relay, self._owner = path, None, relay, False
        self._in_job = False
        self.file()

    def rank(self) -> int | None:
        """This process's rank in a job. It may get one late, and its file then says so."""
        if self._in_job and (rank := family.rank()) != self._rank:
            self._rank = rank
            for file in filter(None, (self._file, *self._retired)):
                file.write_json(
                    ("process",), file.read_json(("process",), {}) | {"rank": self._rank}
                )
        return self._rank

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
        kin = job.family() if self._in_job and job.is_by_run() else ""
        if self._key and process.is_bootstrapping() and not _is_familys(self.path):
            file.provisional = True  # The parent ran this import too, and counted its calls.
        elif self.path:
            try:
                self._open_directory()
                file.claim(self.path, pool, self.rank(), kin)
            except OSError as error:
                self._unwritable(error)
        _record_deaths(file)
        stacks = system.offer_stacks(self.path) if file.path and self.path else None
        ids = {"pid": os.getpid(), "parent": os.getppid(), "program": _program(), "stacks": stacks}
        ids["rank"] = self.rank()
        if kin:
            ids |= {"family": kin, "lineage": " ".join(job.lineage())}
        file.write_json(("process",), {**ids, "worker": worker and bool(self.path)})
        return file

    def _open_directory(self) -> None:
        assert self.path
        if self._in_job:
            job.join(self.path)
        directory.ensure(self.path, self._creates)
        if self._owner and not self._in_job and os.name == "posix":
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
        rank = self.rank()
        files, others = self.read(tags), [source.read() for source in self.sources]
        view = view or View()
        if self._in_job and job.is_by_run() and not view.whole_job:
            files = _of_this_program(files, rank)
        if view.own_rank and rank is not None:
            # Rank 0 takes the processes without a rank, so that the ranks' parts add up.
            files = [file for file in files if (file.rank or 0) == rank]
        return view.snapshot(files, others, self._start, tags)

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


def _is_familys(path: str | None) -> bool:
    """Whether a worker that is still starting can be sure that its parent reads this directory."""
    return (
        path is not None and path in (directory.family_path(), job.path()) and os.path.isdir(path)
    )


def _of_this_program(files: list[Contents], rank: int | None) -> list[Contents]:
    """What this process would see without `pipestats run`, and the programs that it has started.

    The other ranks are left out even where this one has started them, as under Lightning.
    """
    own, last = job.family(), " ".join(job.lineage()[-1:])
    return [
        file
        for file in files
        if file.process.get("family", own) == own
        or (last in file.process["lineage"] and (rank is None or file.rank in (None, rank)))
    ]


def _program() -> str:
    return os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""


def _record_deaths(file: File) -> None:
    """Keep a record of the calls in which the file's last writer died, and free their slots."""
    pid = file.read_json(("process",), {}).get("pid", 0)
    deaths = []
    for name, block in list(file.blocks.items()):
        body = block.cast("B")
        for at, began, index in open_slots(name, body):
            thread = file.read_json(("thread", name[3]), NO_THREAD)
            key = key_at(file.blocks.get(("key", *name[2:4])), index)
            deaths.append([*name[2:], *thread, pid, began, index, key])
            body[at : at + 8].cast("d")[0] = 0.0
    if deaths:
        file.write_json(("deaths",), (file.read_json(("deaths",), []) + deaths)[-_KEPT_DEATHS:])


def _own(store: Store, key: str) -> None:
    """Tell this process's workers the path, and remove the directory when the store ends."""
    from multiprocessing.util import Finalize

    _sweep_once()
    settings = family.settings()
    settings[key] = store.path
    # Unlike atexit, this runs after the children have been joined, and never in one of them.
    Finalize(store, remove, (weakref.ref(store), store.path), exitpriority=-100)
    Finalize(store, settings.pop, (key, None))
    if store._in_job:
        with contextlib.suppress(OSError):  # The first write reports it.
            store._open_directory()


def remove(reference: Callable[[], Store | None], path: str) -> None:
    if store := reference():  # a later exit hook may still ask for a snapshot
        store._said.add("store")
        store._creates = False
        store.read(tags=())
        if store._in_job:  # Its last member removes it.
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
        store._directory = None
        for file in store._retired:
            file.close()
        store._retired = []
        store._reset()
