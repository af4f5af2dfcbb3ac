"""One stage's way into a store."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from pipestats.aggregators.seats import Seat, Site
from pipestats.aggregators.store import directory, layout
from pipestats.aggregators.store.lane import LaneWriter
from pipestats.stats.histogram import NANO
from pipestats.stats.stage import MAX_GROUPS, OTHER_GROUP

if TYPE_CHECKING:
    from pipestats.aggregators.store.store import Store


class Handle:
    """It is shared by all the wrappers with its tag."""

    def __init__(self, store: Store, prefix: str, tag: str, kind: str) -> None:
        self._store = weakref.ref(store)
        self.prefix, self.tag, self.kind = prefix, tag, kind
        self.scans = False
        self.quick: dict[Site, LaneWriter] = {}  # by the caller's site: lanes for the hot path
        self.lanes: dict[tuple[Seat, str | None, str | None, bool], LaneWriter] = {}

    @property
    def store(self) -> Store:
        return self._store()  # type: ignore[return-value]

    def declare(self, scans: bool) -> None:
        """List the tag, so that a stage that sees nothing still shows."""
        self.scans |= scans
        cell = self.store.file().cell("tag", self.prefix + self.tag)
        cell[0], cell[1] = cell[0] | self.scans, cell[1] or int(layout.now() * NANO)

    def lane(self, seat: Seat, caller: str | None, consumer: str | None, task: bool) -> LaneWriter:
        lane = self.lanes.get((seat, caller, consumer, task))
        if lane is None:
            self.declare(False)
            others = (name and self.prefix + name for name in (caller, consumer))
            identity = (self.prefix + self.tag, seat.id, self.kind, *others, task)
            lane = LaneWriter(self, self.store.file(), identity, Site(self.tag, self.kind))
            self.lanes[seat, caller, consumer, task] = lane
            seat.handles.add(self)
        if lane.generation != seat.generation:
            lane.seat(seat)
        return lane

    def group(self, name: str) -> str:
        """The name to count under. All processes agree on it, or its count would be partial."""
        store, tag = self.store, self.prefix + self.tag
        known = store.groups.setdefault(tag, set())
        mark = directory.digest(name)
        if mark not in known and len(known) < MAX_GROUPS and name != OTHER_GROUP:
            prefix = f"group-{directory.digest(tag)}-"
            known |= directory.marks(store.path, prefix)
            if len(known) < MAX_GROUPS:
                known.add(mark)
                directory.mark(store.path, prefix + mark)
        return name if mark in known else OTHER_GROUP

    def touch(self, attribute: str) -> None:
        file, name = self.store.file(), ("touched", self.prefix + self.tag)
        file.write_json(name, [*file.read_json(name, []), attribute][-4:])
