"""How busy consumers are, and where that time goes."""

import asyncio
import queue
import threading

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


@pytest.mark.parametrize(("is_shared", "start_up"), [(False, 0), (True, 0), (False, 600)])
def test_tasks_that_handle_in_no_stage_count_as_busy(agg, clock, is_shared, start_up):
    """Three of four tasks work at any time, so one is always waiting."""
    clock.sleep(start_up)

    async def main():
        inbox, gates = asyncio.Queue(), []

        class Messages:
            def __aiter__(self):
                return self

            async def __anext__(self):
                return await inbox.get()

        def watched():
            return ps.watch(Messages(), "recv", aggregator=agg, backlog=inbox.qsize)

        async def work(messages):
            async for gate in messages:
                await gate.wait()

        streams = [watched()] * 4 if is_shared else [watched() for _ in range(4)]
        tasks = [asyncio.create_task(work(messages)) for messages in streams]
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


def test_a_pass_for_each_message_gives_no_figure(agg, clock):
    for _ in range(30):
        messages = ps.watch(clock.paced(0.1, "ab"), "recv", aggregator=agg, backlog=int)
        next(messages), agg.snapshot(), clock.sleep(0.1)
    assert ps.report(agg).headline.endswith("the time between them isn't measured")


def test_the_wait_before_a_burst_is_not_taken_for_slow_receiving(agg, clock):
    """The window holds the whole of a wait that began long before it."""
    waiting = [0]
    source = map(clock.sleep, [0, 0, 40, *[0] * 99])
    messages = ps.watch(source, "recv", aggregator=agg, backlog=lambda: waiting[0])
    next(messages), next(messages)
    before = agg.snapshot()
    for waiting[0] in range(90, 30, -1):
        next(messages), agg.snapshot(), clock.sleep(0.4)
    assert ps.report(agg.snapshot() - before).verdict == "consumer-bound"
