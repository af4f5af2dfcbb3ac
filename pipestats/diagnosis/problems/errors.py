"""`error`: a stage raised, or the run ended with an exception."""

from __future__ import annotations

from collections.abc import Iterator

from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.incidents import Incident, Incidents, Sighting
from pipestats.stats.text import printable, quoted

_REBUILT = "RuntimeError"  # torch raises this where it can't rebuild a worker's exception.

Origin = tuple[str, Incident]  # a tag, and what that stage raised


def problems(snapshot: Snapshot) -> list[Problem]:
    """The crash comes first, and then the others in the order in which they began."""
    found = sorted(_origins(snapshot), key=lambda entry: entry[1].sightings[0].time)
    first = []
    if crashed := _crash(snapshot):
        crash, at = crashed
        alike = [entry for entry in found if entry[1].cause in _types(snapshot, crash.cause)]
        if not alike and crash.cause == _REBUILT:
            alike = [entry for entry in found if _failed_with(entry[1], at)]
        if alike and crash.field == "stage":
            fatal = max(
                alike, key=lambda e: (bool(_failed_with(e[1], at)), e[1].sightings[-1].time)
            )
            found.remove(fatal)
            first = [_in_stage(*fatal, at)]
        else:
            first = [_in_loop(crash, at)]
    return [*first, *(_in_stage(tag, incident) for tag, incident in found)]


def _crash(snapshot: Snapshot) -> tuple[Incident, Sighting] | None:
    """A process may have gone on after a crash. Of several ranks, the first takes the rest down."""
    crashes = snapshot.program.section(Incidents).of("crash")
    ordered = sorted(
        ((one, at) for one in crashes for at in one.sightings), key=lambda e: e[1].time
    )
    latest = {at.worker: (one, at) for one, at in ordered}
    return min(latest.values(), key=lambda entry: entry[1].time, default=None)


def _types(snapshot: Snapshot, name: str) -> set[str | None]:
    """The type of exception, and those that it has been raised from."""
    stages = (*snapshot.values(), snapshot.program)
    links = [one for stage in stages for one in stage.section(Incidents).of("raised from")]
    return {name, *(one.field for one in links if one.cause == name)}


def _origins(snapshot: Snapshot) -> Iterator[Origin]:
    """An exception that another process sent counts only if no stage there has recorded it."""
    sections = {tag: stage.section(Incidents) for tag, stage in snapshot.items()}
    own = [(tag, one) for tag, section in sections.items() for one in section.of("error")]
    yield from own
    for tag, section in sections.items():
        for one in section.of("relayed error"):
            sent, types = one.sightings[-1], _types(snapshot, one.cause)
            if not any(
                (other.cause in types or one.cause == _REBUILT)
                and any(s.time <= sent.time and s.worker != sent.worker for s in other.sightings)
                for _, other in own
            ):
                yield tag, one


def _failed_with(incident: Incident, crash: Sighting) -> Sighting | None:
    """The sighting that ended the run. Workers run ahead, so it need not be the first or last."""
    before = [one for one in incident.sightings if one.time <= crash.time]
    if crash.batch and not crash.batch.number and (failed := crash.batch.indices):
        inside = [s for s in before if s.index in failed or (s.batch and s.batch.indices == failed)]
        return inside[-1] if inside else None
    if before and (incident.count == 1 or before[-1].worker == crash.worker):
        return before[-1]
    return None


def _in_stage(tag: str, incident: Incident, crash: Sighting | None = None) -> Problem:
    fatal = crash and _failed_with(incident, crash)
    first = fatal or incident.sightings[0]
    message = f"{quoted(tag)} raised {printable(incident.cause)}"
    if crash and not fatal and incident.count > 1:
        message += ", which crashed the run. The first time was"
    message += f" at {first.place}" if _is_named(first) else f" in {printable(first.worker or '')}"
    message += ", which crashed the run." if crash and (fatal or incident.count == 1) else "."
    if first.detail:
        message += f" {printable(first.detail)}"
    if first.batch:
        message += f" It was reading {first.batch}."
    if incident.count > 1:
        places = [one.place for one in incident.sightings if one is not first and _is_named(one)]
        message += f" It did so {incident.count:,} times"
        message += f", also at {'; '.join(places)}." if places else "."
    return Problem.of("error", message + _received(crash), tag, incident, first)


def _is_named(sighting: Sighting) -> bool:
    return sighting.index is not None or sighting.key is not None


def _in_loop(crash: Incident, at: Sighting) -> Problem:
    message = f"The run crashed with {printable(crash.cause)}{printable(at.detail)}."
    if at.batch and at.batch.indices and not at.batch.number:
        message += f" Its loader was reading {at.batch}."
    return Problem("error", message + _received(at), worker=at.worker, time=at.time)


def _received(crash: Sighting | None) -> str:
    if crash and crash.batch and crash.batch.number:
        return f" The loop had last received {batches.describe(crash.batch)}."
    return ""
