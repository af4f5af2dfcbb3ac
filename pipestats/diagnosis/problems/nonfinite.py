"""`nonfinite`: NaN or Inf at its origin in the data, or in a loss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from pipestats.diagnosis import advice, origin
from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Finding, Snapshot
from pipestats.stats.incidents import Incident, Incidents
from pipestats.stats.text import printable, quoted

_POSITION = re.compile(r"\[\d+(, \d+)*\]$")  # A finding's path ends with a place in an array.


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    if found := origin.nonfinite_origin(snapshot):
        message, stage = " ".join(advice.nonfinite(snapshot, found)), snapshot[found.tag]
        where = found.tag, _POSITION.sub("", found.path), found.index, found.key, found.worker
        yield Problem("nonfinite", message, *where, stage.nan + stage.inf, found.time)
    losses = snapshot.program.section(Incidents).of("loss")
    if losses:  # Once the weights are spoilt every loss is, so only the first tells anything.
        first = replace(losses[0], count=sum(one.count for one in losses))
        yield _loss(snapshot, first, found)


def _loss(snapshot: Snapshot, incident: Incident, found: Finding | None) -> Problem:
    at = incident.sightings[0]
    message, batch = f"The loss was {printable(incident.cause)} at {printable(at.detail)}", at.batch
    if batch is None or batch.tag not in snapshot:
        return Problem.of("nonfinite", f"{message}.", None, incident)
    message += f", after {batches.describe(batch)}."
    stage = snapshot[batch.tag]
    earlier = [f for f in stage.findings if f.time <= at.time]
    if len(batch.indices) == 1:
        at = replace(at, index=batch.indices[0])
    if earlier and found and found.index in batch.indices:
        message += f" Its input held {found.label}, from {quoted(found.tag)}: {found.place}."
        at = replace(at, index=found.index, key=found.key, worker=found.worker)
    elif stage.scans and not earlier and not stage.unscanned:
        message += " The inputs were scanned and clean, so it arose in the model or the loss."
    elif not stage.scans:
        message += ' The inputs weren\'t scanned: give the loader on_nonfinite="count".'
    return Problem.of("nonfinite", message, batch.tag, incident, at)
