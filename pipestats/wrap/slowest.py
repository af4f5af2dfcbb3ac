"""Gives a slow element its index and key, while they are still at hand."""

from __future__ import annotations

from typing import Any

from pipestats.notices import pass_signal
from pipestats.stats import Kind
from pipestats.stats.histogram import NANO
from pipestats.stats.slowest import SlowElement
from pipestats.store import LaneWriter, this_thread
from pipestats.wrap.keys import key_in
from pipestats.wrap.probe import Probe, label, plain_index

_WORTH_A_KEY = 0.001  # The user's `key=` isn't called for an element that took less than this.


def name_slow(
    probe: Probe, lane: LaneWriter, element: Any, index: Any, start: float, end: float
) -> None:
    """It is called for an element that took longer than `lane.handle.slow`."""
    state, paused = this_thread(), lane.suspended(start, end)
    seconds, item = (round((end - start) * NANO) - round(paused * NANO)) / NANO, state.item
    if seconds <= lane.handle.slow:
        return
    in_item = item and item.is_single and probe.kind == Kind.CALL
    index, key = item.index if in_item else index, None
    try:
        if not probe.key:
            listed = item and (in_item or item.probe is probe) and item.key(index)
            key = label(listed or key_in(element))
        elif seconds >= _WORTH_A_KEY:
            key = label(probe.key(element))
    except Exception as error:  # It is reported where a finding needs the key.
        pass_signal(error)
    lane.handle.add_slow([SlowElement(plain_index(index), key, state.worker, seconds, 0.0, end)])
