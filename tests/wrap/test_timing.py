"""Latency and self time, on a clock that only the stages move."""

import asyncio
import gc
import threading

import pytest

import pipestats as ps

pytestmark = pytest.mark.usefixtures("either_path")

# Slow stages take the general path, and brief ones the hot path.
both_paths = pytest.mark.parametrize(("unit", "count"), [(0.01, 5), (1e-6, 600)])


def times(agg):
    return {
        tag: pytest.approx((stage.latency_seconds.sum, stage.self_seconds), rel=1e-3, abs=1e-8)
        for tag, stage in agg.snapshot().items()
    }


@both_paths
def test_self_time_leaves_out_upstream_and_consumer(agg, clock, unit, count):
    read = ps.watch(clock.paced(3 * unit, range(count)), "read", aggregator=agg)
    parse = ps.stage(lambda x: clock.sleep(2 * unit) or x, "parse", aggregator=agg)
    for _ in ps.watch(clock.paced(unit, map(parse, read)), "out", aggregator=agg):
        clock.sleep(7 * unit)
    total = unit * count
    assert times(agg) == {
        "read": (3 * total, 3 * total),
        "parse": (2 * total, 2 * total),
        "out": (6 * total, total),
    }
    assert agg.snapshot().feeds == {("read", "out"), ("parse", "out")}
    assert agg.snapshot()["out"].lanes[0].gap_ns == pytest.approx(7e9 * total, rel=1e-3)


def test_measuring_counts_in_no_stage(agg, clock):
    inner = ps.watch(range(4), "inner", aggregator=agg, size=lambda _: clock.sleep(1) or 0)
    list(ps.watch(clock.paced(0.5, inner), "outer", aggregator=agg))
    assert times(agg) == {"inner": (0, 0), "outer": (6, 2)}
    assert ps.report(agg).measuring_seconds == pytest.approx(4)


def test_an_eager_source_shows_in_its_first_element(agg, clock):
    class Eager:
        def __iter__(self):
            clock.sleep(5)
            return iter([1, 2, 3])

    iterator = iter(ps.watch(Eager(), "x", aggregator=agg))
    clock.sleep(100)
    list(iterator)
    assert times(agg) == {"x": (5, 5)}
    assert ps.report(agg).startup_seconds == pytest.approx(5)


def test_the_end_of_a_stream_is_no_sample_and_not_the_callers_time(agg, clock):
    def slow_end():
        yield 1
        clock.sleep(3)

    list(ps.watch((x for x in ps.watch(slow_end(), "in", aggregator=agg)), "out", aggregator=agg))
    assert times(agg) == {"in": (0, 3), "out": (0, 0)}


@both_paths
def test_recursion_counts_each_moment_once(agg, clock, unit, count):
    @ps.stage("tree", aggregator=agg)
    def descend(depth):
        clock.sleep(unit)
        return descend(depth - 1) if depth else n == count - 1 and len(agg.snapshot().in_flight)

    for n in range(count):
        depth = descend(3) if n in (0, count - 1) or unit > 1e-3 else descend(0)
    calls = agg.snapshot()["tree"].elements
    assert agg.snapshot()["tree"].self_seconds == pytest.approx(calls * unit, rel=1e-3)
    assert depth == 4
    assert not agg.snapshot().in_flight


def test_time_is_never_subtracted_across_threads(agg, clock):
    inner = ps.stage(lambda: clock.sleep(2), "inner", aggregator=agg)
    with ps.span("outer", agg):
        thread = threading.Thread(target=inner)
        thread.start(), thread.join()
    assert times(agg) == {"inner": (2, 2), "outer": (2, 2)}


def test_a_span_times_its_block_and_counts_its_errors(agg, clock):
    with ps.span("outer", agg):
        clock.sleep(1)
        with pytest.raises(KeyError), ps.span("inner", agg):
            clock.sleep(2)
            raise KeyError
    assert times(agg) == {"outer": (3, 1), "inner": (0, 2)}
    inner = agg.snapshot()["inner"]
    assert (inner.elements, inner.errors, inner.unsized) == (0, 1, 0)


