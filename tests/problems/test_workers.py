"""`idle-workers`, `memory` and `threads`, in real workers and in planted readings."""

import mmap
import multiprocessing
import os
import time

import numpy as np
import pytest

import pipestats as ps
from pipestats.integrations.torch import instrument
from pipestats.stats import StageStats
from pipestats.stats.resources import Life, Reading, Resources
from pipestats.stats.settings import Cores

MB = 1 << 20
linux = pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="it needs Linux")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def found(snapshot):
    saved = ps.Snapshot.from_json(snapshot.to_json())
    return [(one.kind, one.tag, one.count) for one in ps.report(saved).problems]


def stream(*lengths):
    data = pytest.importorskip("torch.utils.data")

    class Shards(data.IterableDataset):
        def __iter__(self):
            number = data.get_worker_info().id
            return iter(range(100 * number, 100 * number + lengths[number]))

    return Shards()


def loader(dataset, workers):
    data = pytest.importorskip("torch.utils.data")
    return data.DataLoader(dataset, 2, num_workers=workers, multiprocessing_context="fork")


@pytest.mark.parametrize(("lengths", "idle"), [((20, 0, 0), 2), ((20, 1), 0), ((4, 0), 0)])
def test_workers_without_a_shard_are_idle(agg, watch, lengths, idle):
    list(instrument(loader(stream(*lengths), len(lengths)), "t", aggregator=agg))
    list(watch(loader(watch(stream(*lengths), "read"), len(lengths))))
    assert found(agg.snapshot()) == [("idle-workers", tag, idle) for tag in "ts" if idle]


