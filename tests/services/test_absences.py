"""Consumers that are in no stage while work waits, under a fake clock."""

import asyncio
import contextlib
import itertools
import queue
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipestats as ps
from pipestats.cli.recent import Recent
from pipestats.monitors.watchdog import _Watch
from pipestats.wrap.loop_lines import loop_around
from tests.conftest import eventually
from tests.prometheus.helpers import scrape
from tests.services.helpers import consumer

pytestmark = pytest.mark.usefixtures("fresh_backlogs")


def at(element, messages, work):
    """What `work` gives, inside the loop."""
    for n in messages:
        if n == element:
            return work()


def test_a_hang_outside_any_stage_is_a_stall_with_its_stack(agg, messages, stand):
    with ps.serve(0, aggregator=agg) as server:
        report, metrics = at(19, messages, lambda: (stand(range(1, 21)), scrape(server.port)))
    assert report.verdict == "stalled"
    assert report.headline == 'the loop over "recv" has been at element 19 for 20.0 s (main)'
    assert "return work()" in report.stalls[0].stack
    assert metrics("stalled_seconds", tag="recv") == pytest.approx(20)
    assert ps.report(ps.Snapshot.from_json(report.snapshot.to_json())) == report


def test_a_generator_may_lie_between_the_stream_and_the_loop(messages, stand):
    report = at(19, (n for n in messages), lambda: stand([50] * 20))
    assert report.verdict == "stalled"


@pytest.mark.parametrize("start_up", [0, 600])
def test_a_brief_absence_has_no_utilization_and_is_no_stall(messages, stand, clock, start_up):
    clock.sleep(start_up)
    report = at(19, messages, lambda: stand(range(1, 6)))
    assert (report.verdict, report.stalls) == ("consumer-bound", ())
    assert report.headline == '"recv" has 5 waiting, and was last read 5.00 s ago'


def test_no_consumer_is_missed_while_no_work_waits(messages, stand):
    report = at(19, messages, lambda: stand([0] * 100))
    assert (report.verdict, report.stalls) == ("unknown", ())
    assert report.headline.startswith('nothing has been taken from "recv" for ')


def test_work_that_always_takes_long_is_no_stall(messages, stand):
    for _ in itertools.islice(messages, 3):
        assert stand([1] * 170).stalls == ()


def test_a_suspension_is_no_absence(agg, clock, messages, stand):
    def suspended():
        stand([5])
        clock.sleep(600)
        return stand([50])

    assert at(19, messages, suspended).stalls == ()


@pytest.mark.parametrize("error", [None, queue.Empty])
def test_a_loop_that_was_left_is_not_missed(agg, messages, stand, error):
    @ps.stage("handle", aggregator=agg)
    def handle():
        if error:
            raise error

    with contextlib.suppress(queue.Empty):
        at(19, messages, handle)
    assert stand(range(1, 100)).stalls == ()


def test_a_task_that_was_cancelled_is_not_missed(agg, stand, waiting):
    async def numbers():
        for n in itertools.count():
            yield n

    async def work():
        async for _ in ps.watch(numbers(), "recv", aggregator=agg, backlog=lambda: waiting[0]):
            await asyncio.sleep(0)

    async def main():
        task = asyncio.create_task(work())
        for n in range(40):
            await asyncio.sleep(0)
            if n == 20:
                task.cancel()
            elif n == 30:
                return stand(range(1, 100))

    assert asyncio.run(main()).stalls == ()


def test_a_wait_on_a_full_queue_is_no_stall(messages, stand):
    results = queue.Queue(1)
    results.put(0)
    thread = threading.Thread(target=at, args=(19, messages, lambda: results.put(1)), daemon=True)
    thread.start()
    eventually(lambda: results.not_full._waiters)
    report = stand(range(1, 30))
    results.get(), thread.join()
    assert report.stalls == ()


def test_a_stuck_stage_is_named_and_not_the_loop_around_it(agg, messages, stand):
    report = at(19, messages, ps.stage(lambda: stand(range(1, 30)), "save", aggregator=agg))
    assert [stall.tag for stall in report.stalls] == ["save"]