def test_spans_in_generators_may_close_in_any_order(agg, clock):
    def holding(tag):
        with ps.span(tag, agg):
            yield

    a, b = holding("a"), holding("b")
    next(a), next(b), list(a), list(b)
    list(ps.watch(clock.paced(1, [1]), "after", aggregator=agg))
    snapshot = agg.snapshot()
    assert not snapshot.in_flight
    assert snapshot["after"].lanes[0].caller is None


def test_a_span_may_end_on_another_thread(agg):
    def holding():
        with ps.span("a", agg):
            yield

    generator = holding()
    next(generator)
    thread = threading.Thread(target=list, args=(generator,))
    thread.start(), thread.join()
    assert (agg.snapshot()["a"].elements, agg.snapshot().in_flight) == (1, ())


def run_on(clock, coroutine):
    """Run on an event loop whose sleeps move the fake clock."""
    loop = asyncio.new_event_loop()
    select = loop._selector.select
    loop.time = clock
    loop._selector.select = lambda timeout: clock.sleep(timeout or 0) or select(0)
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


def test_self_time_under_gather(agg, clock):
    parse = ps.stage(lambda: clock.sleep(0.25), "parse", aggregator=agg)

    @ps.stage("fetch", aggregator=agg)
    async def fetch(delay):
        await asyncio.sleep(delay)
        parse()

    @ps.stage("item", aggregator=agg)
    async def item(delay):
        await fetch(delay)
        with ps.span("pause", agg):
            await asyncio.sleep(16)

    @ps.stage("batch", aggregator=agg)
    async def batch():
        await asyncio.gather(item(1), item(2), item(4))

    run_on(clock, batch())
    assert times(agg) == {
        "parse": (0.75, 0.75),
        "fetch": (7.75, 7),
        "pause": (48, 48),
        "item": (55.75, 0),
        "batch": (20.25, 20.25),
    }
    feeds = {("parse", "fetch"), ("fetch", "item"), ("pause", "item"), ("item", "batch")}
    assert agg.snapshot().feeds == feeds


def test_a_suspended_call_does_not_count_another_tasks_stages(agg, clock):
    work = ps.stage(lambda: clock.sleep(1), "work", aggregator=agg)

    async def other():
        work()

    async def main():
        task = asyncio.ensure_future(other())
        await ps.stage(asyncio.sleep, "sleep", aggregator=agg)(4)
        await task

    run_on(clock, main())
    assert times(agg) == {"work": (1, 1), "sleep": (4, 4)}
    assert not agg.snapshot().feeds


def test_many_overlapping_calls_are_all_in_flight_until_cancelled(agg):
    wait = ps.stage(asyncio.sleep, "wait", aggregator=agg)

    async def main():
        tasks = [asyncio.ensure_future(wait(1000)) for _ in range(200)]
        await asyncio.sleep(0)
        assert sorted(call.index for call in agg.snapshot().in_flight) == list(range(200))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    assert (agg.snapshot().in_flight, agg.snapshot()["wait"].errors) == ((), 0)


def test_an_abandoned_task_is_collected_and_leaves_nothing_in_flight(agg):
    cleaned = []

    @ps.stage("wait", aggregator=agg)
    async def wait():
        try:
            await asyncio.get_running_loop().create_future()
        finally:
            cleaned.append(True)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(wait())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    del task
    gc.collect()
    assert (cleaned, agg.snapshot().in_flight) == ([True], ())


def test_a_span_that_is_never_exited_ends_when_it_is_dropped(agg):
    ps.span("interrupted", agg).__enter__()
    list(ps.watch([1], "after", aggregator=agg))
    assert (agg.snapshot().in_flight, agg.snapshot().feeds) == ((), set())
