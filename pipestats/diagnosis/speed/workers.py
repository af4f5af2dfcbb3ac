"""How long would the run take with another number of loader workers? In nanoseconds.

Each pass starts its workers, and waits for one batch. From then on it goes at the pace of the
slowest of three: the loop's thread, the workers together, and the cores.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import by_tag, elements
from pipestats.diagnosis.speed import contention
from pipestats.diagnosis.speed.gain import NO_GAIN
from pipestats.diagnosis.speed.loop import Loop, edges
from pipestats.stats import Kind, Snapshot
from pipestats.stats.histogram import NANO
from pipestats.stats.settings import LoaderSettings

# A run without workers can't show what they cost. These are typical figures for forked ones.
_START_NS = 25e6  # to start and stop one worker
_TAKE_NS, _SEND_NS = 1.3e6, 2e6  # to hand a batch over, in the loop's process and in the worker's
_FITS = 1.3  # A model that is off by more than this factor for today's setting predicts nothing.
_IDLE = 0.5  # Workers that are busy for less of the time have a batch ready when it is wanted.
_NEARLY_BEST = 0.93  # The fewest workers that reach this share of the best speed are advised.
_MOST_WORKERS = 16  # More readers than this, or than the cores, may well overload their source.
_THREADED = 1.5  # The loop's own work runs on several threads if it keeps this many cores busy.
IN_MAIN = (Kind.SAMPLER, Kind.PIN)  # These parts of a loader stay in the loop's process.


@dataclass(frozen=True)
class Loader:
    """One loader's run. The times are those that it would take with a core for each thread."""

    tag: str
    settings: LoaderSettings
    movable: frozenset[str]  # the stages that its workers run, or would run
    shards: int | None  # Workers beyond this number have nothing to read.
    batches: int
    passes: int
    cores: float
    make: float  # making all of the batches
    make_cpu: float
    rest: float  # all else that the loop's thread does during the passes
    rest_cpu: float  # Threads beside the loop's count too.
    take: float  # taking all of the batches over from workers
    send_cpu: float
    start: float  # starting and stopping one worker, in all passes. The first costs twice that.
    outside: float

    def time(self, workers: int) -> float:
        if not workers:
            return self.outside + self.rest + self.make
        each, count = self.batches / self.passes, self.batches
        busy = min(workers, self.shards or workers, each)
        # A worker sends on another thread, which needs the GIL as far as the worker computes.
        make = (self.make + self.send_cpu * self.make_cpu / self.make) / count
        # Workers that start together share the cores while they make their first batches.
        first = max(make, self.make_cpu / count * busy / self.cores)
        step = (self.rest + self.take) / count
        rounds = math.ceil(each / busy)
        cpu = (self.make_cpu + self.rest_cpu + self.take + self.send_cpu) / self.cores
        paces = (
            first + each * step,
            first + (rounds - 1) * make + (each - (rounds - 1) * busy) * step,
            cpu / self.passes,
        )
        return self.outside + self.start * (workers + 1) + self.passes * max(paces)

    def speedup(self, workers: int) -> float | None:
        today = self.settings.workers or 0
        if self.settings.iterable and not self.shards and workers > max(today, 1):
            return None  # The stream may not split that many ways.
        return float(self.time(today) / self.time(workers))

    def crowds_out_threads(self, workers: int) -> bool:
        """Whether more workers would take cores from a step that runs on several threads.

        Such threads wait for each other, so the step may slow down far more than `time` allows.
        """
        threads = self.rest_cpu / self.rest if self.rest else 0.0
        wanted = threads + workers * self.make_cpu / self.make
        is_more = workers > (self.settings.workers or 0)
        return is_more and threads >= _THREADED and wanted > self.cores

    def best(self) -> tuple[int, float] | None:
        """The number of workers to try, and its speed-up, if that is worth a try."""
        most = max(_MOST_WORKERS, int(self.cores))
        gains = [self.speedup(n) or 0.0 for n in range(most + 1)]
        workers = next(n for n, gain in enumerate(gains) if gain >= _NEARLY_BEST * max(gains))
        return (workers, gains[workers]) if gains[workers] >= NO_GAIN else None


