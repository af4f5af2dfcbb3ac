"""Faults at a given size. Each asserts that the consumer got its elements and the totals are exact.

benchmarks/soak.py runs them at full size, and the tests at a small one.
"""

import contextlib
import gc
import itertools
import json
import math
import mmap
import multiprocessing
import os
import queue
import random
import signal
import threading
import time

import pipestats as ps
from pipestats.stats.absences import Absences
from pipestats.store.assembly import assemble
from pipestats.store.layout import DamagedError
from pipestats.store.parse import Parser

fork = multiprocessing.get_context("fork")
ELEMENT = b"1234567"


def drain(iterable):
    return sum(1 for _ in iterable)


def checked(agg, tag="x"):
    """The stage's element count, once its count, sum and buckets are seen to agree."""
    stage = agg.snapshot()[tag]
    sizes = stage.size_bytes.check()
    assert stage.latency_seconds.check().count == sizes.count == stage.rows
    assert sizes.sum == len(ELEMENT) * sizes.count
    return stage.elements


@contextlib.contextmanager
def polling(agg):
    """Read on another thread throughout; counters must never fall."""
    done, errors = threading.Event(), []

    def poll():
        try:
            before = agg.snapshot()
            while not done.is_set():
                checked(agg)
                now = agg.snapshot()
                now - before  # raises if any counter fell
                before = now
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not errors, errors


def kills(count, seed=0):
    """SIGKILL writers at random moments. At most the one element not yet handed on is extra."""
    agg, rng = ps.InMemoryAggregator(), random.Random(seed)
    data = ps.watch(itertools.repeat(ELEMENT), "x", aggregator=agg)
    received = memoryview(mmap.mmap(-1, 8)).cast("q")
    with polling(agg):
        for _ in range(count):
            before, received[0] = checked(agg), 0
            if not (pid := os.fork()):
                try:
                    for received[0], _ in enumerate(data, 1):
                        pass
                finally:
                    os._exit(1)
            if rng.random() < 0.8:  # the others die while they set up
                while not received[0]:
                    time.sleep(0.0002)
            time.sleep(rng.random() * 0.005)
            os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL
            assert 0 <= checked(agg) - before - received[0] <= 1
    return agg


def threads_at_once(count):
    """Sixteen threads on one tag, and on one iterator."""
    agg, totals = ps.InMemoryAggregator(), []
    shared = ps.watch(iter([ELEMENT] * (16 * count)), "x", aggregator=agg)
    own = ps.watch([ELEMENT] * count, "x", aggregator=agg)
    threads = [
        threading.Thread(target=lambda: totals.append(drain(shared) + drain(own)))
        for _ in range(16)
    ]
    with polling(agg):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert checked(agg) == sum(totals) == 32 * count
    return agg


def crowded_threads(count, each, stages=20):
    """`count` threads, all alive at once, put `each` elements through every stage."""
    agg, all_done = ps.InMemoryAggregator(), threading.Barrier(count)
    steps = [ps.stage(lambda: ELEMENT, f"s{n}", aggregator=agg) for n in range(stages)]

    def work():
        for _ in range(each):
            for step in steps:
                step()
        all_done.wait()

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [stage.elements for stage in agg.snapshot().values()] == [count * each] * stages
    return agg


