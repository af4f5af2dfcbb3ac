"""The read from a map-style dataset that is open on a thread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipestats.aggregators.recording import write_finding
from pipestats.notices import pass_signal
from pipestats.stats import Finding, Measurement
from pipestats.stats.incidents import Batch
from pipestats.store import LaneWriter
from pipestats.wrap.keys import KeyFinder
from pipestats.wrap.probe import Probe, plain_index

BULK = object()  # It stands for the index of a call that reads many items.


class Item:
    """Functions inside the read take its index and its key."""

    __slots__ = ("asked", "index", "keyless", "keys", "probe", "unseen")

    def __init__(
        self, probe: Probe, index: Any, keys: KeyFinder | None = None, asked: Any = None
    ) -> None:
        """A bulk read has the indices that it was `asked` for."""
        self.probe, self.index, self.keys, self.asked = probe, index, keys, asked
        self.keyless: Sequence[tuple[LaneWriter, Finding]] = ()  # These wait for its key.
        self.unseen: list[Any] | None = None  # These samples are looked at once the batch is read.

    @property
    def is_single(self) -> bool:
        return self.index is not BULK

    def key(self, index: Any) -> str | None:
        try:
            return self.keys(index) if self.keys and index is not BULK else None
        except Exception as error:  # The index may be out of range.
            pass_signal(error)
            return None

    def describe(self) -> dict[str, Any]:
        """What a `Sighting` says of the sample, should a stage fail inside this read."""
        index = self.index
        if index is BULK:
            if self.asked is None or len(self.asked) != 1:
                asked = tuple(map(plain_index, () if self.asked is None else self.asked))
                return {"index": None, "batch": Batch("", 0, asked) if asked else None}
            index = self.asked[0]
        key = self.key(index)
        return {"index": plain_index(index)} | ({"key": key} if key else {})

    def name_findings(self, probe: Probe, element: Any, m: Measurement) -> None:
        """The read has ended, so the findings that were made inside it can have its key."""
        if self.keyless and self.probe is probe:
            key = probe.name(element, m)
            for lane, keyless in self.keyless:
                write_finding(lane, replace(keyless, key=key))
