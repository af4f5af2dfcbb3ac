"""Spares a batch the scans that could only find it clean.

torch's own collate_fn only stacks samples, so its batch is clean if they were. And the loop gets
the batch as it was collated, so a worker marks the collate stage before it hands one over. A scan
there would hold up the loop, and would have to map all of the worker's shared memory.

From the first element that isn't clean, the later stages scan them all, so their counts are exact.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from pipestats.wrap.probe import Probe
from pipestats.wrap.wrapper import innermost, is_wrapper

_CLEAN, _UNCLEAN = "clean", "unclean"


def _scanner(collate: Any) -> Probe | None:
    probe: Probe | None = collate._pipestats.probe if is_wrapper(collate) else None
    return probe if probe and probe.scans and probe.handles else None


def _gave_only_clean(fetch: Probe) -> bool:
    items = fetch.items or fetch
    return fetch.scans and (fetch.used or items.used) and not (fetch.found_any or items.found_any)


class Marker:
    """A fetcher's, which is told of each batch that it has collated."""

    def __init__(self, fetch: Probe, collate: Any) -> None:
        self._probe, self._said = _scanner(collate), ""
        if self._probe and innermost(collate) is sys.modules["torch.utils.data"].default_collate:
            self._probe.is_known_clean = lambda: _gave_only_clean(fetch)

    def collated(self) -> None:
        if (probe := self._probe) and (
            what := _UNCLEAN if probe.found_any else _CLEAN
        ) != self._said:
            self._said = what
            probe.guarded("its store", probe.handles[0].mark, what)


def known_clean(iterator: Any) -> Callable[[], bool] | None:
    """Whether all batches so far are clean. A subclass's iterator might change them on the way."""
    probe = _scanner(iterator._collate_fn)
    if probe is None or not type(iterator).__module__.startswith(("torch.", "torchdata.")):
        return None
    handle = probe.handles[0]
    return lambda: handle.is_marked(_CLEAN) and not handle.is_marked(_UNCLEAN)
