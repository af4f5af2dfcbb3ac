"""How busy consumers are, and where that time goes."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipestats as ps
from tests.conftest import eventually

pytestmark = pytest.mark.usefixtures("fresh_backlogs")


@pytest.mark.parametrize(
    ("staged", "handler", "advice"),
    [
        (0.01, None, "90% of the handling is in no stage: wrap it with span()."),
        (0.07, "handle", '70% of the handling is in "handle": make it quicker, or add consumers.'),
    ],
)
def test_a_handler_is_blamed_by_its_share_of_all_the_work(agg, clock, staged, handler, advice):
    handle = ps.stage(clock.sleep, "handle", aggregator=agg)
    messages = ps.watch(iter(range(300)), "recv", aggregator=agg, backlog=lambda: 9)
    for _ in messages:
        handle(staged)
        clock.sleep(0.1 - staged)
    report = ps.report(agg)
    assert (report.loop_bottleneck, report.advice[0]) == (handler, advice)


def test_a_stream_around_the_queue_waits_with_it(agg, clock):
    inbox = queue.Queue()
    source = ps.watch(iter(inbox.get, None), "recv", aggregator=agg, backlog=inbox.qsize)

    def work():
        for _ in ps.watch(map(str, source), "parse", aggregator=agg):
            clock.sleep(0.1)
            inbox.task_done()

    for n in range(20):
        inbox.put(n)
    thread = threading.Thread(target=work, daemon=True)
    thread.start(), inbox.join()
    eventually(lambda: inbox.not_empty._waiters)
    clock.sleep(18)
    report = ps.report(agg)
    inbox.put(None), thread.join()
    assert report.headline.endswith("its consumer is busy 10% of the time")


def test_tasks_that_handle_in_no_stage_count_as_busy(agg, clock):
    """Three of four tasks work at any time, so one is always waiting."""

    async def main():
        inbox, gates = asyncio.Queue(), []

        async def messages():
            while True:
                yield await inbox.get()

        async def work():
            async for gate in ps.watch(messages(), "recv", aggregator=agg, backlog=inbox.qsize):
                await gate.wait()

        tasks = [asyncio.create_task(work()) for _ in range(4)]
        for n in range(400):
            gates.append(asyncio.Event())
            inbox.put_nowait(gates[n])
            if n >= 3:
                gates[n - 3].set()
            for _ in range(3):
                await asyncio.sleep(0)
            clock.sleep(0.1)
        return ps.report(agg), tasks

    assert asyncio.run(main())[0].headline.endswith("its consumers are busy 75% of the time")


@pytest.mark.parametrize(("calls", "handler"), [(30, "handle"), (40, None)])
def test_a_pool_that_gets_each_message_is_named_and_a_producer_is_not(agg, clock, calls, handler):
    handle = ps.stage(lambda: clock.sleep(0.1), "handle", aggregator=agg)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(calls - 30):
            pool.submit(handle).result()
        for _ in ps.watch(iter(range(30)), "recv", aggregator=agg, backlog=lambda: 10):
            pool.submit(handle).result()
            report = ps.report(agg)
    assert (report.verdict, report.loop_bottleneck) == ("consumer-bound", handler)
