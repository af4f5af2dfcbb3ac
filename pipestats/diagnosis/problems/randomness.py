"""`randomness`: workers or epochs repeat each other's random draws."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from pipestats.diagnosis.lanes import grouped
from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.duplicates import epochs
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot
from pipestats.stats.repeats import Draws, Order, Repeats
from pipestats.stats.text import printable, quoted


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    for tag, stage in snapshot.items():
        repeats, loader = stage.section(Repeats), batches.loader_of(tag)
        # Validation may repeat its draws on purpose.
        if not repeats.draws or not batches.is_training_loader(snapshot, loader):
            continue
        for draws in grouped(repeats.draws, lambda one: (one.tag, one.name)).values():
            who = ["workers"] if _workers_repeat(draws) else []
            if any(_epochs_repeat(orders, draws) for orders in epochs(snapshot, loader)):
                who.append("epochs")
            if who:
                message = (
                    f"The {' and '.join(who)} of {quoted(loader)} repeat each other's random "
                    f"draws, since {printable(draws[0].name)} starts from the same state in each. "
                    "Seed it in a worker_init_fn from torch.initial_seed(), or draw from the "
                    "global generator, which torch seeds for each worker."
                )
                yield Problem("randomness", message, draws[0].tag, time=repeats.time)


def _agree(a: Draws, b: Draws) -> bool:
    return not set(a.states).isdisjoint(b.states)


def _workers_repeat(draws: list[Draws]) -> bool:
    passes = grouped(draws, lambda one: (one.rank, one.pass_id)).values()
    return any(_agree(*pair) for peers in passes for pair in itertools.combinations(peers, 2))


def _epochs_repeat(orders: list[Order], draws: list[Draws]) -> bool:
    """A look at one batch has no `Order`, so it isn't compared."""
    passes = {(one.rank, one.pass_id) for one in orders}
    workers = grouped(
        (d for d in draws if (d.rank, d.pass_id) in passes), lambda one: one.worker
    ).values()
    return any(len(own) > 1 and all(_agree(own[0], one) for one in own) for own in workers)
