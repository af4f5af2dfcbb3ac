"""A store's private directory: its name, its making and its removal."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import zlib

# Not hmac or hashlib: they use OpenSSL, whose locks hang a child forked while a thread held one.
from _blake2 import blake2b

from pipestats.disk import system

PREFIX = "pipestats-"
SUFFIX = ".stats"
_NAME = re.compile(PREFIX + "[0-9a-f]{24}")
KEEP_SECONDS = 7 * 24 * 3600  # The store of a killed program stays readable for this long.
REMOTE = "remote"  # It marks a store whose program also collects from the workers of an engine.
ENDED = "ended"  # It marks a store that its program couldn't remove, so that the next one does.
INTERRUPTED = "interrupted-"  # With a time, it marks a Ctrl-C under `pipestats run`.


def base() -> str:
    """The temporary directory. tempfile would skip a full one, and workers then disagree."""
    for chosen in map(os.environ.get, ("TMPDIR", "TEMP", "TMP")):
        if chosen and os.path.isdir(chosen):
            return os.path.abspath(chosen)
    return os.path.abspath(os.sep + "tmp")


def new_path() -> str:
    return os.path.join(base(), PREFIX + os.urandom(12).hex())


def family_path() -> str:
    """The same for a program and all its workers, under any start method, and for no other."""
    import multiprocessing  # here, since it would add a tenth to importing pipestats

    key = bytes(multiprocessing.current_process().authkey)
    # A key that the user chose, unlike the 32 random bytes, may be another program's too.
    salt = b"" if len(key) == 32 or os.name != "posix" else b"%d" % os.getpgrp()
    return os.path.join(base(), name_for(key + salt, b"pipestats"))


def name_for(key: bytes, purpose: bytes) -> str:
    """A directory's name that follows from the key, and doesn't give it away."""
    return PREFIX + blake2b(key, digest_size=12, person=purpose).hexdigest()


def ensure(path: str, create: bool) -> None:
    if create:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
    if not system.is_private_directory(path):
        raise PermissionError(errno.EACCES, "it is not a private directory of this user")


def empty(path: str) -> None:
    for name in os.listdir(path):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(path, name))


def remove(path: str) -> bool:
    """Returns whether the directory is gone."""
    with contextlib.suppress(OSError):
        ensure(path, create=False)
        empty(path)
        os.rmdir(path)
    return not os.path.lexists(path)


def stores() -> list[str]:
    """This user's store directories."""
    found = []
    with contextlib.suppress(OSError), os.scandir(base()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if _NAME.fullmatch(entry.name) and system.is_private_directory(entry.path):
                    found.append(entry.path)
    return found


def files(path: str) -> list[str]:
    return [os.path.join(path, name) for name in os.listdir(path) if name.endswith(SUFFIX)]


def room(path: str, *shares: float) -> list[float]:
    """The bytes by which the store may grow, if it is to take each share of the space it found."""
    used = 0
    for file in files(path):
        with contextlib.suppress(FileNotFoundError):
            used += os.lstat(file).st_size
    found = system.free_bytes(path) + used
    return [share * found - used for share in shares]


def digest(value: object) -> str:
    text = ascii(value).encode()
    return f"{zlib.crc32(text):08x}{zlib.crc32(text[::-1]):08x}"


def mark(path: str | None, name: str) -> bool:
    """Leave an empty file for the other processes to see. False if one of them already has."""
    try:
        if path and system.is_private_directory(path):
            os.close(system.open_path(os.path.join(path, name), os.O_CREAT | os.O_EXCL))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def claim(path: str, name: str, owner: object) -> bool:
    """False if another owner has claimed the name. A link gets its name and its text at once."""
    link, text = os.path.join(path, f"claimed-{name}"), digest(owner)
    with contextlib.suppress(OSError):
        ensure(path, create=False)
        with contextlib.suppress(FileExistsError):
            os.symlink(text, link)
        return os.readlink(link) == text
    return True


def marks(path: str | None, prefix: str) -> set[str]:
    try:
        names = os.listdir(path) if path and system.is_private_directory(path) else []
    except OSError:
        return set()
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def has_writer(path: str) -> bool:
    for file in files(path):
        with contextlib.suppress(OSError):
            if system.is_in_use(file):
                return True
    return False
