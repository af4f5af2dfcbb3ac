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
