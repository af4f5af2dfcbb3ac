"""`duplicates`: workers or ranks hand out the same elements, or epochs have the same order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.repeats import CHECKED_PASSES, SKETCH_SIZE, Repeats, Sketch
from pipestats.stats.text import percent, quoted

_LEAST_HASHES = 8  # Fewer distinct elements could agree by chance.
# Data with natural repeats has them within each worker too. So the evidence counts only where this
# share of a worker's elements come once, or the lower share if the workers' orders agree as well.
_MOSTLY_SINGLE, _HALF_SINGLE = 0.8, 0.5
_WORKERS_OVERLAP = 0.5  # Drawing with replacement gives at most 0.2 while elements come once.
_RANKS_OVERLAP = 0.9  # Two sharded ranks share half of their samples if an epoch lies between.

T = TypeVar("T")
K = TypeVar("K")


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    for tag, stage in snapshot.items():
        repeats = stage.section(Repeats)
        if repeats.sketches or repeats.orders:
            messages = _workers(tag, repeats), _ranks(snapshot, tag, repeats)
            for message in filter(None, (*messages, _epochs(snapshot, tag, repeats))):
                yield Problem("duplicates", message, tag, time=repeats.time)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> list[list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _workers(tag: str, repeats: Repeats) -> str | None:
    streams = [one for one in repeats.sketches if one.is_stream]
    for peers in grouped(streams, lambda one: (one.rank, one.pass_id, one.source)):
        if share := _repeated([[one] for one in peers], _WORKERS_OVERLAP):
            return (
                f"The {len(peers)} workers of {quoted(batches.loader_of(tag))} hand out the same "
                f"elements, so {percent(share)} of them are repeats. Give each worker its own "
                "part in the dataset's __iter__, by torch.utils.data.get_worker_info()."
            )
    return None


def _ranks(snapshot: Snapshot, tag: str, repeats: Repeats) -> str | None:
    if not batches.is_training_loader(snapshot, loader := batches.loader_of(tag)):
        return None
    ranked = [one for one in repeats.sketches if one.rank is not None]
    for peers in grouped(ranked, lambda one: (one.pass_id, one.source)):
        ranks = grouped(peers, lambda one: one.rank)
        if share := _repeated(ranks, _RANKS_OVERLAP):
            remedy = "Give the loader a DistributedSampler"
            if peers[0].is_stream:
                remedy = "Give each rank its own part in the dataset's __iter__"
            return (
                f"The {len(ranks)} ranks read the same elements from {quoted(loader)}, so "
                f"{percent(share)} of them are repeats. {remedy}, unless the ranks share one model."
            )
    return None


def _repeated(readers: Sequence[Sequence[Sketch]], overlap: float) -> float | None:
    """The share of repeats, if each reader's elements are another's too."""
    if len(readers) < 2:
        return None
    full = [max(one.hashes) for own in readers for one in own if len(one.hashes) >= SKETCH_SIZE]
    limit = min(full, default=None)  # Every sketch is whole up to this hash.
    counts = [_counts(own, limit) for own in readers]
    if min(map(len, counts)) < _LEAST_HASHES:
        return None
    orders = [own[0].first for own in readers]
    same_order = bool(orders[0]) and all(order == orders[0] for order in orders)
    single = min([*one.values()].count(1) / one.total() for one in counts)
    if single < (_HALF_SINGLE if same_order else _MOSTLY_SINGLE):
        return None
    first, *others = counts
    if any(len(first.keys() & b) < overlap * min(len(first), len(b)) for b in others):
        return None
    return 1 - len(set().union(*counts)) / sum(map(len, counts))


def _counts(sketches: Sequence[Sketch], limit: int | None) -> Counter[int]:
    """One reader's elements. Where its own workers repeat each other, they count once."""
    counts: Counter[int] = Counter()
    for one in sketches:
        pairs = zip(one.hashes, one.counts, strict=True)
        counts |= Counter({value: n for value, n in pairs if limit is None or value <= limit})
    return counts


def _epochs(snapshot: Snapshot, tag: str, repeats: Repeats) -> str | None:
    for orders in grouped(repeats.orders, lambda one: one.rank):
        # A pass that only gathers statistics may come before the first epoch, in its order.
        enough = CHECKED_PASSES if any(one.told for one in orders) else 2
        same = len({one.indices for one in orders}) == 1 and orders[0].indices is not None
        if same and len(orders) >= enough and batches.is_training_loader(snapshot, tag):
            return (
                f"Each epoch of {quoted(tag)} repeats 100% of the first one's order, although its "
                "sampler shuffles. Call the sampler's set_epoch(epoch) before each epoch."
            )
    return None
