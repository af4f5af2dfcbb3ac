"""What is known of the loop's batches, for the problems that point to one."""

from __future__ import annotations

from pipestats.stats import Kind, Lane, Snapshot, StageStats
from pipestats.stats.incidents import Batch, LastBatch
from pipestats.stats.text import quoted


def loaders(snapshot: Snapshot) -> dict[str, StageStats]:
    return {tag: s for tag, s in snapshot.items() if any(a.kind == Kind.LOADER for a in s.lanes)}


def last_batch(snapshot: Snapshot, roots: list[Lane]) -> tuple[int | str | None, ...] | None:
    """The dataset indices of the batch that the loop of these root lanes received last."""
    ends = {tag: max(lane.last for lane in stage.lanes) for tag, stage in loaders(snapshot).items()}
    if not ends:
        return None
    tag = max(ends, key=ends.__getitem__)
    last = snapshot[tag].section(LastBatch)
    # The section may be behind the loader, and a thread that reads ahead is not the loop.
    current = last.time >= ends[tag] and any(lane.worker == last.receiver for lane in roots)
    return last.batch.indices if current and last.batch and not last.batch.stream_of else None


def describe(batch: Batch) -> str:
    """Such as `batch 9 of "train", which held samples 3, 77`."""
    if batch.batches == 1:
        return f"batch {batch.number:,} of {quoted(batch.tag)}, which held {batch}"
    numbers = f"{batch.number - batch.batches + 1:,} to {batch.number:,}"
    return f"one of batches {numbers} of {quoted(batch.tag)}, which held {batch}"


def loader_of(tag: str) -> str:
    """The loader that a stage such as "train/fetch" is a part of."""
    return tag.rpartition("/")[0]


def is_training_loader(snapshot: Snapshot, tag: str) -> bool:
    """Validation repeats itself on purpose. It has fewer rows, or runs without gradients."""
    rows = {name: s.rows for name, s in snapshot.items() if s.section(LastBatch).trains}
    return tag in rows and rows[tag] == max(rows.values())
