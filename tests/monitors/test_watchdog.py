import asyncio
import itertools
import multiprocessing
import os
import queue
import signal
import sys
import threading

import pytest

import pipestats as ps
from pipestats.monitors.watchdog import _Watch
from tests.conftest import eventually


@pytest.fixture
def watch(agg):
    """A watchdog with a limit of 10 s that looks when the test says so, and its stalls."""
    stalls = []
    watcher = _Watch(agg, 10, stalls.append)
    watcher.stalls = stalls
    return watcher


def wait_and_look(clock, watch, seconds):
    for _ in range(seconds):
        clock.sleep(1)
        watch.look()


@pytest.mark.parametrize("index", [0, 700])
def test_the_innermost_stage_is_reported_once_and_then_its_recovery(
    agg, clock, watch, caplog, index
):
    reports = []

    def fetch(n):
        if n == index:
            wait_and_look(clock, watch, 30)
            reports.append(ps.report(agg))
        return n

    def outer():
        for n in ps.watch(map(fetch, range(index + 2)), "read", aggregator=agg):
            if n == index:
                wait_and_look(clock, watch, 3)  # it waited, so it isn't stuck itself
            yield n

    list(ps.watch(outer(), "train", aggregator=agg))
    (stall,) = watch.stalls
    assert (stall.tag, stall.worker, stall.index, stall.seconds) == ("read", "main", index, 10)
    assert "in fetch" in stall.stack
    assert caplog.messages == ['pipestats: "read" (main) recovered after about 31.0 s']
    (told,) = reports[0].stalls
    assert (reports[0].verdict, told.tag, told.index, told.seconds) == (
        "stalled",
        "read",
        index,
        30,
    )
    assert not ps.report(agg).stalls


def test_an_interrupted_stall_in_a_dataset_has_its_index_and_is_no_recovery(
    agg, clock, watch, caplog
):
    @ps.stage("decode", aggregator=agg)
    def decode(index):
        if index == 52:
            wait_and_look(clock, watch, 11)
            raise KeyboardInterrupt

    class Images:
        __getitem__ = staticmethod(decode)

    dataset = ps.watch(Images(), "read", aggregator=agg)
    with pytest.raises(KeyboardInterrupt):
        dataset[9], dataset[52]
    watch.look()
    assert [(stall.tag, stall.index) for stall in watch.stalls] == [("decode", 52)]
    assert "gave up" in caplog.text
    assert agg.snapshot()["decode"].self_seconds == 0


def test_what_is_no_stall(agg, clock, watch):
    abandoned = iter(ps.watch(range(5), "abandoned", aggregator=agg))
    next(abandoned)
    with ps.span("epoch", agg):
        for _ in ps.watch(range(2), "slow consumer", aggregator=agg):
            wait_and_look(clock, watch, 15)
    wait_and_look(clock, watch, 15)
    assert not watch.stalls


def test_a_worker_behind_a_full_queue_is_no_stall(agg, clock, watch):
    box = queue.Queue(1)
    box.put(0)
    thread = threading.Thread(target=ps.stage(box.put, "send", aggregator=agg), args=(1,))
    thread.start()
    eventually(lambda: box.not_full._waiters)
    wait_and_look(clock, watch, 15)
    box.get(), thread.join()
    assert not watch.stalls


def test_a_users_own_thread_is_blamed_before_the_first_element(agg, clock, watch):
    box, release = queue.Queue(), threading.Event()
    fetch = ps.stage(release.wait, "fetch", aggregator=agg)
    threads = [
        threading.Thread(target=lambda: box.put(fetch()), name="producer"),
        threading.Thread(target=ps.stage(box.get, "train", aggregator=agg)),
    ]
    [thread.start() for thread in threads]
    eventually(lambda: box.not_empty._waiters and len(agg.snapshot().in_flight) == 2)
    wait_and_look(clock, watch, 15)
    release.set()
    [thread.join() for thread in threads]
    assert [(stall.tag, stall.worker) for stall in watch.stalls] == [("fetch", "producer")]


def test_an_async_source_gives_its_await_chain(agg, clock, watch):
    async def download(never):
        await never.wait()

    async def source(never):
        yield await download(never)

    async def consume(never):
        async for _ in ps.watch(source(never), "source", aggregator=agg):
            pass

    async def main():
        never = asyncio.Event()
        task = asyncio.ensure_future(consume(never))
        await asyncio.sleep(0)
        wait_and_look(clock, watch, 11)
        never.set()
        await task

    asyncio.run(main())
    (stall,) = watch.stalls
    functions = [line.split()[-1] for line in stall.stack.splitlines() if line.startswith("  File")]
    assert functions == ["consume", "source", "download", "wait"]


def stuck_in_a_worker(n):
    if n == 3:
        threading.Event().wait()
    return n


