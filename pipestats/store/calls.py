"""Calls that have not returned: how a file shows them, and what is kept of a dead writer's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pipestats.clock import EPOCH
from pipestats.stats import InFlight, Role, Worker
from pipestats.store import layout
from pipestats.store.file import File
from pipestats.store.layout import DamagedError, Name
from pipestats.store.suspensions import Log

NO_THREAD = ("", Role.OTHER, 0)  # A thread's note holds its name, its role and the kernel's id.
_KEPT_DEATHS = 32


class Slot:
    """Where a call shows other processes that it is in flight."""

    __slots__ = ("began", "index")

    def __init__(self, memory: memoryview) -> None:
        self.bind(memory)

    def bind(self, memory: memoryview) -> None:
        self.began, self.index = memory[:8].cast("d"), memory[8:16].cast("q")


def key_at(block: memoryview | None, index: int) -> str | None:
    """The key that a "key" block shows for the element at this index."""
    shown, key = layout.KEY.unpack_from(block) if block else (None, b"")
    fits = shown in (index, layout.LATEST) and any(key)
    return key.rstrip(b"\0").decode(errors="ignore") if fits else None


def open_slots(name: Name, body: bytes | memoryview) -> Iterator[tuple[int, float, int]]:
    """The offset, start time and index of each call that a block shows in flight."""
    if name[0] in ("lane", "slots"):
        at = layout.SLOT_AT if name[0] == "lane" else 0
        for began, index in layout.SLOT.iter_unpack(body[at:]):
            if began:
                yield at, began, index
            at += layout.SLOT.size


def in_flight(entry: Sequence[Any], token: str, moment: float, dead: bool, log: Log) -> InFlight:
    """`entry` has a lane's identity, its thread's note, a pid, a slot's values and a key."""
    tag, thread, _, caller, consumer, _, worker, role, native, pid, began, index, key = entry
    if not 0 < began < 1e12:
        raise DamagedError("a call has an impossible start")
    index, age = (index if index >= 0 else None), max(moment - began, 0.0)
    age -= 0.0 if dead else log.seconds(began, moment, final=False)
    owner, started = Worker("", None, token, thread, Role(role)), began + EPOCH
    return InFlight(
        tag, worker, owner, index, started, age, caller, consumer, dead, pid, native, key=key
    )


def record_deaths(file: File) -> None:
    """Keep a record of the calls in which the file's last writer died, and free their slots."""
    pid = file.read_json(("process",), {}).get("pid", 0)
    deaths = []
    for name, block in list(file.blocks.items()):
        body = block.cast("B")
        for at, began, index in open_slots(name, body):
            thread = file.read_json(("thread", name[3]), NO_THREAD)
            key = key_at(file.blocks.get(("key", *name[2:4])), index)
            deaths += [[*name[2:], *thread, pid, began, index, key]] if began > 0 else []
            body[at : at + 8].cast("d")[0] = 0.0
    if deaths:
        file.write_json(("deaths",), (file.read_json(("deaths",), []) + deaths)[-_KEPT_DEATHS:])
