"""The file that this process writes: claiming one, and adding blocks to it."""

from __future__ import annotations

import collections
import contextlib
import errno
import json
import math
import mmap
import os
import threading
import zlib
from collections.abc import Callable
from time import sleep
from typing import Any

from pipestats.disk import directory, system
from pipestats.notices import pass_signal
from pipestats.stats.counters import COUNTERS
from pipestats.stats.sections import Section
from pipestats.store import layout
from pipestats.store.layout import Name

_CHUNK = 2**16  # a multiple of every system's mapping granularity
_SPARE_FILES = 64  # Up to this many files are reserved for processes of the same pool.
_MOST_PAUSES, _PAUSE_SECONDS = 50, 0.002  # The wait has an end, since a reader may be suspended.
_STEP = 2**21  # A file grows by up to half, capped at the larger of this and a sixteenth.
_SMALL_STEPS = 4  # Most files need no more chunks than this, so these are no larger than needed.
# Of the space that was free, a store takes the first share for speed and for timelines. It takes
# the second to keep counts exact. The rest is left for the program's own files.
_AMPLE_SHARE, _MOST_SHARE = 1 / 8, 1 / 2
_MOST_RINGS = {layout.SMALL_RING: 512, layout.LARGE_RING: 48}  # They come to 15 MiB in a file.
RETIRED = "retired-"  # With a file's token, it marks a file that no process may take over.


def token_of(path: str) -> str:
    return path.removesuffix(directory.SUFFIX).rpartition("-")[2]


