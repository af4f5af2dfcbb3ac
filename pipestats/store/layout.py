"""The bytes of a store file.

A file is MAGIC, then a chain of blocks that only grows. A block is a size word (stored last, which
publishes it), a checksum, a name (a JSON list) and a body. The name's first item is its kind:

    lane   the counters and the in-flight slot of one thread in one stage
    ring   that lane's latest records; a larger ring replaces it where the lane needs one
    slots  further in-flight slots of a lane, for calls that overlap
    key    the file of the sample that a thread is reading from a dataset
    cell   four counters
    note   a value of any length, in two checksummed halves that are written in turn

Readers copy a file in one pass, from low addresses to high. A ring's totals are a note, which lies
after the ring and is published before the ring is reused. So a reader that finds the totals no
newer than the ring knows that the ring it copied was whole.
"""

from __future__ import annotations

import json
import struct
import sys
import zlib
from collections.abc import Iterator
from typing import Any

VERSION = 5  # Raise it with any change to these bytes. Other versions' files are not read.
_HEADING = b"pipestats store"
MAGIC = _HEADING + bytes([VERSION])
MAX_FILE_BYTES = 2**30

Name = tuple[Any, ...]

# The file's "counters" note says which of a lane's words holds which counter.
WORDS = 40
SLOT_AT = 8 * WORDS
# When the call began, and its index (or -1). The time is 0 for none, and negated for a loop's turn.
SLOT = struct.Struct("dq")
SLOTS_PER_BLOCK = 64

LAP, USED = range(2)  # A ring begins with these words. Readers must see LAP first.
COLUMNS_AT = 16
# Then come its columns. The last three are zero for most records, which then needn't write them.
SIZE, START, END, INNER, EXTRA_ROWS, FLAGS, COLUMNS = range(7)
TINY_RING, SMALL_RING, LARGE_RING = 32, 256, 4096
UNSIZED, SIZE_OFF, SKIPPED = -1, -2, -3
FIRST, STARTUP = 1, 2  # flags: a pass's first element; part of the outermost stage's first
FLAG_BITS = 2  # The higher bits hold the nanoseconds that `LaneWriter.skip` took out of the gap.

CELL_BYTES = 32
KEY = struct.Struct("q504s")  # an index, and the end of its key
LATEST = -2  # In place of that index, it makes the key that of whichever call is in flight.
_CACHED_NAMES = 4096  # An ordinary file has fewer blocks than this.

_BLOCK = struct.Struct("III")  # size, name length, name checksum
_HALF = struct.Struct("IIQ")  # checksum, length, sequence number


class DamagedError(ValueError):
    """The bytes are not a store file, or were copied while they changed."""


def check_heading(data: bytes) -> None:
    if not data.startswith(MAGIC):
        if data.startswith(_HEADING) and len(data) >= len(MAGIC):
            raise DamagedError(
                f"it has store layout {data[len(_HEADING)]}, and this pipestats reads layout "
                f"{VERSION}: use the release of pipestats that wrote it"
            )
        raise DamagedError("it is not a store file")


_ENCODER = json.JSONEncoder(separators=(",", ":"))


def encode_json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def ring_bytes(capacity: int) -> int:
    return COLUMNS_AT + 8 * COLUMNS * capacity


def _body_at(name_length: int) -> int:
    return (_BLOCK.size + name_length + 7) // 8 * 8


def new_block(name: Name, size: int) -> bytes:
    """A block's bytes, with an empty body of `size` at the end."""
    text = encode_json(name)
    total = _body_at(len(text)) + size
    return (_BLOCK.pack(total, len(text), zlib.crc32(text)) + text).ljust(total, b"\0")


def blocks(data: bytes, names: dict[bytes, Name]) -> Iterator[tuple[Name, int, int]]:
    """Each block's name and its body's bounds. `names` caches the parsing."""
    check_heading(data)
    at = len(MAGIC)
    while at + _BLOCK.size <= len(data):
        size, length, checksum = _BLOCK.unpack_from(data, at)
        if not size:
            return
        if size % 8 or at + size > len(data) or (length and _body_at(length) > size):
            raise DamagedError("a block is cut short")
        if not length:  # padding at the end of a mapping
            yield ("padding",), at + size, at + size
        else:
            text = data[at + _BLOCK.size : at + _BLOCK.size + length]
            if zlib.crc32(text) != checksum:
                raise DamagedError("a block's name fails its checksum")
            if (name := names.get(text)) is None:
                # Interned, since thousands of names may repeat the same few strings.
                name = tuple([sys.intern(p) if type(p) is str else p for p in json.loads(text)])
                if len(names) < _CACHED_NAMES:
                    names[text] = name
            yield name, at + _body_at(length), at + size
        at += size


def note_half(sequence: int, payload: bytes) -> bytes:
    signed = _HALF.pack(0, len(payload), sequence)[4:] + payload
    return struct.pack("I", zlib.crc32(signed)) + signed


def read_note(data: bytes | memoryview, start: int, end: int) -> tuple[int, bytes]:
    """The newest whole value and its sequence number, which is 0 if there is none yet."""
    half = (end - start) // 2
    halves = [(_HALF.unpack_from(data, at), at) for at in (start, start + half)]
    if halves[0][0][2] < halves[1][0][2]:
        halves.reverse()
    for (checksum, length, sequence), at in halves:
        if not sequence:
            return 0, b""
        signed = data[at + 4 : at + min(_HALF.size + length, half)]
        if zlib.crc32(signed) == checksum:
            return sequence, bytes(signed[_HALF.size - 4 :])
    raise DamagedError("a note fails its checksum")
