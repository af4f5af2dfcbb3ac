"""Finds, in a loop's history, a stretch in which it ran much slower than it had before."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipestats.stats.history import History

FACTOR = 1.8  # A busy machine takes a third of the speed now and then, so less than this is noise.
_BRIEF_FACTOR, _BRIEF_SECONDS = 2.5, 5.0  # A fall that is briefer than this must be this deep.
_LEAST_SECONDS = 1.0  # A fall lasts this long,
_LEAST_WINDOWS = 3  # and for this many windows, so that no single pause or checkpoint is one.
LEAST_STEPS = 6  # A window holds this many steps, or more.
_USUAL_SECONDS = 0.5  # The usual pace was kept for this long,
_USUAL_SHARE, _AMPLE_SECONDS = 0.05, 60.0  # and for this share of the run, or else for this long.
_RAISED = 1.35  # A slow stretch goes on for as long as steps take this many times the usual.
_CREEPING, _ONSET = 1.25, 1.1  # A creeping one worsens by the first, and began at the second.
_HABIT_TIME = 0.5  # Slow stretches are the run's habit if the others last this share of the worst,
_HABIT_COUNT, _HABIT_SHARE = 3, 0.25  # and there are this many, or they fill this much of the run.
_PROBES = 64  # A stretch's pace is looked at so many times.

Stretch = tuple[float, float]


class Fall(NamedTuple):
    before: Stretch  # when the loop kept its usual pace
    during: Stretch  # when it was slow; of a gradual fall, the last part
    began: float
    ended: float | None
    usual: float  # seconds per step
    slow: float
    is_gradual: bool


class _Windows:
    """Bins joined until each holds enough steps. A pace is in seconds per step."""

    def __init__(self, history: History, least: int) -> None:
        counts, cuts, held = history.column("elements"), [0], 0.0
        for place, count in enumerate(counts.tolist(), 1):
            if (held := held + count) >= least:
                cuts.append(place)
                held = 0.0
        spent = history.column("wait") + history.column("gap")
        self.steps, self.seconds = (
            np.diff(np.append(0, c.cumsum())[cuts]) for c in (counts, spent)
        )
        self.pace, self.edges = self.seconds / self.steps, history.edges[cuts]

    def stretch(self, first: int, end: int) -> Stretch:
        return float(self.edges[first]), float(self.edges[end])


def fall_in(history: History, least_steps: int = LEAST_STEPS, queued: int = 0) -> Fall | None:
    """The costliest fall. The first `queued` steps may have been quick because of a full buffer."""
    if history.end - history.start < _LEAST_SECONDS + _USUAL_SECONDS:
        return None
    windows = _Windows(history, least_steps)
    pace, seconds = windows.pace, windows.seconds
    if len(pace) < 2 * _LEAST_WINDOWS:
        return None
    # A warm-up is over once the run first reaches its middling pace.
    warm = int(np.argmax(pace <= _RAISED * np.sort(pace)[len(pace) // 2]))
    spent, steps = seconds[warm:].cumsum(), windows.steps[warm:].cumsum()
    enough = max(_USUAL_SECONDS, min(_USUAL_SHARE * spent[-1], _AMPLE_SECONDS))
    counts = (spent >= enough) & (steps > queued) & (np.arange(len(spent)) >= _LEAST_WINDOWS - 1)
    if not counts.any():
        return None
    # The usual pace is the best mean that the run has had since then. A mean includes pauses.
    means = np.append(np.full(warm, np.inf), np.where(counts, spent / steps, np.inf))
    known = warm + int(counts.argmax())
    usual = np.minimum.accumulate(means)[np.maximum(np.arange(len(pace)) - 1, known)]
    stretches = _runs(pace > _RAISED * usual)
    lasting = {one: _slow_seconds(windows, one, usual[one[0]], FACTOR) for one in stretches}
    falls = [
        one
        for one in stretches
        if one[0] > known
        and (
            lasting[one] >= _BRIEF_SECONDS
            or _slow_seconds(windows, one, usual[one[0]], _BRIEF_FACTOR) >= _LEAST_SECONDS
        )
    ]
    if not falls:
        return None
    first, end = max(falls, key=lambda one: seconds[slice(*one)].sum())
    level = _halves(windows, first, end)[1]
    # Only a stretch that is about as slow as this one makes it a habit.
    least = max(FACTOR, level / usual[first] / FACTOR)
    alike = [_slow_seconds(windows, one, usual[first], least) for one in stretches]
    own = alike[stretches.index((first, end))]
    is_common = np.count_nonzero(alike) >= _HABIT_COUNT or sum(alike) > _HABIT_SHARE * spent[-1]
    if is_common and sum(alike) - own >= _HABIT_TIME * own:
        return None
    best = int(means[:first].argmin()) + 1
    return _described(windows, (warm, best), first, end, float(usual[first]))


def _runs(marked: np.ndarray) -> list[tuple[int, int]]:
    """The bounds of each run of marked windows that is long enough."""
    bounds = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)
    return [(first, end) for first, end in bounds.tolist() if end - first >= _LEAST_WINDOWS]


def _slow_seconds(windows: _Windows, bounds: tuple[int, int], usual: float, factor: float) -> float:
    """The time in runs of windows that are `factor` times too slow. A long pause counts little."""
    seconds, pace = windows.seconds[slice(*bounds)], windows.pace[slice(*bounds)]
    runs = [seconds[first:end] for first, end in _runs(pace >= factor * usual)]
    return float(sum(np.minimum(run, FACTOR * np.median(run)).sum() for run in runs))


def _halves(windows: _Windows, first: int, end: int) -> tuple[float, float]:
    """The middling pace in each half of a stretch's time. A long pause counts little."""
    seconds = windows.seconds[first:end]
    running = np.minimum(seconds, _LEAST_WINDOWS * np.median(seconds)).cumsum()
    paces = windows.pace[first + running.searchsorted(np.linspace(0, running[-1], _PROBES))]
    early, late = np.median(paces.reshape(2, -1), axis=1)
    return float(early), float(late)


def _described(
    windows: _Windows, before: tuple[int, int], first: int, end: int, usual: float
) -> Fall:
    pace, onset = windows.pace, first
    while onset > before[0] + _LEAST_WINDOWS and pace[onset - 1] > _ONSET * usual:
        onset -= 1
    early, late = _halves(windows, first, end)
    is_gradual = late > _CREEPING * early
    if is_gradual:
        first = end - max((end - first) // 4, _LEAST_WINDOWS)
    else:  # The windows at its edges may hold only a little of it.
        deep = first + np.flatnonzero(pace[first:end] >= (usual * min(early, late)) ** 0.5)
        onset, first, end = int(deep[0]), int(deep[0]), int(deep[-1]) + 1
    slow = float(np.median(pace[first:end]))
    ended = float(windows.edges[end]) if len(pace) - end >= _LEAST_WINDOWS else None
    if not is_gradual and end - first >= _LEAST_WINDOWS:  # Its edges hold quick steps too.
        first, end = first + 1, end - (end < len(pace))
    stretches = windows.stretch(before[0], min(before[1], onset)), windows.stretch(first, end)
    return Fall(*stretches, float(windows.edges[onset]), ended, usual, slow, is_gradual)
