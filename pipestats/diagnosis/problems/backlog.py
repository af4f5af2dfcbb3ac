"""`backlog`: waiting work keeps growing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pipestats.diagnosis import services
from pipestats.diagnosis.problems.problem import Problem
from pipestats.diagnosis.stalls import overdue_absences, time_limit
from pipestats.stats import Snapshot
from pipestats.stats.absences import Absences
from pipestats.stats.backlog import Reading
from pipestats.stats.text import amount, count, duration, quoted

_LEAST_SECONDS, _LEAST_RISE = 1.0, 10  # Less may be one burst of work.
_LEAST_FACTOR = 1.1  # A large backlog must grow by this factor.
_PARTS, _NEAR_PEAK = 4, 0.9  # It rises in each part of the time, and is still near its peak.
_POINTS = 32  # A part's mean is taken over this many moments.
_LEAST_SHARE = 0.1  # Each step between the parts' means is at least this share of their whole rise.
# The backlog may have been level before it rose, so these last shares of the time are each tried.
_STRETCHES = (1, 1 / 4, 1 / 16)


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    for tag in snapshot:
        found = services.readings(snapshot, tag)
        if (since := services.waiting_since(found)) is None:
            continue
        end = found[-1][0]
        stretches = ([r for r in found if r[0] >= end - (end - since) * n] for n in _STRETCHES)
        if rising := next(filter(_grows, stretches), None):
            (began, first), (_, last) = rising[0], rising[-1]
            taken = max((lane.last for lane in snapshot[tag].lanes if lane.elements), default=began)
            cure = "Add consumers, or make them quicker."
            if taken < (began + end) / 2:  # More consumers would most likely hang as well.
                cure = f"None has been taken for {duration(end - taken)}."
            elif _lacks_one(snapshot, tag):
                cure = "A consumer has stopped taking it."
            message = (
                f"The work waiting for {quoted(tag)} grew from {count(round(first))} to "
                f"{count(round(last))} in {duration(end - began)}, by "
                f"{amount((last - first) / (end - began))} a second. {cure}"
            )
            yield Problem("backlog", message, tag, time=began)


def _lacks_one(snapshot: Snapshot, tag: str) -> bool:
    """Whether a consumer has died or is stuck."""
    absent = overdue_absences(snapshot, partial(time_limit, snapshot, None))
    dead = snapshot[tag].section(Absences).current(snapshot.end)
    return any(one.amount for one in dead) or any(one.tag == tag for one in absent)


def _grows(found: list[Reading]) -> bool:
    if len(found) <= _PARTS or found[-1][0] - found[0][0] < _LEAST_SECONDS:
        return False
    times, amounts = np.array(found).T
    levels = np.interp(np.linspace(times[0], times[-1], _PARTS + 1), times, amounts)
    enough = max(amounts[0] + _LEAST_RISE, amounts[0] * _LEAST_FACTOR, amounts.max() * _NEAR_PEAK)
    return bool(amounts[-1] >= enough and (all(np.diff(levels) > 0) or _in_bursts(times, amounts)))


def _in_bursts(times: NDArray[np.float64], amounts: NDArray[np.float64]) -> bool:
    """Bursts make single readings fall now and then, but not the mean of each part of the time."""
    levels = np.interp(np.linspace(times[0], times[-1], _PARTS * _POINTS), times, amounts)
    parts = levels.reshape(_PARTS, -1)
    rises = np.diff(parts.mean(axis=1))
    return bool(amounts[-1] > parts[:-1].max() and all(rises > _LEAST_SHARE * abs(rises.sum())))
