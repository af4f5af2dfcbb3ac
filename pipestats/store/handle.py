"""The handle through which one stage writes to a store."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipestats.clock import now
from pipestats.disk import directory
from pipestats.stats import Kind
from pipestats.stats.histogram import NANO
from pipestats.stats.sections import Section
from pipestats.stats.slowest import SlowElement, Slowest
from pipestats.stats.stage import MAX_GROUPS, OTHER_GROUP
from pipestats.store import layout
from pipestats.store.lane import LaneWriter, Where
from pipestats.store.threads import StageContext, ThreadState

if TYPE_CHECKING:
    from pipestats.store.store import Store

_pack_key, _KEY_START = layout.KEY.pack_into, 8 - layout.KEY.size  # A long key keeps its end.


class StageHandle:
    """All the wrappers with one tag and kind share one handle."""

    def __init__(self, store: Store, prefix: str, tag: str, kind: Kind) -> None:
        self._store = weakref.ref(store)
        self.prefix, self.tag, self.kind = prefix, tag, kind
        self.name = prefix + tag  # the tag as snapshots show it
        self.spans = store.spans
        if kind == Kind.SPAN:
            self.spans.add(self.name)
        self.scans = False
        self.slow = 0.0  # An element must take longer than this to be among the slowest.
        self.hot_lanes: dict[StageContext, LaneWriter] = {}  # The key is the caller's context.
        self.lanes: dict[tuple[ThreadState, Where], LaneWriter] = {}
        self._keys: dict[ThreadState, memoryview] = {}  # the blocks of `show_key`

    @property
    def store(self) -> Store:
        return self._store()  # type: ignore[return-value]

    def declare(self, scans: bool) -> None:
        """List the tag, so that a stage that sees nothing still shows."""
        self.scans |= scans
        cell = self.store.file().cell("tag", self.name)
        cell[0], cell[1] = cell[0] | self.scans, cell[1] or int(now() * NANO)

    def lane(self, thread: ThreadState, where: Where = (None, None, False)) -> LaneWriter:
        lane = self.lanes.get((thread, where))
        if lane is None or (lane.provisional and not self.store.file().provisional):
            self.store.rank()
            self.declare(False)
            others = (name and self.prefix + name for name in where[:2])
            identity = (self.name, thread.id, self.kind, *others, where[2])
            lane = self.lanes[thread, where] = LaneWriter(self, self.store.file(), identity, where)
        if lane.generation != thread.generation:
            lane.take_over(thread)
        return lane

    def drop_lanes(self) -> list[LaneWriter]:
        """Let later calls make new lanes, as in a new file. Returns the old ones."""
        lanes, self.lanes, self.slow = self.lanes, {}, 0.0
        self.hot_lanes.clear()
        self._keys.clear()
        return list(lanes.values())

    def group(self, name: str) -> str:
        """The name to count under. All processes agree on it, or its count would be partial."""
        store, tag = self.store, self.name
        known = store.groups.setdefault(tag, set())
        mark = directory.digest(name)
        if mark not in known and len(known) < MAX_GROUPS and name != OTHER_GROUP:
            prefix = f"group-{directory.digest(tag)}-"
            known |= directory.marks(store.path, prefix)
            if len(known) < MAX_GROUPS:
                known.add(mark)
                directory.mark(store.path, prefix + mark)
        return name if mark in known else OTHER_GROUP

    def mark(self, what: str) -> None:
        """Say something of this stage that any process can learn at once, without a snapshot."""
        directory.mark(self.store.path, f"{what}-{directory.digest(self.name)}")

    def is_marked(self, what: str) -> bool:
        path = self.store.path
        return bool(path and os.path.exists(f"{path}/{what}-{directory.digest(self.name)}"))

    def add(self, section: Section) -> None:
        self.store.add(section, self.name)

    def add_slow(self, found: Sequence[SlowElement]) -> None:
        self.slow = self.store.add(Slowest(tuple(found)), self.name).floor

    def show_key(self, thread: ThreadState, index: int, key: str) -> None:
        """Let readers name the element at this index, should the thread hang or die on it."""
        if (block := self._keys.get(thread)) is None:
            file = self.store.file()
            block = file.block(("key", self.name, thread.id), layout.KEY.size)
            if not file.provisional:
                self._keys[thread] = block
        _pack_key(block, 0, index, key.encode("utf-8", "replace")[_KEY_START:])
