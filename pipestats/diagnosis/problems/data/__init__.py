"""Problems in the data's fields. Each is given once, at the first stage that shows it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pipestats.diagnosis import origin
from pipestats.diagnosis.problems.data import expectations, nulls, order, padding, ranges, schema
from pipestats.diagnosis.problems.data.field import Field, fields_of, has_several_tables
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.signs import Signs
from pipestats.stats.text import quoted

# Each takes a field, and gives its problem or None. The gravest comes first.
_FAULTS = (schema.presence, schema.types, schema.shapes, ranges.problem, nulls.problem)
_HABITS = (order.problem, padding.ignored, padding.problem)


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    tags = [tag for tag, stage in snapshot.items() if stage.section(Signs).elements]
    if not tags:
        return
    yield from expectations.problems(snapshot, tags)
    fields = _comparable(snapshot)
    upstream: dict[str, list[str]] = {}
    for check in (*_FAULTS, *_HABITS):
        found = [(field, problem) for field in fields if (problem := check(field))]
        if found and not upstream:
            upstream = origin.upstream_stages(snapshot)
        yield from _first_of_each(found, upstream, check in _HABITS)


def so_far(snapshot: Snapshot) -> list[Problem]:
    """What would be a problem if the streams ended here."""
    found = [
        (field, problem) for field in _comparable(snapshot) if (problem := schema.so_far(field))
    ]
    early = _first_of_each(found, origin.upstream_stages(snapshot), False) if found else ()
    return [*expectations.so_far(snapshot), *early]


def sentences(snapshot: Snapshot) -> list[str]:
    early = [f"{one.message} The rest of the stream may change that." for one in so_far(snapshot)]
    return early + [
        f"{quoted(tag)} has tables with mostly different fields, so they aren't compared."
        for tag, stage in snapshot.items()
        if has_several_tables(stage)
    ]


def _comparable(snapshot: Snapshot) -> list[Field]:
    tags = [tag for tag, stage in snapshot.items() if not has_several_tables(stage)]
    return [field for tag in tags for field in fields_of(snapshot, tag)]


def _first_of_each(
    found: list[tuple[Field, Problem]], upstream: dict[str, list[str]], anywhere: bool
) -> Iterator[Problem]:
    """A transform's odd output is a fault only if it reaches a stage that has `fields=True`."""
    counted = [(field, problem) for field, problem in found if field.stats or anywhere]
    for field, problem in counted:
        before = upstream[str(problem.tag)]
        if not any(other.tag in before and other.field == problem.field for _, other in counted):
            sources = [
                other
                for its, other in found
                if other.tag in before and not its.stats and other.index == problem.index
            ]
            source = min(sources, key=lambda one: len(upstream[str(one.tag)]), default=None)
            if source is None or problem.index is None:
                yield problem
            else:
                said = f"{problem.message} It first shows after {quoted(str(source.tag))}."
                caveat = origin.input_caveat(field.snapshot, str(source.tag))
                yield replace(problem, tag=source.tag, message=f"{said} {caveat}".rstrip())
