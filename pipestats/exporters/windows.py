"""Windows: what was recorded in the recent past."""

from __future__ import annotations

from pipestats.stats import Snapshot

_NOTHING = Snapshot()


class Windows:
    """Keeps earlier snapshots to subtract. It has no lock that a fork could leave held.

    A window is at most `longest` seconds. Kept snapshots are `spacing` seconds apart or more.
    """

    def __init__(self, longest: float = 0, spacing: float = 0, first: Snapshot = _NOTHING) -> None:
        self._longest, self._spacing = longest, spacing
        self.kept: tuple[Snapshot, ...] = (first,)  # The oldest comes first.

    def keep(self, snapshot: Snapshot) -> None:
        oldest = self._start(snapshot, self._longest)
        kept = tuple(one for one in self.kept if one.end >= oldest.end)
        self.kept = (*kept, snapshot) if snapshot.end - kept[-1].end >= self._spacing else kept

    def last(self, seconds: float, snapshot: Snapshot) -> Snapshot:
        """The shortest window up to `snapshot` that is at least this long, or else the longest."""
        return snapshot - self._start(snapshot, seconds)

    def _start(self, snapshot: Snapshot, seconds: float) -> Snapshot:
        kept = self.kept
        return next((one for one in reversed(kept) if one.end <= snapshot.end - seconds), kept[0])
