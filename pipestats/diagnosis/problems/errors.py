"""`error`: a stage raised, or the run ended with an exception."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.incidents import Incident, Incidents, Sighting
from pipestats.stats.text import printable, quoted


def problems(snapshot: Snapshot) -> list[Problem]:
    """The crash comes first, and then the others in the order in which they began."""
    found = sorted(_origins(snapshot), key=lambda entry: entry[1].sightings[0].time)
    crashes = snapshot.program.section(Incidents).of("crash")
    crash = max(crashes, key=lambda one: one.sightings[-1].time, default=None)
    if crash is None:
        return [_in_stage(tag, incident) for tag, incident in found]
    if found and crash.field == "stage":
        alike = [entry for entry in found if entry[1].cause == crash.cause] or found
        found.remove(fatal := max(alike, key=lambda entry: entry[1].sightings[-1].time))
        first = _in_stage(*fatal, crash.sightings[-1])
    else:
        first = _in_loop(snapshot, crash)
    return [first, *(_in_stage(tag, incident) for tag, incident in found)]


def _origins(snapshot: Snapshot) -> Iterator[tuple[str, Incident]]:
    """An exception that another process sent counts only if no stage there has recorded it."""
    incidents = [
        (t, one) for t, stage in snapshot.items() for one in stage.section(Incidents).items
    ]
    own = [(tag, one) for tag, one in incidents if one.kind == "error"]
    yield from own
    for tag, one in incidents:
        sent = one.sightings[-1]
        # torch raises a RuntimeError where it can't rebuild the worker's exception.
        if one.kind == "relayed error" and not any(
            one.cause in (other.cause, "RuntimeError")
            and any(s.time <= sent.time and s.worker != sent.worker for s in other.sightings)
            for _, other in own
        ):
            yield tag, one


def _in_stage(tag: str, incident: Incident, crash: Sighting | None = None) -> Problem:
    first, *others = incident.sightings
    if crash and others:
        # A loader's workers run ahead, so the one that failed first need not have ended the run.
        failed = crash.batch.indices if crash.batch else [others[-1].index]
        first = next((one for one in incident.sightings if one.index in failed), first)
        others = [one for one in incident.sightings if one is not first]
    where = f" at {first.place}" if first.index is not None or first.key is not None else ""
    where = where or f" ({printable(first.worker or '')})"
    message = f"{quoted(tag)} raised {printable(incident.cause)}{where}"
    message += ", which crashed the run." if crash else "."
    if first.detail:
        message += f" {printable(first.detail)}"
    if first.batch:
        message += f" It was reading {first.batch}."
    if incident.count > 1:
        places = [one.place for one in others if one.index is not None or one.key is not None]
        message += f" It did so {incident.count:,} times"
        message += f", also at {'; '.join(places)}." if places else "."
    return Problem.of("error", message, tag, incident, first)


def _in_loop(snapshot: Snapshot, crash: Incident) -> Problem:
    last = crash.sightings[-1]
    message = f"The run crashed with {printable(crash.cause)}{printable(last.detail)}."
    if last.batch and crash.field != "stage":
        message += f" The loop had last received {batches.describe(last.batch)}."
    return replace(Problem.of("error", message, None, crash, last), field=None, count=1)
