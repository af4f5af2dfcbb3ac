"""What the order of a field's values says about whether two runs should agree."""

from __future__ import annotations

import math

import numpy as np

from pipestats.stats import FieldStats, Histogram, StageStats, sketches
from pipestats.stats.fields import TIME_TYPES
from pipestats.stats.signs import FieldSigns, Signs

# These are shares of the turns that the same values would take in a random order.
_MIXED, _IN_RUNS, _SORTED = 0.9, 0.7, 0.1
_MANY_CYCLES = 50  # A field that starts again so often, as the hour does, has a distribution.
_FEW_TEXTS, _DRAWS_PER_TEXT = 0.7, 4  # A random sample meets most of a field's distinct texts.
_UNIQUE, _EVEN = 0.9, 0.15  # Ids hardly repeat, and their spread is this near an even one's.
_YEAR_2000, _YEAR_2100 = 9.4e8, 4.2e9  # in seconds since the epoch
# The start of one shuffled field in 10,000 lies this far from its whole, in rank.
_UNLIKE_START = 0.105


def _turns(stage: StageStats, path: str) -> tuple[int, float]:
    """How often the values went in their rarer direction, and how often they would by chance."""
    field = stage.fields[path]
    tallies = stage.section(Signs).by_path.get(path, FieldSigns()).tallies
    if not tallies.get("pairs") or not any(field.levels):
        return 0, math.nan
    if field.whole:
        shares = np.array([*field.whole.values()]) / field.finite
    else:
        points = np.unique(sketches.weighted(field.levels)[0])
        shares = np.diff(field.shares_at_most(points.tolist()), prepend=0)
    down = tallies.get("descents", 0)
    by_chance = tallies["pairs"] * (1 - float((shares * shares).sum())) / 2
    return min(down, tallies.get("changes", 0) - down), by_chance


def is_mixed(stage: StageStats, path: str) -> bool:
    """Whether the values rise and fall as independent ones do."""
    turns, by_chance = _turns(stage, path)
    return turns > _MIXED * by_chance


def is_sorted_anew(before: StageStats, after: StageStats, path: str) -> bool:
    """Whether the values were shuffled, and now come in long runs or are all alike so far."""
    turns, by_chance = _turns(after, path)
    return turns <= _SORTED * by_chance and is_mixed(before, path)


def is_ordered(before: StageStats, after: StageStats) -> bool:
    """Whether some field comes in an order, so that the stream's start is no random sample."""
    for path in before.fields.keys() & after.fields.keys():
        old, new = before.fields[path], after.fields[path]
        if old.lengths.count and not old.finite:
            due = min(old.distinct or 0, new.lengths.count / _DRAWS_PER_TEXT)
            if (new.distinct or 0) < _FEW_TEXTS * due:
                return True
        if _starts_apart(before, path):
            return True
        for stage in (before, after):
            turns, by_chance = _turns(stage, path)
            if turns < _IN_RUNS * by_chance - 3 * math.sqrt(by_chance):
                return True
    return False


def _starts_apart(stage: StageStats, path: str) -> bool:
    """A stream that is sorted by something outside its fields may show it only in the long run."""
    field, start = stage.fields[path], stage.section(Signs).by_path.get(path, FieldSigns()).start
    if not (start and (field.finite or field.lengths.count)):
        return False
    points = np.array(start)
    if field.finite:
        both = np.append(points, np.nextafter(points, -np.inf))
        shares = points.searchsorted(both, "right") / len(points)
        gaps = shares - field.shares_at_most(both.tolist())
    else:
        sides = Histogram.of(points.astype(int)), field.lengths
        gaps = np.subtract(*(side.dense().cumsum() / side.count for side in sides))
    return bool(np.abs(gaps).max() > _UNLIKE_START)


def moves_on(before: StageStats, after: StageStats, path: str, passes: tuple[int, int]) -> bool:
    """Whether it is a time, an id or a counter, whose values are meant to be new in each run."""
    old, new = before.fields[path], after.fields[path]
    if _time_unit(old) and _time_unit(old) == _time_unit(new):
        return True
    if _is_id(old, passes[0]) and _is_id(new, passes[1]):
        return True
    found = _turns(before, path), _turns(after, path)
    if not all(turns <= _SORTED * by_chance for turns, by_chance in found):
        return False
    turns = max(turns for turns, _ in found)
    if not turns and old.whole and new.whole and new.whole.keys() <= old.whole.keys():
        return False  # These are sorted labels.
    return turns < _MANY_CYCLES or new.min >= old.max


def _time_unit(field: FieldStats) -> float | None:
    """A record's times arrive as plain numbers, so they are told by their size."""
    if any(name.startswith(TIME_TYPES) for name in field.dtypes):
        return 1
    units = (1, 1e3, 1e6, 1e9)
    return next(
        (u for u in units if _YEAR_2000 < field.min / u <= field.max / u < _YEAR_2100), None
    )


def _is_id(field: FieldStats, passes: int) -> bool:
    whole = any("int" in name for name in field.dtypes)
    span, distinct = field.max - field.min + 1, field.distinct or 0
    even = abs(field.std * math.sqrt(12) / span - 1) < _EVEN + 1 / math.sqrt(field.finite)
    return whole and even and distinct * passes >= _UNIQUE * field.finite
