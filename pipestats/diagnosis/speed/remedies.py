"""What to do about a slow stage. Advice is left out where it could not help."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import by_tag
from pipestats.diagnosis.speed import contention
from pipestats.diagnosis.speed.blame import Blame
from pipestats.diagnosis.speed.gain import NO_GAIN
from pipestats.diagnosis.speed.loop import Loop, edges
from pipestats.diagnosis.speed.workers import IN_MAIN, Loader
from pipestats.stats import Kind, Lane, Snapshot, text
from pipestats.stats.description import Description
from pipestats.stats.settings import Cores, LoaderSettings, Tuning
from pipestats.stats.text import percent, printable, quoted

_MOSTLY = 0.5  # Above this share, a sentence may say that time goes mostly to something.
_STARVED = 0.25  # A stage is short of cores if it waits for one this share of its time,
_WANTS_CPU = 0.6  # and that wait and its CPU time add up to this share.
_CPU_BOUND, _WAITING = 0.7, 0.3  # Between these CPU shares, the cause isn't clear.
_FULL = 0.8  # Cores that are busy for this share of the time leave no room for another worker.
_COSTLY_STARTUP = 0.1  # Start-up that takes this share of the time is worth a remedy.
_MEANWHILE = 0.1  # Work and waits go on at once if they share this much of the shorter one.

_MORE_WORKERS = re.compile(
    r": (?:add workers|move it to worker processes)(, or )?| or workers(?=\.$)"
    r"|^For .*, try num_workers=.*|^If the stream can be split.*"
)


def without_workers(sentence: str) -> str:
    """The sentence without its advice to use more workers."""
    return _MORE_WORKERS.sub(lambda found: ": " if found[1] else "", sentence)


def settings(
    snapshot: Snapshot, graph: Graph, loop: Loop, loader: Loader | None, most: float
) -> Iterator[str]:
    """Advice on workers and start-up. `most` is the gain with no input, which bounds any other."""
    count = None
    if loader and (best := loader.best()) and best[1] <= most * NO_GAIN:
        count, gain = best
        more = count > max(loader.settings.workers or 0, 1)
        waits = more and loader.make_cpu < _MOSTLY * loader.make
        condition = ", if what they wait for can serve that many" if waits else ""
        speed = f"about {gain:,.1f}x as fast{condition}"
        if loader.crowds_out_threads(count):
            speed = "time it, since it may be slower if it takes cores from the loop's own threads"
        yield f"For {quoted(loader.tag)}, try num_workers={count}: {speed}."
    yield from startup(snapshot, graph, loop, advises_no_workers=count == 0)


def of(snapshot: Snapshot, blame: Blame, tag: str, loader: Loader | None) -> Iterator[str]:
    graph, stages = blame.graph, by_tag(blame.graph.lanes)
    lanes, instrumented = stages[tag], f"{tag}/collate" in stages
    is_loader, pools = lanes[0].kind == Kind.LOADER, graph.pools_behind(tag)
    if instead := snapshot[tag].section(Tuning).instead:
        yield printable(instead)
        return
    if blame.unwrapped[tag] > blame.shares[tag] * _MOSTLY:
        busy = max(map(blame.utilization, blame.saturated[tag].workers))
        suspect = "collate_fn" if is_loader else "the code around those stages"
        rest = f"unwrapped code or the hand-over: wrap {suspect} with stage()"
        yield (
            f"The workers behind {quoted(tag)} spend only {percent(busy)} of their time in stages. "
            f"The rest is {'the hand-over, or a wait for a free core' if instrumented else rest}."
        )
        return
    if is_loader and pools:
        yield (
            f"The time in {quoted(tag)} goes into taking batches over from the workers. Let each "
            "batch hold a few large tensors, rather than many small ones or Python objects."
        )
        return
    yield from _cpu(snapshot, blame, lanes, loader)
    if lanes[0].kind == Kind.CALL and any(lane.tag == tag for lane in graph.inputs[1:]):
        yield "It counts as input. If it is the loop's own work, time it with span() instead."
    if is_loader and instrumented:
        yield "This time is the DataLoader's own, for each batch and index: try larger batches."
    elif is_loader:
        yield "This time is in unwrapped code. To look inside, use instrument() or pipestats run."
    elif lanes[0].kind == Kind.PREFETCH and not pools:
        yield f"This is a wait for what {quoted(tag)} reads: wrap that with watch() to look inside."
    for pool in graph.pools:
        if not pool.consumer and _works_during(pool.outermost, lanes):
            beside = pool.outermost[0].tag
            if beside != tag and max(map(blame.utilization, pool.workers)) > _MOSTLY:
                yield (
                    f"{quoted(beside)} is busy meanwhile, but doesn't seem to feed it. If it does, "
                    "wrap the reading end of their queue."
                )


def _works_during(workers: list[Lane], lanes: list[Lane]) -> bool:
    """Whether they work during the stage's calls, unlike a span in an async loop's body."""
    work, waits = figures.at_work(workers), figures.at_work(lanes)
    return figures.common(work, waits) > _MEANWHILE * min(map(figures.length, (work, waits)))


def _cpu(
    snapshot: Snapshot, blame: Blame, lanes: list[Lane], loader: Loader | None
) -> Iterator[str]:
    graph, tag, name = blame.graph, lanes[0].tag, quoted(lanes[0].tag)
    cpu, place = figures.cpu_share(lanes), printable(figures.where(lanes))
    threads, starved = figures.threads(lanes), contention.starved_share(graph, lanes)
    tuning = snapshot[tag].section(Tuning)
    if lanes[0].task:
        yield f"{name} is awaited: run more of its calls at once, or make each quicker."
        return
    if cpu is None or (graph.pools_behind(tag) and cpu < _MOSTLY):
        return
    cores = contention.cores(snapshot, graph)
    full = bool(cores) and contention.busy_cores(graph) >= _FULL * cores
    one_core = contention.ONE_CORE[0] <= cpu * threads <= contention.ONE_CORE[1]
    if threads > 1 and (one_core or tag in blame.under_gil) and not full:
        yield f"The {place} of {name} share one core's time, as under the GIL: use processes."
        yield from filter(None, [printable(tuning.computing)])
        return
    if starved >= _STARVED and cpu + starved >= _WANTS_CPU:
        yield (
            f"{name} is CPU-bound, and waits for a free core {percent(starved)} of its time, so "
            "more workers won't help. Make it cheaper, or give the job more cores."
        )
        return
    in_loop = any(lane.owner == root.owner for lane in lanes for root in graph.roots)
    if cpu >= _CPU_BOUND:
        more = "move it to worker processes" if in_loop or threads > 1 else "add workers"
        evidence, cure = f"{name} is CPU-bound in {place} ({percent(cpu)} CPU)", "make it cheaper"
        general = f"{more}, or {cure}"
    elif cpu <= _WAITING:
        evidence, cure = f"{name} mostly waits ({percent(cpu)} CPU), as for I/O or a lock", ""
        general = "overlap it with prefetch() or workers" if in_loop else "add workers"
    else:
        evidence = f"{name} is on the CPU {percent(cpu)} of its time"
        cure = general = "it also waits for I/O, or competes for the GIL or for cores"
    # Other programs don't keep a stage that hardly needs a core from gaining by more workers.
    full &= cpu + starved > _WAITING or cores >= _FULL * snapshot.program.section(Cores).count
    reason = _why_no_workers(snapshot, graph, tag, loader, cores if full else 0)
    cure = cure if reason or (loader and tag in loader.movable) else general
    yield f"{evidence}: {cure}." if cure else f"{evidence}."
    setting = tuning.waiting if cpu <= _WAITING else tuning.computing if cpu >= _CPU_BOUND else ""
    yield from filter(None, [reason or (cure == general and printable(setting))])


def _why_no_workers(
    snapshot: Snapshot, graph: Graph, tag: str, loader: Loader | None, full_cores: float
) -> str | None:
    if by_tag(graph.lanes)[tag][0].kind in IN_MAIN:
        return "It runs in the loop's own process, so workers won't help."
    best = loader.best() if loader else None
    if loader and best and best[0] > (loader.settings.workers or 0):
        return None
    allowed = snapshot.program.section(Cores).count
    its = f"its {allowed:g} core{'s' * (allowed != 1)}"
    if 0 < full_cores < _FULL * allowed:
        return (
            f"Other programs leave the job {full_cores:.1f} of {its}, so more workers won't help."
        )
    if full_cores:
        return f"The job keeps {its} busy, so more workers won't help."
    given = loader.settings if loader else snapshot[graph.roots[0].tag].section(LoaderSettings)
    shards = loader.shards if loader else given.shards
    if given.iterable and shards and shards <= (given.workers or 0):
        return f"The stream has only {text.plural(shards, 'shard')}, so more workers won't help."
    if given.iterable and not shards:
        return "If the stream can be split among more workers, they may help."
    return None


def startup(
    snapshot: Snapshot, graph: Graph, loop: Loop, advises_no_workers: bool = False
) -> Iterator[str]:
    least = _COSTLY_STARTUP * loop.total
    if loop.passes <= loop.threads or loop.overhead <= least:
        return
    if loop.steps < loop.passes:
        yield "Each pass gives about one element: make the iterator once, outside the loop."
        return
    # A pass's first element would take as long as any other, even with nothing to start.
    if (extra := loop.overhead - loop.passes * loop.wait / loop.steps) <= least:
        return
    share = f"{percent(extra / loop.total)} of the time"
    if loop.outside > loop.total:
        share += f" in this loop ({percent(extra / loop.whole)} of the whole run)"
    paid = f"Start-up is paid each epoch, and takes {share}"
    known = {a.tag: snapshot[a.tag].section(LoaderSettings) for a in graph.chain(graph.inputs)}
    restarting = [tag for tag, one in known.items() if one.workers and not one.persistent_workers]
    times = edges(graph, graph.inputs).add(loop.filling, -1)
    if restarting and sum(times[tag] for tag in restarting) > least / 2:
        # A loader without workers refuses that setting.
        condition = "if you keep the workers, " if advises_no_workers else ""
        yield f"{paid}: {condition}try persistent_workers=True."
    elif any(one.workers for one in known.values()) or _is_a_librarys(snapshot, times.largest):
        yield f"{paid}, mostly in {quoted(times.largest)}."
    else:
        yield f"{paid}: do that work once, outside __iter__."


def _is_a_librarys(snapshot: Snapshot, tag: str) -> bool:
    """Whether an adapter has made the stage of a library's reader, with no `__iter__` to change."""
    stage = snapshot[tag]
    return Description.name in stage.sections and LoaderSettings.name not in stage.sections