def _in_turn(make, count):
    agg = ps.InMemoryAggregator()
    data = ps.watch([ELEMENT] * 10, "x", aggregator=agg)
    for _ in range(count // 2):
        pair = [make(target=drain, args=(data,)) for _ in range(2)]
        for one in pair:
            one.start()
        for one in pair:
            one.join()
    assert checked(agg) == 10 * count
    return agg


def short_threads(count):
    return _in_turn(threading.Thread, count)


def short_workers(count):
    return _in_turn(fork.Process, count)


def short_iterators(count):
    agg = ps.InMemoryAggregator()
    assert (
        sum(drain(ps.watch([ELEMENT] * 3, "x", aggregator=agg)) for _ in range(count)) == 3 * count
    )
    assert checked(agg) == 3 * count
    return agg


def dying_consumers(count):
    """A thread, a pool's job and a task take turns to die on one queue, and each is named."""
    import asyncio  # These would add to the other loads' memory.
    from concurrent.futures import ThreadPoolExecutor
    from unittest import mock

    agg, inbox = ps.InMemoryAggregator(), queue.Queue()

    def watch(source):
        return ps.watch(source, "x", aggregator=agg, backlog=inbox.qsize)

    def consume():
        for _ in watch(iter(inbox.get, None)):
            1 / inbox.qsize()

    async def messages():
        while True:
            yield inbox.get()

    async def consume_awaited():
        async for _ in watch(messages()):
            1 / inbox.qsize()

    async def as_task():
        await asyncio.gather(consume_awaited(), return_exceptions=True)

    def as_thread():
        (thread := threading.Thread(target=consume)).start()
        thread.join()

    def deaths():
        snapshot = agg.snapshot()
        return [one.error for one in snapshot["x"].section(Absences).current(snapshot.end)]

    with ThreadPoolExecutor(1) as pool, mock.patch("threading.excepthook", lambda _: None):
        ways = as_thread, lambda: pool.submit(consume).exception(), lambda: asyncio.run(as_task())
        for number in range(count):
            for _ in range(10):
                inbox.put(ELEMENT)
            ways[number % 3]()
            if number % 10 == 0:
                deadline = time.monotonic() + 30
                while not (found := deaths()):
                    assert time.monotonic() < deadline, f"death {number} was never seen"
                assert len(found) == 1 and found[0].startswith("ZeroDivisionError"), found
    assert checked(agg) == 10 * count
    return agg


def elements(count):
    agg = ps.InMemoryAggregator()
    assert drain(ps.watch(itertools.repeat(ELEMENT, count), "x", aggregator=agg)) == count
    assert checked(agg) == count
    return agg


def forks_while_reading(count):
    """Fork during snapshots and scrapes; each child writes and reads."""
    from prometheus_client import CollectorRegistry, generate_latest

    registry, done = CollectorRegistry(), threading.Event()
    agg = ps.PrometheusAggregator(registry)
    data = ps.watch([ELEMENT] * 10, "x", aggregator=agg)

    def scrape():
        while not done.is_set():
            generate_latest(registry)

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        with polling(agg):
            for _ in range(count):
                child = fork.Process(target=lambda: drain(data) + checked(agg), daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0
    finally:
        done.set()
        scraper.join()
    assert checked(agg) == 10 * count
    return agg


@contextlib.contextmanager
def _alarms(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupts(count, seed=0):
    """KeyboardInterrupt at random moments, in every kind of wrapper."""
    agg, rng = ps.InMemoryAggregator(), random.Random(seed)
    same = ps.stage(lambda x: x, "same", aggregator=agg, on_nonfinite="count")
    items = ps.watch([ELEMENT], "items", aggregator=agg)
    source = ps.watch(itertools.repeat(0), "source", aggregator=agg)
    data = ps.watch(map(same, map(items.__getitem__, source)), "x", aggregator=agg)
    received = 0
    with _alarms(signal.default_int_handler):
        for _ in range(count):
            try:
                # Python drops an interrupt that lands in a finalizer, so another one follows.
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3), 2)
                for element in data:
                    received += element is ELEMENT
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert not agg.snapshot().in_flight
            assert 0 <= checked(agg) - received <= 1
            received = checked(agg)
    assert agg.snapshot().feeds == {("source", "x"), ("items", "x"), ("same", "x")}
    return agg


def reentrant_snapshots(count, seed=0):
    """Snapshots from a signal handler and from finalizers, in the middle of recording."""
    agg, rng, seen = ps.InMemoryAggregator(), random.Random(seed), []

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            seen.append(checked(agg))

    def handler(*_):
        seen.append(checked(agg))
        Garbage()
        if len(seen) < count:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 5e-4))

    data, received = ps.watch([ELEMENT] * 500, "x", aggregator=agg), 0
    with _alarms(handler):
        handler()
        while len(seen) < count:
            received += drain(data)
    gc.collect()
    assert checked(agg) == received >= max(seen)
    return agg


def fuzzed_files(count, seed=0):
    """Damaged store files are refused, or give a snapshot that can be used."""
    agg, rng, refused = ps.InMemoryAggregator(), random.Random(seed), 0
    options = {"aggregator": agg, "on_nonfinite": "count", "by": type}
    with ps.Run([], agg) as run, ps.span("open", agg):
        for _ in run.steps(ps.watch([1.0, float("nan")] * 20, "x", **options)):
            run.log(loss=1.0)
        drain(ps.watch(range(300), "y", aggregator=agg))
        good = agg._store.file().copy()
    used = [at for at in range(0, len(good), 8) if any(good[at : at + 8])]
    for _ in range(count):
        data = bytearray(good)
        for _ in range(rng.choice((1, 1, 4))):
            at = max(
                rng.choice(used[: rng.choice((60, 400, len(used)))]) + rng.randrange(-8, 16), 0
            )
            data[at : at + 4] = rng.choice((rng.randbytes(4), b"\xff" * 4, bytes(4)))
        try:
            cut = rng.choice((len(data), len(data), rng.randrange(len(data))))
            snapshot = assemble([Parser("file").parse(bytes(data[:cut]), False, None)], None)
        except DamagedError:
            refused += 1
            continue
        assert str(ps.report(ps.Snapshot.from_json(snapshot.to_json())))
    assert 0 < refused < count
    return agg


def fuzzed_json(count, seed=0):
    """Damaged snapshot JSON is refused with a ValueError, or gives a snapshot that can be used."""
    agg, rng, refused = ps.InMemoryAggregator(), random.Random(seed), 0
    options = {"aggregator": agg, "on_nonfinite": "count", "by": type}
    source = ps.prefetch(
        ps.watch([1.0, float("nan")] * 3, "read", **options), "queue", aggregator=agg
    )
    with ps.Run([], agg) as run, ps.span("open", agg):
        for _ in run.steps(ps.watch(iter(source), "x", aggregator=agg)):
            run.log(loss=1.0)
        good = agg.snapshot().to_json()
    for _ in range(count):
        try:
            snapshot = ps.Snapshot.from_json(_mutated(good, rng))
        except ValueError as error:
            assert "snapshot" in str(error)
            refused += 1
            continue
        report = ps.report(snapshot + snapshot)
        assert "\x1b" not in f"{snapshot}{report}"
        assert report.to_json() and report.to_trace() and report.to_html()
    assert 0 < refused < count
    return agg


def _mutated(text, rng):
    """The JSON with one value, anywhere in it, replaced or removed."""
    node = body = json.loads(text)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.95):
            break
        node = node[key]
    node[key] = rng.choice(
        [None, -1, 0, 1, 2**63, 10**40, 1e57, 1e308, math.nan, "", "\x1b", "x", [], {}]
    )
    if rng.random() < 0.1:
        del node[key]
    return json.dumps(body)
