"""`duplicates`: workers or ranks hand out the same elements, or epochs have the same order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from pipestats.diagnosis.lanes import grouped
from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.repeats import CHECKED_PASSES, ORDERED, SKETCH_SIZE, Order, Repeats, Sketch
from pipestats.stats.settings import LoaderSettings
from pipestats.stats.text import percent, quoted

# Data with natural repeats has them within each reader too. So a reader counts only if it has so
# many distinct elements, and this share of them come once. Less will do if the orders agree.
_IN_ANY_ORDER, _IN_ONE_ORDER = (16, 0.8), (ORDERED, 0.5)
_OVERLAP = 0.8  # Readers that draw whole shards with replacement often share half by chance.
_LEAST_RESAMPLING = 4  # Fewer such readers may well begin with the same shard.


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    for tag, stage in snapshot.items():
        repeats = stage.section(Repeats)
        if repeats.sketches or repeats.orders:
            messages = _workers(snapshot, tag, repeats), _ranks(snapshot, tag, repeats)
            for message in filter(None, (*messages, _epochs(snapshot, tag, repeats))):
                yield Problem("duplicates", message, tag, time=repeats.time)


def epochs(snapshot: Snapshot, loader: str) -> list[list[Order]]:
    """Each rank's epochs, if the loader trains. Validation repeats itself on purpose."""
    if not batches.is_training_loader(snapshot, loader):
        return []
    found = []
    for orders in grouped(snapshot[loader].section(Repeats).orders, lambda one: one.rank).values():
        # An iterator with an earlier one's seed belongs to another trial, which was seeded alike.
        first = {one.seed: one.pass_id for one in reversed(orders)}
        own = [one for one in orders if one.pass_id == first[one.seed]]
        # A pass for statistics may come before the first epoch, which then repeats it.
        found.append(own if own[0].trains or len(own) >= CHECKED_PASSES else own[1:] or own)
    return found


def _workers(snapshot: Snapshot, tag: str, repeats: Repeats) -> str | None:
    streams = [one for one in repeats.sketches if one.is_stream]
    passes = grouped(streams, lambda one: (one.rank, one.pass_id, one.source)).values()
    if not (count := max((len(p) for p in passes if _are_alike([[s] for s in p])), default=0)):
        return None
    loader = batches.loader_of(tag)
    remedy = (
        "Give each worker its own part in the dataset's __iter__, by "
        "torch.utils.data.get_worker_info()."
    )
    if loader in snapshot and snapshot[loader].section(LoaderSettings).shards:
        remedy = "Each worker reads shards of its own, so look for the same data in several shards."
    return (
        f"The {count} workers of {quoted(loader)} hand out the same elements, so "
        f"{percent(1 - 1 / count)} of them are repeats. {remedy}"
    )


def _ranks(snapshot: Snapshot, tag: str, repeats: Repeats) -> str | None:
    # A program that shards one loader means the others to be whole, as for validation.
    orders = (one for stage in snapshot.values() for one in stage.section(Repeats).orders)
    if any(one.is_sharded for one in orders) or not epochs(snapshot, batches.loader_of(tag)):
        return None
    ranked = [one for one in repeats.sketches if one.rank is not None]
    for peers in grouped(ranked, lambda one: (one.pass_id, one.source)).values():
        ranks = [
            own[:1] if _are_alike([[one] for one in own]) else own  # Its workers repeat each other.
            for own in grouped(peers, lambda one: one.rank).values()
        ]
        if _are_alike(ranks):
            remedy = "Give the loader a DistributedSampler"
            if peers[0].is_stream:
                remedy = "Give each rank its own part in the dataset's __iter__"
            return (
                f"The {len(ranks)} ranks read the same elements from "
                f"{quoted(batches.loader_of(tag))}, so {percent(1 - 1 / len(ranks))} of them are "
                f"repeats. {remedy}, unless the ranks hold different parts of one model."
            )
    return None


def _are_alike(readers: Sequence[Sequence[Sketch]]) -> bool:
    """Whether there are several, and each one's elements are the first one's too."""
    resamples = any(one.resamples for own in readers for one in own)
    if len(readers) < (_LEAST_RESAMPLING if resamples else 2):
        return False
    full = [max(one.hashes) for own in readers for one in own if len(one.hashes) >= SKETCH_SIZE]
    limit = min(full, default=None)  # Every sketch is whole up to this hash.
    counts = [_counts(own, limit) for own in readers]
    orders = {own[0].first for own in readers}
    least, single = _IN_ONE_ORDER if len(orders) == 1 and all(orders) else _IN_ANY_ORDER
    first = counts[0]
    return all(
        len(one) >= least
        and [*one.values()].count(1) >= single * one.total()
        and len(first.keys() & one) >= _OVERLAP * min(len(first), len(one))
        for one in counts
    )


def _counts(sketches: Sequence[Sketch], limit: int | None) -> Counter[int]:
    counts: Counter[int] = Counter()
    for one in sketches:
        pairs = zip(one.hashes, one.counts, strict=True)
        counts.update({value: n for value, n in pairs if limit is None or value <= limit})
    return counts


def _epochs(snapshot: Snapshot, tag: str, repeats: Repeats) -> str | None:
    for orders in epochs(snapshot, tag):
        untold = orders[0].untold
        # A pass for statistics may come before `set_epoch(0)`, a call that is seen only on torch's.
        enough = 2 if untold == "DistributedSampler" else CHECKED_PASSES
        if len(orders) < enough or not all(one.untold for one in orders):
            continue
        same = len({one.indices for one in orders}) == 1 and orders[0].indices is not None
        if same or (untold == "dataset" and _stream_repeats(snapshot, tag, orders[0].rank)):
            return (
                f"Each epoch of {quoted(tag)} repeats 100% of the first one's order. Call the "
                f"{untold}'s set_epoch(epoch) before each epoch, so that it shuffles anew."
            )
    return None


def _stream_repeats(snapshot: Snapshot, loader: str, rank: int | None) -> bool:
    parts = [stage for tag, stage in snapshot.items() if batches.loader_of(tag) == loader]
    sketches = [one for part in parts for one in part.section(Repeats).sketches if one.rank == rank]
    return any(
        len(own) >= CHECKED_PASSES
        and len({one.first for one in own}) == 1
        and len(set(own[0].first)) == ORDERED
        for own in grouped(sketches, lambda one: (one.worker, one.source)).values()
    )
