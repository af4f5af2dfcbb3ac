"""After a crash in the loop, points to a sample of its last batch with a value like no other."""

from __future__ import annotations

from dataclasses import replace

from pipestats.diagnosis.problems.data.field import Field, fields_of
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.incidents import Batch, Incidents, Sighting
from pipestats.stats.text import printable

# Some sample always holds the highest value. It stands out only where values usually come again.
_USUAL_REPEATS = 3


def with_suspect(snapshot: Snapshot, found: list[Problem]) -> list[Problem]:
    crashes = snapshot.program.section(Incidents).of("crash")
    if not (crashes and found and found[0].kind == "error" and found[0].tag is None):
        return found
    batch = max((one.sightings[-1] for one in crashes), key=lambda at: at.time).batch
    if batch is None or (tag := f"{batch.tag}/fetch") not in snapshot:
        return found
    suspects = [
        suspect for field in fields_of(snapshot, tag) if (suspect := _extreme(field, batch))
    ]
    for one in found[1:]:
        at = Sighting(one.time, one.worker, one.index, one.key)
        if (
            one.kind in ("schema", "range")
            and _holds(batch, at)
            and str(one.tag).startswith(f"{batch.tag}/")
        ):
            suspects.append((at, str(one.field), f"has a {one.kind} problem, which follows"))
    if not suspects:
        return found
    at, path, what = suspects[0]
    message = f"{found[0].message} Of these, {at.place} {what}."
    crash = replace(
        found[0], message=message, field=path, index=at.index, key=at.key, worker=at.worker
    )
    return [crash, *found[1:]]


def _holds(batch: Batch, at: Sighting) -> bool:
    return at.index in batch.indices and batch.stream_of in (None, at.worker)


def _extreme(field: Field, batch: Batch) -> tuple[Sighting, str, str] | None:
    counts = field.stats.whole if field.stats else None
    for end in (field.signs.highest, field.signs.lowest):
        if end and counts and _holds(batch, end.at):
            others = {value: n for value, n in counts.items() if value != int(end.value)}
            usual = sum(others.values())
            if usual >= _USUAL_REPEATS * len(others) and field.is_rare(
                counts.get(int(end.value), usual), usual
            ):
                name = printable(field.path) or "its value"
                span = f"from {min(others)} to {max(others)}"
                what = f"has {name} = {end.value:g}, where all others lie {span}"
                return end.at, field.path, what
    return None
