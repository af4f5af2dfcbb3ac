"""`expectation`: a rule in `expect=` failed or could never run, or its field never appeared.

A share of gaps and a field's absence are about the whole stream, which may have only just begun.
"""

from __future__ import annotations

from collections.abc import Iterator

from pipestats.diagnosis.problems.data.field import Field, fields_of, has_ended
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.signs import Signs
from pipestats.stats.text import printable, quoted

_NAMED = 5  # So many of the fields that there are help to find a misspelling.
# Before a pass has ended, it takes this many rows without the field, or gaps beyond the share.
_LEAST_EXCESS = 2500
_LEAST_ROWS = 100  # One array alone may hold that many gaps.


def problems(snapshot: Snapshot, tags: list[str]) -> Iterator[Problem]:
    for tag in tags:
        if expected := snapshot[tag].section(Signs).expected:
            for field in fields_of(snapshot, tag):
                yield from _broken(field) if field.path in expected else ()
    yield from (problem for problem, is_sure in _of_whole_streams(snapshot) if is_sure)


def so_far(snapshot: Snapshot) -> list[Problem]:
    return [problem for problem, is_sure in _of_whole_streams(snapshot) if not is_sure]


def _of_whole_streams(snapshot: Snapshot) -> Iterator[tuple[Problem, bool]]:
    for tag, stage in snapshot.items():
        expected = stage.section(Signs).expected
        fields = {field.path: field for field in fields_of(snapshot, tag)} if expected else {}
        for path, allowed in expected.items():
            if path not in fields:
                problem = _absent(snapshot, tag, path, list(fields))
                yield problem, stage.rows >= _LEAST_EXCESS or has_ended(snapshot, tag)
                continue
            field = fields[path]
            if 0 < (asked := field.signs.tallies.get("asked", 0)) == field.signs.tallies["raised"]:
                message = (
                    f"{field.name} was never checked: its function in expect= raised for "
                    f"{'its one element' if asked == 1 else f'all {asked:,} elements'}."
                )
                problem = Problem("expectation", message, tag, path, time=snapshot.start)
                yield problem, asked >= _LEAST_ROWS or has_ended(snapshot, tag)
            missing, values = (field.signs.tallies.get(name, 0) for name in ("missing", "values"))
            if (gaps := field.signs.forms.get("gaps")) and missing > allowed * values:
                message = (
                    f"{field.name} fails max_null_share={allowed:g}: {missing / values:.2%} of its "
                    f"values are missing. The first element above the limit is {gaps.first.place}."
                )
                is_far = missing - allowed * values >= _LEAST_EXCESS and stage.rows >= _LEAST_ROWS
                problem = field.problem("expectation", message, gaps.first, gaps.elements)
                yield problem, not allowed or is_far or has_ended(snapshot, tag)


def _absent(snapshot: Snapshot, tag: str, path: str, paths: list[str]) -> Problem:
    names = ", ".join(map(quoted, paths[:_NAMED])) + ", ..." * (len(paths) > _NAMED)
    message = (
        f"No element of {quoted(tag)} has the field {quoted(path)}, which expect= names. "
        f"Its fields are {names or 'none'}."
    )
    return Problem("expectation", message, tag, path, time=snapshot.start)


def _broken(field: Field) -> Iterator[Problem]:
    for incident in field.incidents("expectation"):
        at = incident.sightings[0]
        how = f": it {printable(at.detail)}" if at.detail else ""
        more = f" So do {incident.count - 1:,} more elements." if incident.count > 1 else ""
        message = f"{field.name} fails {printable(incident.cause)} at {at.place}{how}.{more}"
        yield field.problem("expectation", message, at, incident.count)
