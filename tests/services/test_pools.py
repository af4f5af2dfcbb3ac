"""A handler on other threads is named only if the loop waits for it. The clock is fake."""

import itertools
import random
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipestats as ps

pytestmark = pytest.mark.usefixtures("fresh_backlogs")


@pytest.mark.parametrize(
    ("under_way", "before", "after", "named"),
    [
        pytest.param(3, 0.01, 0, "handle", id="it waits for a free slot"),
        pytest.param(0, 0.01, 0, "handle", id="it waits for each result"),
        pytest.param(3, 0.005, 0.005, None, id="the calls end during its own work"),
        pytest.param(3, 0.0095, 0.0005, None, id="they end late in its own steady work"),
        pytest.param(0, 0.045, 0.005, None, id="they take nearly as long as its own work"),
        pytest.param(0, 0, 0.01, None, id="the handler is quick"),
    ],
)
def test_a_pools_stage(agg, clock, messages, waiting, under_way, before, after, named):
    """The oldest call ends between the loop's time `before` and `after`."""
    began, calls, chance = threading.Semaphore(0), deque(), random.Random(0)
    handle = ps.stage(lambda done: began.release() or done.wait(), "handle", aggregator=agg)
    waiting[0] = 100
    with ThreadPoolExecutor(4) as pool:
        for _ in itertools.islice(messages, 60):
            calls.append((done := threading.Event(), pool.submit(handle, done)))
            began.acquire()
            jitter = chance.uniform(-0.0004, 0.0004) * bool(before)
            clock.sleep(before + jitter)
            if len(calls) > under_way:
                done, future = calls.popleft()
                done.set(), future.result()
            clock.sleep(after and after - jitter)
            agg.snapshot()
        report = ps.report(agg)
        for done, _ in calls:
            done.set()
    assert (report.verdict, report.loop_bottleneck) == ("consumer-bound", named)
    assert ("runs in a pool" in str(report)) == bool(named)


def test_an_unrelated_stage_that_ends_often_is_not_named(agg, clock, messages, waiting):
    chance, waiting[0] = random.Random(0), 100
    poll = ps.stage(lambda: clock.sleep(0.01), "poll", aggregator=agg)
    with ThreadPoolExecutor(1) as other:
        for _ in itertools.islice(messages, 30):
            other.submit(lambda: [poll() for _ in range(chance.randint(5, 15))]).result()
            clock.sleep(chance.uniform(0, 0.01))  # The read comes anywhere between two ends.
            agg.snapshot()
        assert ps.report(agg).loop_bottleneck is None


@pytest.mark.parametrize(("is_staged", "named"), [(True, "fetch"), (False, None)])
def test_a_jobs_longest_part_is_named_and_not_its_last(
    agg, clock, messages, waiting, is_staged, named
):
    waiting[0] = 100
    fetch = ps.stage(clock.sleep, "fetch", aggregator=agg) if is_staged else clock.sleep
    save = ps.stage(clock.sleep, "save", aggregator=agg)
    with ThreadPoolExecutor(1) as pool:
        for _ in itertools.islice(messages, 30):
            pool.submit(lambda: (fetch(0.08), save(0.02))).result()
            agg.snapshot()
        assert ps.report(agg).loop_bottleneck == named


def test_calls_one_at_a_time_may_move_between_threads(agg, clock, messages, waiting):
    handle, waiting[0] = ps.stage(clock.sleep, "handle", aggregator=agg), 100
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, ThreadPoolExecutor(1) as c:
        for n in itertools.islice(messages, 30):
            (a, b, c)[n % 3].submit(handle, 0.05).result()
            agg.snapshot()
        assert ps.report(agg).loop_bottleneck == "handle"
