"""How far a busy stage inflates other times, by holding the GIL or the cores. In nanoseconds."""

from __future__ import annotations

from typing import NamedTuple

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import by_tag, cpu_share, grouped, steady_busy, steady_self
from pipestats.diagnosis.speed.loop import Loop
from pipestats.stats import Lane, Snapshot
from pipestats.stats.histogram import NANO
from pipestats.stats.settings import Cores

_SWITCH_NS = 5e6  # how long a waking thread waits for the GIL behind a busy one
_ALIKE = 0.3  # Calls that differ by less than this share of that time all waited, or none did.
_CPU_MARGIN = 1.1  # A stage's CPU share comes from samples, and may be this much higher.
_BUSY = 0.2  # A stage that computes for a smaller share of the run slows no other stage.
_COMPETES = 0.4  # A stage that wants more of a core than this competes with other threads.
_CROWDED = 0.5  # Where threads wait this long for each second on a core, no core is free.
ONE_CORE = 0.75, 1.15  # Threads whose CPU shares add up to this take turns on one core.
_AT_ONCE = 2  # Threads queue for the GIL only if more than this many are at work on average,
_STAGES_PART = 0.4  # and their stages are the cause only if they use this part of the CPU time.
_MOST_STARVED = 1.5  # Threads that only wake also wait for a core, so no more than this counts.


def cpu_time(lanes: list[Lane]) -> float:
    return sum(map(steady_self, lanes)) * (cpu_share(lanes) or 0)


def outside_cpu(graph: Graph, outermost: list[Lane], span: float) -> float:
    """The CPU time that a thread surely spent in no stage."""
    sampled = sum(lane.thread_ns for lane in outermost)
    cpu = span * sum(lane.thread_cpu_ns for lane in outermost) / sampled if sampled else 0.0
    for lanes in by_tag(graph.chain(outermost)).values():
        share = cpu_share(lanes)
        cpu -= sum(map(steady_self, lanes)) * (1 if share is None else min(_CPU_MARGIN * share, 1))
    return min(max(cpu, 0.0), max(span - sum(map(steady_busy, outermost)), 0.0))


class Usage(NamedTuple):
    """Shares of a thread's time. For several threads, they are the mean."""

    cpu: float
    process_cpu: float  # The other threads of its process are included.
    starved: float  # It was ready to run, and had no core.

    def of(self, time: float) -> Usage:
        return Usage(*(share * time for share in self))


def usage(graph: Graph, lanes: list[Lane]) -> Usage:
    """The usage of these lanes' threads, inside and outside of stages."""
    workers = {lane.owner for lane in lanes}
    threads = [lane for lane in graph.lanes if lane.owner in workers]
    names = "thread_ns", "thread_cpu_ns", "process_cpu_ns", "thread_starved_ns"
    whole, cpu, process_cpu, starved = (sum(getattr(a, name) for a in threads) for name in names)
    return Usage(*(time / (whole or 1) for time in (cpu, max(process_cpu, cpu), starved)))


def _starvation(graph: Graph, lanes: list[Lane]) -> tuple[float, float]:
    """These lanes' threads' wait for a core, against their whole time and their CPU time."""
    cpu, _, starved = usage(graph, lanes)
    return (starved, starved / cpu) if cpu else (0.0, 0.0)


def _processes(graph: Graph) -> list[Usage]:
    """The usage of each process that works for the loop."""
    workers = [worker for pool in graph.pools if pool.consumer for worker in pool.workers]
    lanes = [*graph.roots, *(lane for worker in workers for lane in worker)]
    return [usage(graph, own) for own in grouped(lanes, lambda a: a.owner.process).values()]


def taking_turns(graph: Graph, lanes: list[Lane]) -> list[Lane]:
    """Of these lanes, those of the processes that the GIL limits."""
    found = []
    for own in grouped(lanes, lambda lane: lane.owner.process).values():
        extent, threads = figures.extent(own) * NANO, len({lane.owner for lane in own})
        busy = sum(steady_self(lane) for lane in own if not graph.pools_behind(lane.tag))
        _, cpu, starved = usage(graph, own)
        wanted = cpu + min(starved * threads, _MOST_STARVED * cpu)
        in_stages = sum(map(cpu_time, by_tag(own).values())) > _STAGES_PART * cpu * extent
        if in_stages and busy > _AT_ONCE * extent and wanted >= ONE_CORE[0] and cpu <= ONE_CORE[1]:
            found += own
    return found


def busy_cores(graph: Graph) -> float:
    return sum(one.process_cpu for one in _processes(graph))


def cores(snapshot: Snapshot, graph: Graph) -> float:
    """The cores that the loop and its workers can get, beside other programs. 0 is unknown."""
    allowed, processes = snapshot.program.section(Cores).count, _processes(graph)
    busy, starved = busy_cores(graph), sum(one.starved for one in processes)
    # Threads that together want less than one core only wake late, and more of them would get more.
    is_crowded = starved > _CROWDED * max(busy, 1) and busy + starved >= 1
    return min(allowed, busy) if is_crowded else allowed


def starved_share(graph: Graph, lanes: list[Lane]) -> float:
    """The part of a stage's self time spent waiting for a core, taken to go with its CPU time."""
    cpu = cpu_share(lanes) or 0
    return min(cpu * _starvation(graph, lanes)[1], 1 - cpu)


class Relief:
    """What other times could shrink to once the `rivals`, one stage's lanes, take none."""

    def __init__(self, graph: Graph, rivals: list[Lane], loop: Loop) -> None:
        self._graph, self._rivals, self._loop = graph, rivals, loop
        busy = cpu_time(rivals) > _BUSY * loop.steady / loop.threads
        wanted = (cpu_share(rivals) or 0) + starved_share(graph, rivals)
        self._holds_gil = busy and wanted * figures.threads(rivals) > _COMPETES
        self._takes_cores = busy and wanted > _COMPETES

    def least_work(self) -> float:
        """The loop's own work."""
        graph, loop = self._graph, self._loop
        cpu = min(outside_cpu(graph, graph.inputs, loop.steady), loop.work)
        return self.least(graph.roots, loop.work, cpu, figures.gaps(graph.roots[0]), loop.steady)

    def least(
        self, lanes: list[Lane], wall: float, cpu: float, times: figures.Intervals, span: float
    ) -> float:
        """`wall` is part of the `span` of these lanes' threads, and `cpu` is part of `wall`.

        `times` are recent lengths of its calls, the shortest of which waited for the GIL once at
        most.
        """
        beside = [rival for rival in self._rivals if rival.owner != lanes[0].owner]
        least, mean = wall, float(times.mean()) * NANO if len(times) else 0.0
        shortest = max(float(times.min()) * NANO, 0.0) if len(times) else 0.0
        if beside and self._takes_cores:
            of_whole, of_cpu = _starvation(self._graph, lanes)
            # A call that sleeps may wait for a core as it wakes, but the shortest one didn't.
            likely = min(wall - cpu * of_cpu, wall * shortest / mean if mean > 0 else wall)
            least = max(likely, wall - span * of_whole)
        same_process = lanes[0].owner.process in figures.processes(beside)
        if self._holds_gil and len(times) and same_process:
            # Where some calls are much quicker than others, those didn't wait at all.
            all_waited = shortest > _SWITCH_NS and mean - shortest < _ALIKE * _SWITCH_NS
            alone = shortest - _SWITCH_NS if all_waited else shortest
            least = min(least, wall * alone / mean if mean > 0 else 0.0)
        return max(min(cpu, wall), least)
