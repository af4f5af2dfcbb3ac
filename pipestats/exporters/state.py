"""The diagnosis of the recent past: a gauge must follow a bottleneck that moves."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from pipestats.diagnosis import stalls
from pipestats.diagnosis.diagnose import speed_of
from pipestats.diagnosis.problems import problems
from pipestats.diagnosis.speed.pace import Pace
from pipestats.exporters.windows import Windows
from pipestats.monitors.live import with_stacks
from pipestats.notices import warn
from pipestats.stats import InFlight, Snapshot
from pipestats.wrap.stacks import stack_of

SHORT_SECONDS, LONG_SECONDS = 30.0, 300.0
# Kept snapshots are this far apart, for the short and the long window, since each may be large.
_SPACING_SECONDS, _LONG_SPACING_SECONDS = 10.0, 60.0
_ENOUGH_ELEMENTS = 16  # with N workers, waits come as one long and N-1 instant ones


@dataclass(frozen=True)
class State:
    """How the pipeline is doing now."""

    verdict: str = "unknown"
    root: str | None = None
    bottleneck: str | None = None
    wait_fraction: float | None = None
    max_speedup: float | None = None
    stalled_seconds: dict[str, float] = field(default_factory=dict)  # by tag
    problems: dict[tuple[str, str], int] = field(default_factory=dict)  # by kind and tag
    loop_bottleneck: str | None = None


class Recent:
    def __init__(self, root: str | None = None) -> None:
        self._root = root
        self._forget()
        self._warned = False

    def _forget(self) -> None:
        self.short = Windows(SHORT_SECONDS, _SPACING_SECONDS)
        self.long = Windows(LONG_SECONDS, _LONG_SPACING_SECONDS)

    def state(self, snapshot: Snapshot) -> State:
        try:
            return self._state(snapshot)
        except Exception as error:  # The counts are right even so, and worth exporting.
            if not self._warned:
                self._warned = True
                warn(f"pipestats exports no verdict while the diagnosis fails: {error!r}")
            return State()

    def _state(self, snapshot: Snapshot) -> State:
        stalled = _stalled_seconds(snapshot)
        try:
            root, pace = self._pace(snapshot)
        except ValueError:  # A user's own aggregator has started again from zero.
            self._forget()
            root, pace = self._pace(snapshot)
        counts: Counter[tuple[str, str]] = Counter()
        for problem in problems(snapshot):
            counts[problem.kind, problem.tag or ""] += problem.count
        return State(
            "stalled" if stalled else pace.verdict,
            root,
            None if stalled else pace.bottleneck,  # What was slow before is not the cause now.
            pace.wait_fraction,
            pace.max_speedup,
            stalled,
            counts,
            None if stalled else pace.loop_bottleneck,
        )

    def _pace(self, snapshot: Snapshot) -> tuple[str | None, Pace]:
        """The verdict on the last half minute, or on five minutes if the loop is too slow."""
        self.short.keep(snapshot)
        self.long.keep(snapshot)
        short = self.short.last(SHORT_SECONDS, snapshot)
        root, pace = self._judge(short)
        is_enough = root and short[root].elements >= _ENOUGH_ELEMENTS
        if (is_enough and pace.verdict != "unknown") or pace.verdict == "idle":
            return root, pace
        long = self.long.last(LONG_SECONDS, snapshot)
        return (root, pace) if long.start == short.start else self._judge(long)

    def _judge(self, window: Snapshot) -> tuple[str | None, Pace]:
        live = tuple(call for call in window.in_flight if not call.dead)
        return speed_of(replace(window, in_flight=live), self._root)


def _stalled_seconds(snapshot: Snapshot) -> dict[str, float]:
    # Judged on the whole run: a window may hold no call that tells how long one usually takes.
    limit = partial(stalls.time_limit, snapshot, None)
    return oldest_by_tag(stalls.stuck(with_stacks(snapshot, limit, _local_stack), limit)[0])


def oldest_by_tag(calls: Iterable[InFlight]) -> dict[str, float]:
    """Each stage's greatest age. A dead worker shows only in the stage that waits for it."""
    seconds: dict[str, float] = {}
    for call in calls:
        if not call.dead:
            seconds[call.tag] = max(call.seconds, seconds.get(call.tag, 0.0))
    return seconds


def _local_stack(call: InFlight) -> str | None:
    """It tells a wait on a full queue from a stall. A scrape never signals another process."""
    return stack_of(call, None) if call.pid == os.getpid() else None