def loader_model(snapshot: Snapshot, graph: Graph, loop: Loop) -> Loader | None:
    """The loader that the loop waits for most, if the model fits its run."""
    stages = by_tag(graph.chain(graph.inputs))
    known = {tag: snapshot[tag].section(LoaderSettings) for tag in stages}
    tags = [tag for tag, one in known.items() if one.workers is not None and not one.varied]
    if not tags or loop.threads > 1 or loop.steps < 1:
        return None
    tag = max(tags, key=lambda tag: sum(lane.covered_ns for lane in stages[tag]))
    # A loader may be wrapped twice, and then the innermost wrapper has the workers.
    while inner := [a.tag for a in graph.callees(stages[tag][0]) if a.tag in tags and a.tag != tag]:
        tags.remove(tag)
        tag = inner[0]
    lanes, settings = stages[tag], known[tag]
    cores = contention.cores(snapshot, graph)
    workers = graph.workers_behind(tag)
    if not cores or not elements(lanes) or bool(workers) != bool(settings.workers):
        return None
    stays = graph.chain(a for a in graph.lanes if a.kind in IN_MAIN)
    inside = graph.chain([a for one in workers for a in one] if workers else lanes)
    moves = [lane for lane in inside if not any(lane is one for one in stays)]
    make, waited = sum(map(figures.own, moves)), sum(map(figures.own, lanes))
    batches, passes = elements(lanes), max(figures.passes(lanes), 1)
    main = contention.usage(graph, graph.roots).of(loop.total)
    if workers:
        used = [contention.usage(graph, one).of(figures.active(one)) for one in workers]
        cpu, process_cpu, starved = map(sum, zip(*used, strict=True))
        make_cpu = min(cpu, make)
        make, send_cpu = max(make - starved, make_cpu), process_cpu - make_cpu
        take = min(contention.cpu_time(lanes), main.cpu) or _TAKE_NS * batches
        # An epoch's workers count apart from the last one's where the two have worked side by side.
        at_once = min(len(workers), settings.workers or 0)
        if make + starved < _IDLE * at_once * loop.total:  # Then the usual wait is hand-over too.
            usual = snapshot[tag].latency_seconds.quantile(0.5) * NANO * batches
            take = max(take, min(usual - sum(map(figures.own, stays)), waited))
        start = edges(graph, lanes)[tag] / ((settings.workers or 0) + 1)
        rest, rest_cpu = loop.total - waited, main.process_cpu - take
        # The shortest step waited for no core.
        least = max(min(figures.gaps(graph.roots[0]), default=0) * NANO * batches, main.cpu - take)
        rest = min(rest, max(rest - main.starved, least))
    else:
        make_cpu = min(sum(map(contention.cpu_time, by_tag(moves).values())), main.cpu)
        take, send_cpu = _TAKE_NS * batches, _SEND_NS * batches
        start = _START_NS * (1 if settings.persistent_workers else passes)
        # Native threads go with the code that computes, and torch gives a worker none.
        share = make_cpu / main.cpu if main.cpu else 0.0
        rest = loop.total - make - main.starved * (1 - share)
        make, rest_cpu = make - main.starved * share, main.process_cpu * (1 - share)
    if make <= 0:
        return None
    # The workers that read nothing from a stream show how many ways it splits.
    reading = len({lane.owner for lane in moves if lane.elements})
    shards = settings.shards or (reading if workers and reading < (settings.workers or 0) else None)
    loader = Loader(
        tag,
        settings,
        frozenset(by_tag(moves)),
        shards if settings.iterable else None,
        batches,
        passes,
        cores,
        make,
        make_cpu,
        max(rest, 0.0),
        max(rest_cpu, 0.0),
        take,
        send_cpu,
        start,
        loop.outside,
    )
    error = (loader.time(settings.workers or 0) - loop.outside) / loop.total
    return loader if 1 / _FITS < error < _FITS or not workers else None
