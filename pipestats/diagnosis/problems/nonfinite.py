"""`nonfinite`: NaN or Inf at its origin in the data, or in a loss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from pipestats.diagnosis import origin
from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Finding, Snapshot, StageStats
from pipestats.stats.incidents import Batch, Incident, Incidents
from pipestats.stats.text import printable, quoted

_POSITION = re.compile(r"\[\d+(, \d+)*\]$")  # A finding's path ends with a place in an array.


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    if found := origin.nonfinite_origin(snapshot):
        message, stage = " ".join(origin.sentences(snapshot, found)), snapshot[found.tag]
        where = found.tag, _POSITION.sub("", found.path), found.index, found.key, found.worker
        yield Problem("nonfinite", message, *where, stage.nan + stage.inf, found.time)
    # One loss may be both logged and passed to `backward()`, so the two kinds don't add up.
    kinds = [snapshot.program.section(Incidents).of(kind) for kind in ("loss", "logged loss")]
    losses = [one for kind in kinds for one in kind]
    if losses:  # Once the weights are spoilt every loss is, so only the first tells anything.
        first = min(losses, key=lambda one: one.sightings[0].time)
        count = max(sum(one.count for one in kind) for kind in kinds)
        yield _loss(snapshot, replace(first, count=count), found)


def _loss(snapshot: Snapshot, incident: Incident, found: Finding | None) -> Problem:
    at = incident.sightings[0]
    message, batch = f"The loss was {printable(incident.cause)} at {printable(at.detail)}", at.batch
    if batch is None or batch.tag not in snapshot:
        return Problem.of("nonfinite", f"{message}.", None, incident)
    message += f", after {batches.describe(batch)}."
    if len(batch.indices) == 1:
        at = replace(at, index=batch.indices[0])
    stage, loaders = snapshot[batch.tag], batches.loaders(snapshot).values()
    if found and (held := _in_batch(snapshot[found.tag], batch)):
        message += f" Its input held {held.label}, from {quoted(held.tag)}: {held.place}."
        at = replace(at, index=held.index, key=held.key, worker=held.worker)
    elif any(one.time <= at.time for loader in loaders for one in loader.findings):
        message += " The data held non-finite values before that."
    elif not stage.scans:
        message += ' The inputs weren\'t scanned: give the loader on_nonfinite="count".'
    elif not stage.unscanned:
        message += " The inputs were scanned and clean, so it arose after the loader."
    return Problem.of("nonfinite", message, batch.tag, incident, at)


def _in_batch(stage: StageStats, batch: Batch) -> Finding | None:
    """A finding in one of the batch's samples. Those of collate have a batch's position instead."""
    for one in stage.findings:
        loader, _, part = one.tag.rpartition("/")
        counts_samples = (
            (part, one.worker) == ("fetch", batch.stream_of)
            if batch.stream_of
            else part != "collate"
        )
        if loader == batch.tag and counts_samples and one.index in batch.indices:
            return one
    return None