def in_workers(agg, work, calls, workers=1):
    """Each worker stays until all have worked, since a lone one shares less."""
    fork, stage = multiprocessing.get_context("fork"), ps.stage(work, "s", aggregator=agg)
    together = fork.Barrier(workers)

    def run():
        for number in range(calls):
            stage(number)
        together.wait(60)

    processes = [fork.Process(target=run) for _ in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return agg.snapshot()


@pytest.fixture
def small(monkeypatch, clock):
    """Readings cost no time, and few megabytes count."""
    monkeypatch.setattr("pipestats.wrap.resources.cpu_now", lambda: 0.0)
    monkeypatch.setattr("pipestats.diagnosis.problems.memory._LEAST_BYTES", 16 * MB)
    monkeypatch.setattr("pipestats.diagnosis.problems.memory._LEAST_SHARE", 0)


def fresh(size):
    """Memory that no allocator has at hand from earlier tests."""
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    np.frombuffer(block, np.uint8)[:] = 1
    return block


@linux
@pytest.mark.parametrize("limit", [None, 120])
def test_a_leak_is_named_and_a_full_cache_is_not(agg, clock, small, limit):
    kept = []

    def work(number):
        clock.sleep(0.25)
        kept.extend([fresh(MB // 4)] if limit is None or number < limit else [])

    snapshot = in_workers(agg, work, 300)
    assert found(snapshot) == ([] if limit else [("memory", "s", 1)])
    (life,) = snapshot["s"].section(Resources).lives
    assert len(life.readings) <= 24 and life.end - life.start > 60


@linux
def test_a_loaders_workers_are_read_after_batches(agg, clock, small):
    class Leaking(list):
        def __getitem__(self, index):
            clock.sleep(0.1)
            self.append(fresh(MB // 2))
            return index

    list(instrument(loader(Leaking(range(120)), 1), "t", aggregator=agg))
    (problem,) = ps.report(agg).problems
    assert (problem.kind, problem.tag, problem.worker) == ("memory", "t/fetch", "worker 0")
    assert float(problem.message.partition(" at ")[2].split()[0]) == pytest.approx(5, rel=0.2)


@linux
@pytest.mark.parametrize("hold", [list, np.array])
def test_workers_that_copy_a_list_by_reading_it(agg, clock, small, hold):
    names = hold([b"%0400d" % number for number in range(200_000)])

    def work(number):
        clock.sleep(0.25)
        return sum(map(len, names[1000 * number : 1000 * (number + 1)]))

    problems = ps.report(in_workers(agg, work, 200, workers=2)).problems
    assert ["list or dict" in one.message for one in problems] == [True] * (hold is list)


@linux
def test_the_main_process_is_not_read(agg, clock, watch):
    list(watch(clock.paced(0.25, range(100))))
    assert not agg.snapshot()["s"].section(Resources).lives


@linux
def test_a_real_pools_time_is_told_from_pythons(agg, clock, small):
    threadpoolctl = pytest.importorskip("threadpoolctl")
    matrix = np.ones((300, 300))
    if not os.path.exists("/proc/self/schedstat") or not threadpoolctl.threadpool_info():
        pytest.skip("it needs the scheduler's statistics, and a BLAS with a pool")

    def work(number):
        clock.sleep(0.25)
        if number == 1:
            threadpoolctl.threadpool_limits(3)
        if number % 20 == 10:
            matrix @ matrix
            time.sleep(0.01)

    (life,) = in_workers(agg, work, 60)["s"].section(Resources).lives
    first, last = life.readings[0], life.readings[-1]
    assert last.native_threads >= 2 and last.native_seconds > first.native_seconds
    assert last.python_seconds > first.python_seconds


def planted(*lives, cores=2):
    stage = StageStats(sections={Resources.name: Resources(lives)})
    return ps.Snapshot({"s": stage}, program=StageStats(sections={Cores.name: Cores(cores)}))


def life(worker=0, start=0, seconds=20, python=1, native=0, **megabytes):
    """Each of `megabytes` goes from the share of the life that has passed to a size."""

    def reading(passed):
        sizes = [megabytes.get(name, lambda _: 0)(passed) for name in ("own", "shared", "free")]
        sizes[0] += 1000
        times = python * passed * seconds, native * passed * seconds
        return Reading(start + passed * seconds, *(int(MB * n) for n in sizes), *times, 3)

    return Life(f"worker {worker}", tuple(reading(step / 20) for step in range(21)))


def leak(passed):
    return 1000 * passed


def copy(passed):
    return 900 * 0.001**passed


PLANTED = {
    "a leak": ("memory", [life(own=leak)]),
    "a leak under garbage": ("memory", [life(own=lambda x: leak(x) + 300 * (x * 5 % 1))]),
    "copying that has ended": ("memory", [life(n, shared=copy) for n in (0, 1)]),
    "a short run": (None, [life(own=leak, seconds=2)]),
    "warm-up": (None, [life(own=lambda x: min(leak(x), 400))]),
    "levelling off": (None, [life(own=lambda x: 2000 - 2 * copy(x))]),
    "a fragmented heap": (None, [life(own=leak, free=leak)]),
    "garbage": (None, [life(own=lambda x: 3000 * (x * 2.9 % 1))]),
    "one jump": (None, [life(own=lambda x: 900 * (x > 0.5))]),
    "little beside what it had": (None, [life(own=lambda x: 200 * x)]),
    "the parent's writes": (None, [life(shared=copy)]),
    "a full collection": (None, [life(n, shared=lambda x: 200 * (x < 0.5)) for n in (0, 1)]),
    "busy pools": ("threads", [life(n, native=3) for n in (0, 1)]),
    "pools that fit": (None, [life(native=1)]),
    "idle pools": (None, [life(n, native=0.01) for n in range(8)]),
    "pools in turn": (None, [life(n, start=30 * n, native=1) for n in range(3)]),
    "new pools": (None, [life(n, seconds=0.3, native=3) for n in (0, 1)]),
}


@pytest.mark.parametrize("name", PLANTED)
def test_planted_lives(name):
    kind, lives = PLANTED[name]
    assert found(planted(*lives)) == ([(kind, "s", len(lives))] if kind else [])


def test_each_hosts_pools_have_their_own_cores():
    host = planted(life(native=1))
    assert not found(ps.Snapshot.merged([host.on_host(name) for name in "abc"]))


def test_only_the_latest_epochs_lives_are_kept():
    merged = Resources.merged([Resources((life(start=30 * n),)) for n in (0, 1, 2, 2)])
    assert [one.start for one in merged.lives] == [60, 30]
