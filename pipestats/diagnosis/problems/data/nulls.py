"""`nulls`: a field's share of missing values jumps. `wrap/fields/gaps.py` notices it."""

from __future__ import annotations

from pipestats.diagnosis.problems.data.field import Field
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats.text import printable


def problem(field: Field) -> Problem | None:
    for incident in field.incidents("nulls"):
        at = incident.sightings[0]
        message = (
            f"{field.name} jumps {printable(at.detail)} missing values at {at.place}. Check its "
            "source from there on."
        )
        return field.problem("nulls", message, at, incident.count)
    return None
