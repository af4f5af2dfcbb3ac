"""`nulls`: a field's share of missing values jumps. `wrap/fields/gaps.py` notices it."""

from __future__ import annotations

from pipestats.diagnosis.problems.data.field import Field, fields_of
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats.text import printable

_LEAST_CHANGES = 12  # Fewer steps in one direction may be chance, or the months of a year.


def problem(field: Field) -> Problem | None:
    for incident in field.incidents("nulls"):
        at = incident.sightings[0]
        if _follows_a_sort_key(field, at.time):
            return None
        message = (
            f"{field.name} jumps {printable(at.detail)} missing values at {at.place}. Check its "
            "source from there on."
        )
        return field.problem("nulls", message, at, incident.count)
    return None


def _follows_a_sort_key(field: Field, time: float) -> bool:
    """Sorting puts the rows that lack the key last, and those may lack other fields too."""
    for key in fields_of(field.snapshot, field.tag):
        changes, descents = (key.signs.tallies.get(name, 0) for name in ("changes", "descents"))
        is_sorted = changes >= _LEAST_CHANGES and descents in (0, changes)
        if is_sorted and any(one.sightings[0].time <= time for one in key.incidents("nulls")):
            return True
    return False
