"""`idle-workers`: some of a loader's workers produce nothing."""

from __future__ import annotations

from collections.abc import Iterator

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.lanes import grouped
from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Lane, Role, Snapshot, text
from pipestats.stats.settings import LoaderSettings

_BATCHES_EACH = 2  # A pass with fewer batches for each worker has too little work to share.


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    for tag, stage in batches.loaders(snapshot).items():
        settings, passes = stage.section(LoaderSettings), figures.passes(stage.lanes)
        workers, shards = settings.workers or 0, settings.shards
        enough = stage.elements >= _BATCHES_EACH * workers * max(passes, 1)
        if not (workers and settings.iterable and enough) or settings.varied:
            continue
        lanes = [
            lane
            for lane in snapshot.lanes
            if lane.owner.role == Role.LOADER
            and tag in (lane.consumer, batches.loader_of(lane.tag))
        ]
        lacking = max(workers - shards, 0) if shards else 0
        # Where the dataset isn't watched, the library's count of shards is the only evidence.
        idle = max(map(_idle, grouped(lanes, lambda lane: lane.host).values()), default=lacking)
        if 0 < idle < workers:
            cause = f"has only {text.plural(shards or 0, 'shard')}" if lacking else "ends at once"
            message = (
                f"{idle} of the {workers} workers of {text.quoted(tag)} produced nothing, since "
                f"the stream {cause}{'' if lacking else ' in them'}. Split the data into at least "
                f"{workers} shards, or set num_workers={workers - idle}."
            )
            first = min(lane.first for lane in stage.lanes if lane.elements)
            yield Problem("idle-workers", message, tag, count=idle, time=first)


def _idle(lanes: list[Lane]) -> int:
    """The workers whose stream has ended, and has never given an element."""
    workers = grouped(lanes, lambda lane: lane.worker).values()
    return sum(any(a.closing_ns for a in own) and not any(a.last for a in own) for own in workers)
