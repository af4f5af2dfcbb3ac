"""The size of a difference between two samples. Each test gives 0 where it is too small to tell."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipestats.stats import FieldStats, Histogram, sketches

_LEAST_MOVED = 0.12  # of the values; a bell curve shifted by 0.3 deviations moves this share
MOST_LABELS = 20  # More whole values may be amounts, which can all move a little and mean the same.
_LEAST_RELABELLED = 0.3  # So this share of them must change.
_LEAST_SHARE = 0.03  # A single share must move this far, and by this much in Cohen's h.
_LEAST_H = 0.35  # It lies between 0% and 3%, between 2% and 10%, and between 50% and 67%.
_SHORTER = 0.9  # A run with under this share of the values may be the start of the same file.
_ERRORS = 5  # standard errors, enough for thousands of fields that are polled again and again
_RANK_ERROR = 0.02  # of a quantile sketch
_ROUNDING = 1e-3  # Values closer than this many deviations count as equal.


@dataclass(frozen=True)
class Samples:
    """How far the two sides can be trusted to agree."""

    before: float  # independent values
    after: float
    read: float = 1.0  # For a stream in order, the later side's length over the earlier side's.

    @property
    def error(self) -> float:
        return math.sqrt(1 / max(self.before, 1) + 1 / max(self.after, 1))

    def nearest(self, low: Any, high: Any, share: Any) -> Any:
        """What is nearest to `share`, of all that unchanged data with `low` to `high` could give.

        A pass that has read a tenth of a sorted file may have met all values of a kind, or none.
        """
        whole, part = divmod(self.read, 1)
        least = (whole * low + np.maximum(low - (1 - part), 0)) / self.read
        most = (whole * high + np.minimum(high, part)) / self.read
        return np.clip(share, least, most)


def share(before: float, after: float, samples: Samples) -> float:
    due = float(np.clip(samples.nearest(before, before, after), 0, 1))
    h = 2 * abs(math.asin(math.sqrt(after)) - math.asin(math.sqrt(due)))
    moved = abs(after - due)
    return moved if moved >= _LEAST_SHARE and h >= max(_LEAST_H, _ERRORS * samples.error) else 0.0


def _cumulative(low: Any, high: Any, after: Any, samples: Samples) -> float:
    """The Kolmogorov-Smirnov distance. A share's standard error is at most half of `error`."""
    moved = float(np.abs(after - samples.nearest(low, high, after)).max())
    return moved if moved >= max(_LEAST_MOVED, _ERRORS * samples.error / 2 + _RANK_ERROR) else 0.0


def numbers(before: FieldStats, after: FieldStats, samples: Samples) -> float:
    if not (any(before.levels) and any(after.levels)):
        return 0.0
    points = np.concatenate([sketches.weighted(side.levels)[0] for side in (before, after)])
    slack = _ROUNDING * before.std if math.isfinite(before.std) else 0.0
    low, high = (np.array(before.shares_at_most((points + s).tolist())) for s in (-slack, slack))
    if samples.read < 1:  # The sketch's error is then magnified, but the extremes are exact.
        low = np.where(points < before.max, np.maximum(low - _RANK_ERROR, 0), 1)
        high = np.where(points + slack >= before.min, np.minimum(high + _RANK_ERROR, 1), 0)
    return _cumulative(low, high, np.array(after.shares_at_most(points.tolist())), samples)


def lengths(before: Histogram, after: Histogram, samples: Samples) -> float:
    old, new = (side.dense().cumsum() / side.count for side in (before, after))
    return _cumulative(old, old, new, samples)


def labels(
    before: Mapping[int, int], after: Mapping[int, int], samples: Samples
) -> tuple[float, int]:
    """The share of the values that would have to change, and the label that moved most."""
    values = sorted(before.keys() | after.keys())
    old, new = (np.array([s.get(v, 0) for v in values]) / sum(s.values()) for s in (before, after))
    # The mix of many labels may follow a file's hidden order while their quantiles hardly move.
    if len(values) > MOST_LABELS and samples.after < _SHORTER * samples.before:
        samples = replace(samples, read=samples.after / samples.before)
    gaps = np.abs(new - samples.nearest(old, old, new))
    most, moved = int(gaps.argmax()), float(gaps.sum()) / 2
    # Each label adds a little by chance, so many labels need a larger sample.
    by_chance = samples.error * (float(np.sqrt(np.maximum(old, new)).sum()) + _ERRORS) / 2
    if moved < max(_LEAST_MOVED if len(values) <= MOST_LABELS else _LEAST_RELABELLED, by_chance):
        moved = share(old[most], new[most], samples)
    return moved, values[most]
