"""A job: the processes that share the default store because they have one `PIPESTATS_JOB`.

Each member holds a shared lock on the job's directory. So a process that gets the exclusive lock is
alone: the first to come removes what an earlier job left, and the last to go removes the directory.
It needs no numpy, since `pipestats run` joins before its program starts.
"""

from __future__ import annotations

import contextlib
import os
import time

from pipestats import process
from pipestats.disk import directory, system

NAME = "PIPESTATS_JOB"
FOLDER = "_PIPESTATS_FOLDER"  # `pipestats run` sets it, since its program may change TMPDIR.
BY_RUN = "pipestats-run-"  # It begins the name of a job that the user has not asked for.
_LINEAGE = "_PIPESTATS_LINEAGE"  # It lists the programs that led to this one, and then this one.
_KEEPER = "keeper-"  # It marks a process that is part of the job, but may not hold its lock.
_LAUNCHER = "launcher-"  # It marks a process whose pid stands for the job.

_held: dict[str, system.Held] = {}  # A forked child inherits these, and with them the locks.
_joined: set[tuple[str, int]] = set()


def path() -> str | None:
    """The directory of this process's job, if it has one."""
    if not (name := os.environ.get(NAME)):
        return None
    user = b"%d " % getattr(os, "geteuid", int)()
    own = directory.name_for(user + os.fsencode(name), b"pipestats job")
    given = os.environ.get(FOLDER, "")
    fits = given.endswith(own) and os.path.isdir(given)
    return given if fits else os.path.join(directory.base(), own)


def is_by_run() -> bool:
    return os.environ.get(NAME, "").startswith(BY_RUN)


def family() -> str:
    """Names the processes that would share the default store without a job."""
    return os.path.basename(directory.family_path()).removeprefix(directory.PREFIX)


def lineage() -> list[str]:
    return os.environ.get(_LINEAGE, "").split()


def extend_lineage() -> None:
    """Let this program tell the programs that it starts from the others in its job."""
    os.environ[_LINEAGE] = " ".join(dict.fromkeys([*lineage(), family()]))


def join(folder: str, leaves: bool = True) -> None:
    """Be a member until this process ends. A main process then calls `leave`, if it `leaves`."""
    if (folder, os.getpid()) in _joined:
        return
    while folder not in _held:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with contextlib.suppress(FileNotFoundError):  # The last member may be removing it now.
            _enter(folder)
    _joined.add((folder, os.getpid()))
    if _is_parents_worker():
        directory.mark(folder, _KEEPER + _identity(str(os.getppid())))
    if leaves and process.is_main_process():
        from multiprocessing.util import Finalize

        # Unlike atexit, this runs after the children have been joined.
        Finalize(None, leave, (folder,), exitpriority=-101)


def _enter(folder: str) -> None:
    directory.ensure(folder, create=False)
    if not system.locks_directories():
        _held[folder] = system.Held(os.devnull)
        return
    held = system.Held(folder)
    try:
        if system.lock(held.fileno()) and _is_over(folder):
            directory.empty(folder)
    finally:
        system.lock(held.fileno(), shared=True, wait=True)
    if os.path.samestat(os.fstat(held.fileno()), os.lstat(folder)):
        _held[folder] = held


def leave(folder: str) -> None:
    """Stop being a member, and remove the directory if no other is left."""
    if held := _held.pop(folder, None):
        held.close()
        _remove_if_over(folder)


def note_launchers(folder: str, *pids: int) -> None:
    for pid in map(str, pids):
        directory.mark(folder, _LAUNCHER + (_identity(pid) or pid))


def launchers(folder: str) -> dict[int, bool]:
    """The pids of `pipestats run` and of its command, and whether each is known to be running."""
    marks = {one: one.partition("-")[0] for one in directory.marks(folder, _LAUNCHER)}
    return {int(pid): one == _identity(pid) for one, pid in marks.items() if pid.isdecimal()}


def sweep() -> None:
    """Remove the stores without a writer that have ended, or had no write for KEEP_SECONDS."""
    horizon = time.time() - directory.KEEP_SECONDS
    for folder in directory.stores():
        with contextlib.suppress(OSError):
            paths = folder, *directory.files(folder)
            stale = all(os.lstat(one).st_mtime < horizon for one in paths)
            over = stale or directory.marks(folder, directory.ENDED)
            if over and not directory.has_writer(folder):
                _remove_if_over(folder)


def _remove_if_over(folder: str) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if system.locks_directories():
            held = stack.enter_context(contextlib.closing(system.Held(folder)))
            stack.callback(system.unlock, held.fileno())
            if not system.lock(held.fileno()):
                return
        if not (_is_over(folder) and directory.remove(folder)):
            directory.mark(folder, directory.ENDED)


def _is_over(folder: str) -> bool:
    keepers = {one: one.partition("-")[0] for one in directory.marks(folder, _KEEPER) if one}
    return not any(a == _identity(pid) for a, pid in keepers.items() if pid != str(os.getpid()))


def _is_parents_worker() -> bool:
    """Whether the parent must keep the job alive, though it may never import pipestats.

    A server such as gunicorn may replace all its workers at once.
    """
    try:
        forked = system.is_fork(system.status("self"))
        is_python = os.path.samefile("/proc/self/exe", f"/proc/{os.getppid()}/exe")
    except (OSError, LookupError):
        return False
    return is_python and (forked or not process.is_main_process())


def _identity(pid: str) -> str:
    """A running process's pid and start time, since a pid alone is reused."""
    status = system.status(pid)
    return f"{pid}-{status[system.START]}" if status and status[system.STATE] != "Z" else ""