@pytest.mark.parametrize(("start_up", "seconds"), [(0, 5), (0, 40), (600, 5)])
def test_a_consumer_that_has_died_is_not_idle(agg, clock, start_up, seconds):
    def work():
        with contextlib.suppress(ZeroDivisionError):
            for n in ps.watch(clock.paced(0.1, range(99)), "recv", aggregator=agg, backlog=int):
                agg.snapshot(), 1 / (n - 20)

    clock.sleep(start_up)
    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    clock.sleep(seconds)
    report = ps.report(agg)
    assert report.verdict == "unknown"
    assert report.headline.startswith(f'nothing has been taken from "recv" for {seconds}.0')
    assert "watch()" not in " ".join(report.advice)


def test_the_watchdog_tells_it_once_and_then_the_recovery(agg, messages, stand, caplog):
    stalls = []
    watch = _Watch(agg, 10, stalls.append)
    for n in itertools.islice(messages, 25):
        for amount in range(1, 40) if n == 19 else [0]:
            stand([amount])
            watch.look()
    assert [(stall.tag, stall.index) for stall in stalls] == [("recv", 19)]
    assert 10 <= stalls[0].seconds < 16 and "watch.look()" in stalls[0].stack
    assert caplog.text.count("recovered") == 1


def test_a_thread_whose_own_queue_is_empty_is_not_stalled(agg, clock, messages, stand):
    with consumer(agg, clock):
        for amount in itertools.islice(messages, 100):
            report = stand([amount])
    assert (report.verdict, report.stalls) == ("consumer-bound", ())


@contextlib.contextmanager
def hanging(messages, name="stuck", element=19):
    """A thread that stops in its loop's body."""
    hung, release = threading.Event(), threading.Event()
    arguments = element, messages, lambda: hung.set() or release.wait()
    thread = threading.Thread(target=at, args=arguments, name=name, daemon=True)
    thread.start(), hung.wait()
    try:
        yield
    finally:
        release.set(), thread.join()


def test_one_of_several_threads_may_hang_alone(messages, stand):
    with hanging(messages):
        for _ in itertools.islice(messages, 30):
            report = stand([5])
    assert [(stall.worker, stall.index) for stall in report.stalls] == [("stuck", 19)]
    assert "release.wait()" in report.stalls[0].stack


def test_a_thread_that_has_left_is_not_missed_beside_one_that_goes_on(messages, stand):
    thread = threading.Thread(target=at, args=(19, messages, int))
    thread.start(), thread.join()
    for _ in itertools.islice(messages, 30):
        assert stand([5]).stalls == ()


def test_a_thread_that_rests_by_its_own_empty_queue_is_not_missed(agg, clock, messages, stand):
    with hanging(ps.watch(clock.paced(0.001, range(99)), "recv", aggregator=agg, backlog=int)):
        for _ in itertools.islice(messages, 30):
            assert stand([5]).stalls == ()


def test_the_loop_behind_prefetch_is_the_one_that_hangs(agg, messages, stand):
    ahead = ps.prefetch(messages, "ahead", aggregator=agg)

    def work():
        eventually(lambda: ahead._queue.changed._waiters and ahead._queue.size() == 2)
        return stand([5] * 20)

    report = at(19, ahead, work)
    ahead.close()
    assert [(stall.tag, stall.worker, stall.index) for stall in report.stalls] == [
        ("ahead", "main", 19)
    ]


def test_a_loop_may_follow_a_first_read_elsewhere(messages, stand):
    next(messages)
    assert at(19, messages, lambda: stand([5] * 20)).verdict == "stalled"


def test_a_pause_that_has_come_before_is_usual(messages, stand):
    verdicts = []
    for n in itertools.islice(messages, 5001):
        if n and n % 2500 == 0:
            verdicts.append(stand([5] * 30).verdict)
        elif n % 2500 == 1:
            stand([5])
    assert verdicts == ["stalled", "consumer-bound"]