@pytest.mark.skipif(sys.platform != "linux", reason="a worker's stack needs /proc")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_workers_stall_has_its_stack_and_its_death_is_reported(agg, method):
    data = ps.watch(map(stuck_in_a_worker, range(5)), "decode", aggregator=agg)
    worker = multiprocessing.get_context(method).Process(target=list, args=(data,), name="decoder")
    worker.start()
    eventually(lambda: any(call.index == 3 for call in agg.snapshot().in_flight))
    stalls = queue.Queue()
    try:
        with ps.Watchdog(0.1, stalls.put, agg):
            blocked = stalls.get(timeout=30)
            os.kill(worker.pid, signal.SIGKILL)
            dead = stalls.get(timeout=30)
    finally:
        worker.kill(), worker.join()
    assert (blocked.tag, blocked.worker, blocked.index, blocked.dead) == (
        "decode",
        "decoder",
        3,
        False,
    )
    assert "in stuck_in_a_worker" in blocked.stack
    assert (dead.tag, dead.index, dead.dead) == ("decode", 3, True)
    assert stalls.empty()
    assert 'decoder died inside "decode"' in str(ps.report(agg))


def test_as_a_monitor_it_survives_its_callback_and_ends_with_the_run(agg, caplog):
    release = threading.Event()

    def on_stall(stall):
        release.set()
        raise KeyError

    before = threading.active_count()
    with ps.Run([ps.Watchdog(0.05, on_stall)], agg) as run:
        assert list(run.steps(ps.watch(map(release.wait, [30]), "x", aggregator=agg))) == [True]
    assert threading.active_count() <= before
    assert '"x" has been blocked' in caplog.text
    assert run.snapshot().run.events["Watchdog"] == {"stall": 1}


def test_an_idle_worker_and_a_function_around_a_moving_loop_are_no_stalls(agg, clock, watch):
    jobs = queue.Queue()
    idle = threading.Thread(
        target=list, args=(ps.watch(iter(jobs.get, None), "jobs", aggregator=agg),)
    )
    idle.start()
    eventually(lambda: jobs.not_empty._waiters)
    for _ in ps.watch(range(15), "train", aggregator=agg):
        wait_and_look(clock, watch, 1)
    jobs.put(None), idle.join()

    @ps.stage("one epoch", aggregator=agg)
    def train():
        for _ in ps.watch(range(15), "train", aggregator=agg):
            wait_and_look(clock, watch, 1)

    train()
    assert not watch.stalls


def test_a_retry_loop_is_a_stall_where_an_element_is_owed(agg, clock, watch):
    request = ps.stage(lambda: wait_and_look(clock, watch, 1), "request", aggregator=agg)
    load = ps.stage(lambda n: [request() for _ in range(n)], "load", aggregator=agg)
    list(ps.watch(map(load, [0, 15]), "train", aggregator=agg))
    assert [(stall.tag, stall.index) for stall in watch.stalls] == [("load", 1)]


def test_a_function_that_reads_a_stream_stalls_only_when_that_stops(agg, clock, watch):
    rows = ps.watch(iter(lambda: wait_and_look(clock, watch, 1), 0), "rows", aggregator=agg)

    @ps.stage("load", aggregator=agg)
    def load(count):
        list(itertools.islice(rows, count))
        assert not watch.stalls
        wait_and_look(clock, watch, 15)

    list(ps.watch(map(load, [30]), "train", aggregator=agg))
    assert [stall.tag for stall in watch.stalls] == ["load"]


def test_a_put_of_the_users_own_is_no_wait_on_a_queue(agg, clock, watch):
    names = {"wait": lambda: wait_and_look(clock, watch, 11)}
    exec(compile("def put(): wait()", "/job/s3_queue.py", "exec"), names)
    ps.stage(names["put"], "send", aggregator=agg)()
    assert [stall.tag for stall in watch.stalls] == ["send"]


def test_a_step_that_blocks_the_event_loop_stalls_no_source(agg, clock, watch):
    fetch = ps.stage(asyncio.sleep, "fetch", aggregator=agg)

    async def batches():
        for n in range(3):
            yield await fetch(0, n)

    async def main():
        async for _ in ps.watch(batches(), "train", aggregator=agg):
            ahead = asyncio.ensure_future(fetch(0))
            await asyncio.sleep(0)
            assert [call.tag for call in agg.snapshot().in_flight] == ["fetch"]
            looking = threading.Thread(target=wait_and_look, args=(clock, watch, 11))
            looking.start(), looking.join()
            await ahead

    asyncio.run(main())
    assert not watch.stalls


def test_a_plainly_forked_process_shows_its_own_stack(script):
    source = """
        import os, queue, pipestats as ps
        if not os.fork():
            stalls = queue.SimpleQueue()
            def blocked():
                return stalls.get(timeout=60)
            with ps.Run([ps.Watchdog(after=0.05, on_stall=stalls.put)]):
                print(ps.stage(blocked, "wait")().stack, flush=True)
            os._exit(0)
        os.wait()
        """
    assert "in blocked" in script(source).stdout
