"""The calls that differ between operating systems, with their fallbacks."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import math
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from pipestats import process

if sys.platform != "win32":
    import fcntl

_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_STACK_FILE = "pipestats-stack"
_FORKED_WITHOUT_EXEC = 0x40  # This is Linux's PF_FORKNOEXEC.
STATE, PARENT, FLAGS, START = 0, 1, 6, 19  # These are places in what `status` gives.


def open_path(path: str, flags: int = os.O_RDONLY) -> int:
    """Open without following a link or waiting on a pipe."""
    return os.open(path, flags | _FLAGS, 0o600)


class Held:
    """A descriptor that is kept open. A daemon may close it, and open a file under its number."""

    _number = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self._number = open_path(path, flags)
        self._status = os.fstat(self._number)

    def fileno(self, fstat: Any = os.fstat, same: Any = os.path.samestat) -> int:
        if not same(fstat(self._number), self._status):
            raise OSError(errno.EBADF, "the program has closed its descriptor")
        return self._number

    def close(self, close: Callable[[int], None] = os.close) -> None:
        """It doesn't unlock: in a forked child, the lock is still the parent's."""
        try:  # It uses no global, since it also runs while the interpreter shuts down.
            number, self._number = self.fileno(), -1
            close(number)
        except (OSError, AttributeError):
            pass

    __del__ = close


def is_private_directory(path: str) -> bool:
    found = os.lstat(path)
    if sys.platform == "win32":
        return stat.S_ISDIR(found.st_mode)
    mine = found.st_uid == os.geteuid() and not found.st_mode & 0o077
    return mine and stat.S_ISDIR(found.st_mode)


def locks_directories() -> bool:
    return sys.platform != "win32"


def lock(descriptor: int, shared: bool = False, wait: bool = False) -> bool:
    """Try to lock. A writer holds its file's lock until it ends, so success means it has ended.

    Without flock this always fails, and every writer counts as alive.
    """
    if sys.platform == "win32":
        return False
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def unlock(descriptor: int) -> None:
    """Closing would not free the lock if a child was forked meanwhile."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def has_writer(descriptor: int) -> bool:
    """Whether another descriptor holds the writer's lock. Readers' locks don't count.

    Unlike `is_in_use`, it is always true without flock, where no file can be taken over.
    """
    try:
        return not lock(descriptor, shared=True)
    finally:
        unlock(descriptor)


def status(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat after the process's name, or none where it can't be read."""
    try:
        return process.read_text(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    except OSError:
        return []


def is_fork(fields: list[str]) -> bool:
    """Whether the process with this `status` was forked, and has not run another program since."""
    return bool(int(fields[FLAGS]) & _FORKED_WITHOUT_EXEC)


def program_start() -> float:
    """When this process began, or the one that it is a fork of. It is 0 where that isn't told."""
    fields = status("self")
    while fields and is_fork(fields):
        fields = status(fields[PARENT])
    if not fields or sys.platform != "linux":
        return 0.0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[START]) / os.sysconf("SC_CLK_TCK")
    return time.time() - age if age >= 0 else 0.0


def is_stopped(pid: int) -> bool:
    """Whether the process is suspended now, where the kernel tells."""
    return status(pid)[:1] == ["T"]


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[int, bool]]:
    """A descriptor to read from, and whether the writer is alive. A dead one can't write again."""
    descriptor = open_path(path)
    try:
        yield descriptor, not lock(descriptor, shared=True)
    finally:
        unlock(descriptor)
        os.close(descriptor)


def is_in_use(path: str) -> bool:
    if sys.platform == "win32":
        try:
            os.rename(path, path)  # Windows refuses this while any process has the file open.
        except PermissionError:
            return True
        return False
    with opened(path) as (_, alive):
        return alive


def read_start(descriptor: int, size: int) -> bytes:
    if sys.platform == "win32":
        os.lseek(descriptor, 0, os.SEEK_SET)
        return os.read(descriptor, size)
    return os.pread(descriptor, size, 0)


def allocate(descriptor: int, offset: int, size: int) -> None:
    """Reserve disk space now, since touching a hole on a full disk is SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, size)
        return
    os.lseek(descriptor, offset, os.SEEK_SET)
    while size:
        size -= os.write(descriptor, bytes(size))


def free_bytes(path: str) -> float:
    if sys.platform == "win32":
        import shutil

        return shutil.disk_usage(path).free
    found = os.statvfs(path)
    # A file system without a limit reports a size of 0.
    return found.f_bavail * found.f_frsize if found.f_blocks else math.inf


_stack_files: dict[int, int] = {}  # by pid, so that a forked child makes its own


def _nameless_file(folder: str) -> int:
    with contextlib.suppress(AttributeError, OSError):  # conda's Python has no memfd_create
        return os.memfd_create(_STACK_FILE)
    # Memory comes first, since NFS keeps an unlinked file under another name.
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else folder
    path = os.path.join(folder, f"{_STACK_FILE}-{os.urandom(8).hex()}")
    descriptor = open_path(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    os.unlink(path)
    return descriptor


def offer_stacks(folder: str) -> int | None:
    """Let `ask_stack` reach this process with no thread of ours in it. Returns a descriptor.

    SIGURG is ignored by default, so it is harmless wherever it lands.
    """
    if os.getpid() not in _stack_files:
        try:
            if sys.platform != "linux" or signal.getsignal(signal.SIGURG) is not signal.SIG_DFL:
                return None
            descriptor = _nameless_file(folder)
            # Walking other threads' frames without the GIL could crash the process.
            faulthandler.register(signal.SIGURG, descriptor, all_threads=False, chain=True)
        except (AttributeError, OSError, RuntimeError):
            return None
        _stack_files[os.getpid()] = descriptor
    return _stack_files[os.getpid()]


def ask_stack(pid: int, thread: int, descriptor: int) -> str | None:
    """What faulthandler writes for one thread of another process, innermost call first."""
    path = f"/proc/{pid}/fd/{descriptor}"
    try:
        if _STACK_FILE not in os.readlink(path) or not os.path.isdir(f"/proc/{pid}/task/{thread}"):
            return None
        with open(path, "rb") as file:
            file.seek(0, os.SEEK_END)
            os.kill(thread, signal.SIGURG)  # Linux delivers to the thread whose id is given
            text = b""
            for _ in range(20):
                time.sleep(0.01)
                more = file.read()
                if text and not more:
                    break
                text += more
    except OSError:
        return None
    return text.decode(errors="replace") or None
