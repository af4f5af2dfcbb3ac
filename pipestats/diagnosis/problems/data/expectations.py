"""`expectation`: a rule in `expect=` failed, or its field never appeared."""

from __future__ import annotations

from collections.abc import Iterator

from pipestats.diagnosis.problems.data.field import Field, fields_of
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.signs import Signs
from pipestats.stats.text import printable, quoted

_NAMED = 5  # So many of the fields that there are help to find a misspelling.


def problems(snapshot: Snapshot, tags: list[str]) -> Iterator[Problem]:
    for tag in tags:
        signs = snapshot[tag].section(Signs)
        fields = {field.path: field for field in fields_of(snapshot, tag)}
        for path, allowed in signs.expected.items():
            if path in fields:
                yield from _broken(fields[path], allowed)
                continue
            names = ", ".join(map(quoted, list(fields)[:_NAMED])) + ", ..." * (len(fields) > _NAMED)
            message = (
                f"No element of {quoted(tag)} has the field {quoted(path)}, which expect= names. "
                f"Its fields are {names or 'none'}."
            )
            yield Problem("expectation", message, tag, path, time=snapshot.start)


def _broken(field: Field, allowed: float) -> Iterator[Problem]:
    for incident in field.incidents("expectation"):
        at = incident.sightings[0]
        how = f": it {printable(at.detail)}" if at.detail else ""
        more = f" So do {incident.count - 1:,} more elements." if incident.count > 1 else ""
        message = f"{field.name} fails {printable(incident.cause)} at {at.place}{how}.{more}"
        yield field.problem("expectation", message, at, incident.count)
    tallies, gaps = field.signs.tallies, field.signs.forms.get("gaps")
    if gaps and tallies.get("missing", 0) > allowed * tallies.get("values", 0):
        share = tallies["missing"] / tallies["values"]
        message = (
            f"{field.name} fails max_null_share={allowed:g}: {share:.2%} of its values are "
            f"missing. The first element above the limit is {gaps.first.place}."
        )
        yield field.problem("expectation", message, gaps.first, gaps.elements)