def test_top_shows_it_without_asking_for_a_stack(agg, messages, stand):
    recent = Recent(agg.snapshot())
    at(19, messages, lambda: stand([5] * 20) and recent.add(agg.snapshot()))
    assert recent.frame().judged.headline.startswith('the loop over "recv" has been at element 19')


def test_a_look_that_the_counters_outdate_is_no_stall(agg, messages, stand):
    look = at(19, messages, lambda: stand([5] * 20)).snapshot["recv"].sections["absences"]
    next(messages)
    later = agg.snapshot()
    later["recv"].sections["absences"] = look
    assert look.current(later.end) and ps.report(later).stalls == ()


def with_tasks(agg, waiting, clock, count, handle, then):
    """What `then` gives, once the tasks have taken 50 messages."""

    async def main():
        inbox = asyncio.Queue()

        async def received():
            while True:
                yield await inbox.get()

        async def work():
            async for n in ps.watch(received(), "recv", aggregator=agg, backlog=lambda: waiting[0]):
                clock.sleep(0.001)
                await handle(n)

        async def feed(numbers):
            for n in numbers:
                inbox.put_nowait(n)
                for _ in range(3):
                    await asyncio.sleep(0)

        tasks = [asyncio.create_task(work()) for _ in range(count)]
        await feed(range(50))
        result = await then(feed)
        for task in tasks:
            task.cancel()
        return result

    return asyncio.run(main())


async def hang_at_19(n):
    if n == 19:
        await asyncio.Event().wait()


@pytest.mark.parametrize("count", [1, 3])
def test_a_task_that_hangs_outside_any_stage_is_a_stall(agg, waiting, clock, stand, count):
    async def then(feed):
        for _ in range(20):
            await feed([0])
            report = stand([5])
        return report

    (stall,) = with_tasks(agg, waiting, clock, count, hang_at_19, then).stalls
    assert str(stall).startswith('the loop over "recv" has been at element')
    assert "await asyncio.Event().wait()" in stall.stack


def test_a_tasks_stuck_stage_is_named_and_not_its_loop(agg, waiting, clock, stand):
    async def then(feed):
        return stand([5] * 20)

    handle = ps.stage(hang_at_19, "handle", aggregator=agg)
    report = with_tasks(agg, waiting, clock, 1, handle, then)
    assert [stall.tag for stall in report.stalls] == ["handle"]


def test_a_tasks_work_that_always_takes_long_is_no_stall(agg, waiting, clock, stand):
    async def handle(n):
        if n < 3:
            assert stand([1] * 60).stalls == ()
            handled.append(n)

    async def then(feed):
        return handled

    handled = []
    assert with_tasks(agg, waiting, clock, 1, handle, then) == [0, 1, 2]


def test_the_watchdog_tells_it_once_beside_an_idle_queue(agg, clock, messages, stand, caplog):
    stalls, inbox = [], queue.Queue()
    idle = ps.watch(iter(inbox.get, None), "other", aggregator=agg, backlog=inbox.qsize)
    thread = threading.Thread(target=list, args=(idle,), daemon=True)
    thread.start(), eventually(lambda: inbox.not_empty._waiters)
    watch = _Watch(agg, 10, stalls.append)
    at(19, messages, lambda: [(stand([5]), watch.look()) for _ in range(40)])
    inbox.put(None), thread.join()
    assert len(stalls) == 1 and "gave up" not in caplog.text


def test_a_task_that_keeps_calling_stages_is_at_work(agg, waiting, clock, stand):
    send = ps.stage(lambda: clock.sleep(0.01), "send", aggregator=agg)

    async def handle(n):
        for _ in range(30 * (n == 19)):
            stalls.append(stand([5]).stalls)
            send()

    async def then(feed):
        return stalls

    stalls = []
    assert with_tasks(agg, waiting, clock, 1, handle, then) == [()] * 30


