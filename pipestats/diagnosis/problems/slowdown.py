"""`slowdown`: the loop's rate fell, and whose time rose."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

from pipestats.diagnosis.graph import Graph, by_host, dataless_stages
from pipestats.diagnosis.problems.falls import FACTOR, LEAST_STEPS, Fall, Stretch, fall_in
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Kind, Snapshot
from pipestats.stats.backlog import Backlog
from pipestats.stats.history import Epochs, History, Starvation
from pipestats.stats.text import amount, duration, quoted

_MOST_OF_IT = 0.5  # A stage is named if it explains this share of the rise,
_SLOWER = 1.2  # and its own time grew by this factor.
_KNOWN = 0.25  # The waits for a core in this share of a fall stand for the rest of it.
_NOISE = 0.15  # They are known to within this share of a step.
_SCARCER = 1.5  # Cores became scarce if each second of work takes this many times as long.
_BUFFER_LASTS = 4  # A full buffer may hide a slow producer for this many times its capacity.

Costs = Mapping[str, float]  # By tag, self time for each step of the loop.
Step = tuple[float, float]  # A step's seconds, and those of them that waited for a core.


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    # The graph costs more than the search, and most runs have no fall.
    stages = {lane.tag for lane in snapshot.lanes if lane.kind != Kind.SPAN}
    outer = {a.tag for a in snapshot.lanes if (a.caller or a.consumer) not in stages}
    if not any(fall_in(snapshot[tag].section(History)) for tag in outer):
        return
    dataless = dataless_stages(snapshot)
    graphs = [
        one for one in by_host(snapshot.lanes, snapshot.run.root, dataless).values() if one.roots
    ]
    if not graphs:
        return
    root = graphs[0].roots[0].tag
    # Workers hand over their batches in rounds, of which a window must hold a few.
    workers = len(graphs[0].workers_behind(root))
    held = max(stage.buffer_capacity for stage in snapshot.values()) + 2 * workers
    least = max(LEAST_STEPS, 2 * workers) * len(graphs)
    history = snapshot[root].section(History)
    fall = fall_in(history, least, _BUFFER_LASTS * held * len(graphs))
    if fall is None:
        return
    tags = {lane.tag for lane in graphs[0].lanes}
    if fall.slow < FACTOR * fall.usual * _growth(snapshot, tags, root, fall):
        return
    before, after = (_per_step(snapshot, root, History, "own", when) for when in fall[:2])
    rise = _pace(history, fall.during) - _pace(history, fall.before)
    tag, cause = whose_time_rose(graphs[0], before, after, rise, len(graphs))
    if tag and snapshot[tag].section(Backlog).by_process:  # Less work may have arrived.
        return
    tag, cause = unless_starved(tag, cause, *_steps(snapshot, graphs[0], tag, fall))
    message = f"{_when(snapshot, root, fall)}. {cause[0].upper()}{cause[1:]}."
    yield Problem("slowdown", message, tag, time=fall.began)


def whose_time_rose(
    graph: Graph, before: Costs, after: Costs, rise: float, hosts: int = 1
) -> tuple[str | None, str]:
    """The stage that made each step take `rise` seconds longer, or None, and words that say so."""

    def added(tag: str) -> float:
        return after.get(tag, 0.0) - before.get(tag, 0.0)

    def most(tags: set[str], least: float) -> str | None:
        slower = [tag for tag in sorted(tags) if after.get(tag, 0) > _SLOWER * before.get(tag, 0)]
        tag = max(slower, key=added, default=None)
        # Hosts wait for each other, so a stage that is slow on one of them holds up all.
        return tag if tag and added(tag) * hosts >= _MOST_OF_IT * least else None

    seen = {lane.tag for lane in graph.chain(graph.inputs + graph.siblings)}
    unwrapped = rise - sum(map(added, seen))
    tag = most(seen, unwrapped / _MOST_OF_IT if hosts == 1 else rise)
    if tag is None:
        return None, f"the loop's own work takes {duration(max(unwrapped, 0))} more per step"
    # A stage that reads from a queue only passes on the time of those behind it.
    while pools := graph.pools_behind(tag):
        behind = {lane.tag for pool in pools for lane in graph.chain(pool.outermost)} - seen
        if (cause := most(behind, added(tag) * hosts)) is None:
            break
        tag, seen = cause, seen | behind
    body = {lane.tag for lane in graph.chain(graph.siblings)}
    where = ", in the loop's body," * (tag in body - {a.tag for a in graph.chain(graph.inputs)})
    times = f"from {duration(before.get(tag, 0.0))} to {duration(after[tag])} per step"
    return tag, f"the time in {quoted(tag)}{where} rose {times}"


def _steps(snapshot: Snapshot, graph: Graph, tag: str | None, fall: Fall) -> tuple[Step, Step]:
    """A step of the slowed threads, before the fall and during it."""
    root, in_loop = graph.roots[0].tag, {lane.owner for lane in graph.roots}
    owners = {lane.owner for lane in graph.lanes if lane.tag == tag} or in_loop
    tags = {lane.tag for lane in graph.lanes if lane.owner in owners}

    def step(when: Stretch) -> Step:
        own = sum(map(_per_step(snapshot, root, History, "own", when).__getitem__, tags))
        starved = sum(map(_per_step(snapshot, root, Starvation, "seconds", when).__getitem__, tags))
        return _pace(snapshot[root].section(History), when) if owners & in_loop else own, starved

    # The waits are read now and then, so those of the run's last steps are unknown.
    (start, end), read = fall.during, max(snapshot[one].section(Starvation).end for one in tags)
    end = read if start + _KNOWN * (end - start) < read < end else end
    return step(fall.before), step((start, end))


def unless_starved(tag: str | None, cause: str, then: Step, now: Step) -> tuple[str | None, str]:
    """What `whose_time_rose` gave, or no stage if its work alone would have made no slowdown."""
    (usual, before), (slow, during) = then, now
    work, usual_work = slow - during, usual - before
    # Where cores were short all along, more work waits for them longer in proportion.
    is_scarcer = slow * usual_work > _SCARCER * work * usual
    if not (is_scarcer and during - before >= _MOST_OF_IT * (slow - usual) > 0):
        return tag, cause
    starved = duration(during - before)
    if work >= max(FACTOR * usual_work, usual_work + _NOISE * slow):
        return tag, f"{cause}. The wait for a free core grew too, by {starved} per step"
    return None, (
        f"the cause is a wait for a free core, of {starved} more per step. Look for other programs "
        "on the machine, or for too many threads"
    )


def _per_step(snapshot: Snapshot, root: str, kind: type[Any], column: str, when: Stretch) -> Costs:
    steps = snapshot[root].section(History).between("elements", *when) or 1.0
    return {tag: s.section(kind).between(column, *when) / steps for tag, s in snapshot.items()}


def _pace(history: History, when: Stretch) -> float:
    wait, gap, steps = (history.between(name, *when) for name in ("wait", "gap", "elements"))
    return (wait + gap) / (steps or 1.0)


def _growth(snapshot: Snapshot, tags: set[str], root: str, fall: Fall) -> float:
    """How many times larger the elements became. Larger ones may well take longer."""
    ratios = [1.0]
    for tag, of, per in [(root, "rows", "elements"), *((tag, "bytes", "sized") for tag in tags)]:
        history = snapshot[tag].section(History)
        a, n, b, m = (history.between(c, *when) for when in fall[:2] for c in (of, per))
        ratios += [b * n / (a * m)] if a * m else []
    return max(ratios)


def _when(snapshot: Snapshot, root: str, fall: Fall) -> str:
    rates = f"from {amount(1 / fall.usual)} to {amount(1 / fall.slow)} elements/s"
    epochs, moment = (
        snapshot[root].section(Epochs),
        f"{duration(max(fall.began - snapshot.start, 0))} into the run",
    )
    passes = epochs.column("passes")
    if len(passes) > 1 and epochs.width == 1:
        # The window in which a sudden fall began may also hold the end of the epoch before.
        inside = fall.began if fall.is_gradual else fall.during[0]
        begun = int((epochs.column("began") <= inside * passes).sum())
        moment += f", in epoch {int(epochs.start) + max(begun, 1)}"
    clock = time.strftime("%H:%M:%S", time.localtime(fall.began))
    how = "gradually, beginning about" if fall.is_gradual else "at"
    lasted = f", and recovered after {duration(fall.ended - fall.began)}" if fall.ended else ""
    return f"The rate of {quoted(root)} fell {rates} {how} {clock} ({moment}){lasted}"