class File:
    """Named blocks in a mapped file or, where no file can be had, in this process's memory."""

    def __init__(self, on_failure: Callable[[OSError], None]) -> None:
        self.path: str | None = None
        self.token = os.urandom(6).hex()
        self.provisional = False  # It serves only until this worker process has started.
        self.lock = threading.RLock()  # It guards new blocks and notes. Records don't take it.
        self.blocks: dict[Name, memoryview] = {}
        self.chunks: list[memoryview] = []
        self.words: dict[str, int] = {}  # for each counter, its word in this file's lanes
        self.sections: dict[Name, Section] = {}  # It caches the sections' notes, decoded.
        self._notes: dict[Name, tuple[int, memoryview]] = {}
        self._on_failure = on_failure
        self._cursor = 0  # within the last chunk
        self._folder = ""
        self._rings: collections.Counter[int] = collections.Counter()  # by capacity
        self._ample = math.inf  # The bytes that were left of the ample share at the last look.
        self._life: system.Held | None = None
        self._descriptor: system.Held | None = None

    def claim(self, folder: str, pool: str, rank: int | None = None, family: str = "") -> None:
        """Take over a dead process's file and add to its counts, or else make a new file.

        With a `family`, it takes over only that family's files.
        """
        self._folder = folder
        pool += "" if rank is None else f" of rank {rank}"
        prefix = f"{family}{zlib.crc32(pool.encode(errors='replace')):08x}-"
        listed = {a for a in os.listdir(folder) if a.startswith((family, RETIRED))}
        names = sorted(
            a
            for a in listed
            if a.endswith(directory.SUFFIX) and RETIRED + token_of(a) not in listed
        )
        others = [name for name in names if not name.startswith(prefix)]
        fitting = [name for name in names if name.startswith(prefix)]
        fitting += others if len(names) > _SPARE_FILES else []
        if self._adopt_any([os.path.join(folder, name) for name in fitting], rank):
            return
        draft = os.path.join(folder, self.token + ".new")
        try:
            self._descriptor = system.Held(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            # The lock has its own descriptor, since a mapped one stays open in forked children.
            # It is writable, since NFS gives no exclusive lock otherwise.
            self._life = system.Held(draft, os.O_RDWR)
            system.lock(self._life.fileno())
            self._start(self._extend(0, _CHUNK))
            self._announce()
            path = os.path.join(folder, prefix + self.token + directory.SUFFIX)
            os.rename(draft, path) if os.name == "posix" else os.link(draft, path)
            self.path = path
        except OSError:
            self.close()
            self.chunks, self.blocks, self._notes = [], {}, {}
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _adopt_any(self, paths: list[str], rank: int | None) -> bool:
        """A file that a reader is copying is waited for briefly, but only if no other is free."""
        for pauses_left in reversed(range(_MOST_PAUSES + 1)):
            being_read = []
            for path in paths:
                try:
                    self._life = system.Held(path, os.O_RDWR)
                    if system.lock(self._life.fileno()):
                        self._adopt(path, rank)
                        return True
                    if not system.has_writer(self._life.fileno()):
                        being_read.append(path)
                except Exception:  # It is another rank's, or has a fault that readers report.
                    self.chunks, self.blocks, self._notes = [], {}, {}
                self.close()
            if not (paths := being_read) or not pauses_left:
                break
            sleep(_PAUSE_SECONDS)
        return False

    def _adopt(self, path: str, rank: int | None) -> None:
        self._descriptor = system.Held(path, os.O_RDWR)
        size = os.fstat(self._descriptor.fileno()).st_size
        if not size or size % _CHUNK or size > layout.MAX_FILE_BYTES:
            raise layout.DamagedError("it has no store file's size")
        chunk = self._map(0, size)
        self._cursor = len(layout.MAGIC)
        for name, start, end in layout.blocks(bytes(chunk), {}):
            self.blocks[name], self._cursor = chunk[start:end], end
            if name[0] == "note":
                sequence = layout.read_note(chunk, start, end)[0]
                if sequence > self._notes.get(name[2:], (0,))[0]:
                    self._notes[name[2:]] = sequence, self.blocks[name]
        if self.read_json(("process",), {}).get("rank") != rank:
            raise LookupError("its counts are another rank's")
        self.words = {name: at for at, name in enumerate(self.read_json(("counters",), []))}
        self.chunks, self.path = [chunk], path
        self._rings.update(name[1] for name in self.blocks if name[0] == "ring")
        self.token = token_of(path)
        self._announce()

    def _announce(self) -> None:
        """Each writer changes the first block, so a reader can tell that none has come since."""
        self.write(("writer",), b"0", room=0)

    def _extend(self, offset: int, size: int) -> memoryview:
        try:
            ample, most = directory.room(self._folder, _AMPLE_SHARE, _MOST_SHARE)
        except FileNotFoundError:  # The directory has been swept, which a reader reports.
            ample = most = math.inf
        if size > most:
            raise OSError(errno.ENOSPC, "the space that is left is kept for the program's files")
        self._ample = ample - size
        return self._map(offset, size)

    def _map(self, offset: int, size: int) -> memoryview:
        assert self._descriptor
        system.allocate(number := self._descriptor.fileno(), offset, size)
        return memoryview(mmap.mmap(number, size, offset=offset))

    def _start(self, chunk: memoryview) -> None:
        chunk[: len(layout.MAGIC)] = layout.MAGIC
        self.chunks, self._cursor = [chunk], len(layout.MAGIC)

    def _grow(self, needed: int) -> None:
        size = sum(map(len, self.chunks))
        is_large = len(self.chunks) >= _SMALL_STEPS and self._ample > size
        step = max(min(size // 2, _STEP), size // 16) if is_large else 0
        more = max(-(-needed // _CHUNK), step // _CHUNK) * _CHUNK
        chunk = None
        if self._descriptor:
            try:
                chunk = self._extend(size, more)
            except OSError as error:
                pass_signal(error)
                self._descriptor.close()
                self._descriptor = None
                self._on_failure(error)
        chunk = chunk or memoryview(bytearray(more))
        last, at = self.chunks[-1], self._cursor
        if at < len(last):
            last[at:].cast("I")[0] = len(last) - at
        self.chunks, self._cursor = [*self.chunks, chunk], 0

    def block(self, name: Name, size: int) -> memoryview:
        """The body of the block with this name, made of zeros if it is new."""
        body = self.blocks.get(name)
        if body is not None:
            return body
        data = layout.new_block(name, size) + bytes(8)  # The zeros end the chain of blocks.
        rest, word = data[8:], memoryview(data).cast("Q")[0]
        with self.lock:
            if name in self.blocks:
                return self.blocks[name]
            if not self.chunks:
                self._start(memoryview(bytearray(_CHUNK)))
            if self._cursor + len(data) > len(self.chunks[-1]):
                self._grow(len(data))
            chunk, length = self.chunks[-1], len(data) - 8
            words = chunk.cast("Q")
            # There is no function call from here on, so no signal handler can run in between.
            at = self._cursor
            chunk[at + 8 : at + length + 8] = rest
            body = chunk[at + length - size : at + length]
            words[at // 8], self._cursor, self.blocks[name] = word, at + length, body
        return body

    def integers(self, name: Name, size: int) -> memoryview:
        """A block as int64. All callers get the same view, since each view takes 200 bytes."""
        body = self.block(name, size)
        if body.format != "q":
            body = self.blocks[name] = body.cast("q")
        return body

    def grants_ring(self, capacity: int) -> bool:
        """Whether one more lane may have a ring of this capacity, in place of a smaller one."""
        size = layout.ring_bytes(capacity)
        if self._rings[capacity] >= _MOST_RINGS[capacity] or size > self._ample:
            return False
        if self._descriptor and self._cursor + size > len(self.chunks[-1]):
            try:  # The other processes may have taken the room since the last look.
                (self._ample,) = directory.room(self._folder, _AMPLE_SHARE)
            except OSError as error:
                pass_signal(error)
        # Another thread may have taken the last one during that look.
        granted = size <= self._ample and self._rings[capacity] < _MOST_RINGS[capacity]
        self._rings[capacity] += granted
        return granted

    def word(self, counter: str) -> int:
        """Give a counter the next word of each lane."""
        with self.lock:
            if counter not in self.words:
                if counter not in COUNTERS or len(self.words) == layout.WORDS:
                    raise LookupError(f"{counter} is no declared counter, or one too many")
                self.write_json(("counters",), [*self.words, counter])
            return self.words.setdefault(counter, len(self.words))

    def cell(self, *name: Any) -> memoryview:
        return self.integers(("cell", *name), layout.CELL_BYTES)

    def write(self, name: Name, payload: bytes, room: int = 128) -> None:
        """Replace a note's value. A reader gets the old one or the new, even if we die here.

        A note that outgrows its block leaves it behind, so each block has at least `room` bytes.
        """
        with self.lock:
            sequence, body = self._notes.get(name, (0, None))
            data = layout.note_half(sequence + 1, payload)
            if body is None or 2 * len(data) > len(body):
                half = max(len(data) * 3 // 2, room) // 8 * 8
                body = self.block(("note", half, *name), 2 * half)
            at = (sequence + 1) % 2 * (len(body) // 2)
            body[at : at + len(data)] = data
            self._notes[name] = sequence + 1, body

    def read(self, name: Name) -> bytes:
        with self.lock:
            _, body = self._notes.get(name, (0, None))
            return b"" if body is None else layout.read_note(body, 0, len(body))[1]

    def write_json(self, name: Name, value: Any) -> None:
        self.write(name, layout.encode_json(value))

    def read_json(self, name: Name, default: Any) -> Any:
        return json.loads(payload) if (payload := self.read(name)) else default

    @property
    def overwritten(self) -> bool:
        return bool(self.chunks) and self.chunks[0][: len(layout.MAGIC)].tobytes() != layout.MAGIC

    def copy(self) -> bytes:
        return b"".join(self.chunks) or layout.MAGIC

    def close(self) -> None:
        held, self._life, self._descriptor = (self._life, self._descriptor), None, None
        for descriptor in filter(None, held):
            descriptor.close()