@pytest.mark.parametrize(("moves", "stalls"), [(True, 0), (False, 1)])
def test_a_thread_that_waits_for_a_pool_is_at_work_while_that_is(
    agg, clock, messages, stand, moves, stalls
):
    send = ps.stage(lambda: clock.sleep(0.01), "send", aggregator=agg)

    def job():
        eventually(lambda: futures and futures[0]._condition._waiters)
        return [(moves and send(), stand([5]))[1] for _ in range(30)][-1]

    futures = []
    with ThreadPoolExecutor(1) as pool:
        report = at(19, messages, lambda: futures.append(pool.submit(job)) or futures[0].result())
    assert len(report.stalls) == stalls


def test_one_quick_message_does_not_show_what_is_usual(messages, stand):
    assert at(1, messages, lambda: stand([5] * 30)).stalls == ()


def test_the_age_counts_from_the_last_read_that_gave_nothing(agg, clock, waiting, stand):
    polls = map(lambda n: clock.sleep(0.001) or 1 / (n < 20), itertools.count())  # noqa: C417
    messages = ps.watch(polls, "recv", aggregator=agg, backlog=lambda: waiting[0])
    for n in range(51):
        with contextlib.suppress(ZeroDivisionError):
            next(messages)
        report = stand([0] if 20 <= n < 50 else [5] * 20 * (n == 50))
    assert report.stalls[0].seconds == pytest.approx(20, abs=1.1)


def test_reading_the_loops_source_repeats_no_warning(tmp_path):
    (file := tmp_path / "job.py").write_text('for n in "\\d":\n    pass\n')
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            warnings.warn("once", stacklevel=1)
            assert loop_around(str(file), 1, 1) == range(1, 3)
    assert len(caught) == 1


def test_a_thread_that_runs_awaited_stages_is_at_work(agg, clock, messages, stand):
    @ps.stage("send", aggregator=agg)
    async def send():
        clock.sleep(0.01)

    reports = at(19, messages, lambda: [(asyncio.run(send()), stand([5]))[1] for _ in range(30)])
    assert {report.stalls for report in reports} == {()}


def test_a_thread_that_waits_for_a_slot_is_at_work_while_the_pool_is(agg, clock, messages, stand):
    send, slot = ps.stage(clock.sleep, "send", aggregator=agg), threading.Semaphore(0)

    def job():
        try:
            eventually(lambda: slot._cond._waiters)
            return [(send(0.01), stand([5]))[1].stalls for _ in range(30)]
        finally:
            slot.release()

    with ThreadPoolExecutor(1) as pool:
        future, _ = at(19, messages, lambda: (pool.submit(job), slot.acquire()))
    assert set(future.result()) == {()}


def test_a_pause_is_remembered_even_if_no_work_waited(messages, stand):
    for n in itertools.islice(messages, 5001):
        if n and n % 2500 == 0:
            report = stand([n // 5000] * 30)
    assert report.stalls == ()


def test_a_second_loop_may_take_over_a_pass(agg, clock, waiting, stand):
    async def numbers():
        for n in itertools.count():
            clock.sleep(0.001)
            yield n

    async def work():
        messages = ps.watch(numbers(), "recv", aggregator=agg, backlog=lambda: waiting[0])
        async for n in messages:
            clock.sleep(0.001)
            if n == 10:
                break
        async for n in messages:
            if n == 19:
                return stand([5] * 20)

    assert asyncio.run(work()).verdict == "stalled"


def test_another_tasks_stage_is_not_the_handler_of_one_that_hangs(agg, waiting, clock, stand):
    serve = ps.stage(clock.sleep, "serve", aggregator=agg)

    async def then(feed):
        return [(serve(1), stand([5]))[1] for _ in range(20)][-1]

    report = with_tasks(agg, waiting, clock, 1, hang_at_19, then)
    assert "was last read" in report.headline and report.loop_bottleneck is None


def test_a_batch_that_begins_with_a_read_of_its_own_is_inside_the_loop(messages, stand):
    while True:
        batch = [next(messages)]
        for n in messages:
            batch.append(n)
            if len(batch) == 100:
                break
        if batch[0]:
            assert stand([5] * 20).verdict == "stalled"
            break
