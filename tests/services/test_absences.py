"""Consumers that don't come back to a stream with `backlog=`, under a fake clock."""

import contextlib
import itertools
import threading

import pytest

import pipestats as ps
from pipestats.monitors.watchdog import _Watch
from tests.prometheus.helpers import scrape
from tests.services.helpers import consumer

pytestmark = pytest.mark.usefixtures("fresh_backlogs")


@pytest.fixture
def waiting():
    return [0]


@pytest.fixture
def messages(agg, clock, waiting):
    """A stream that has given 20 messages, each of which took 10 ms to handle."""
    stream = ps.watch(itertools.count(), "recv", aggregator=agg, backlog=lambda: waiting[0])
    for _ in itertools.islice(stream, 20):
        clock.sleep(0.01)
    return stream


@pytest.fixture
def stand(agg, clock, waiting):
    """Lets a second pass for each amount of waiting work, and gives the report."""

    def run(amounts):
        for waiting[0] in amounts:
            clock.sleep(1)
            agg.snapshot()
        return ps.report(agg)

    return run


def test_a_hang_outside_any_stage_is_a_stall_with_its_stack(agg, messages, stand):
    with ps.serve(0, aggregator=agg) as server:
        report, metrics = stand(range(1, 6)), scrape(server.port)
    assert report.verdict == "stalled"
    assert report.headline == (
        'no consumer has come back to "recv" for 5.01 s, since element 19 (main)'
    )
    assert "stand(range(1, 6))" in report.stalls[0].stack
    assert metrics("stalled_seconds", tag="recv") == pytest.approx(5.01)
    assert ps.report(ps.Snapshot.from_json(report.snapshot.to_json())) == report
    next(messages)
    assert ps.report(agg).stalls == ()


def test_work_that_stands_still_is_a_stall_only_after_a_minute(agg, messages, stand, waiting):
    waiting[0] = 50
    next(messages), agg.snapshot()
    assert stand([50] * 50).stalls == ()
    assert stand([50] * 30).verdict == "stalled"


def test_no_consumer_is_missed_while_no_work_waits(messages, stand):
    assert stand([0] * 100).stalls == ()


def test_a_pause_that_the_consumer_often_takes_is_no_stall(messages, stand):
    for _ in range(3):
        stand([0] * 10)
        next(messages)
    assert stand(range(1, 15)).stalls == ()


def test_a_suspension_is_no_absence(agg, clock, messages, waiting):
    waiting[0] = 5
    agg.snapshot()
    clock.sleep(600)
    waiting[0] = 50
    assert ps.report(agg).stalls == ()


@pytest.mark.parametrize("taken", [5, None])
def test_a_loop_that_has_left_or_ended_is_not_missed(agg, stand, waiting, taken):
    stream = ps.watch(iter(range(9)), "recv", aggregator=agg, backlog=lambda: waiting[0])
    list(itertools.islice(stream, taken))
    if taken:
        del stream
    assert stand(range(1, 100)).stalls == ()


def test_a_stuck_stage_is_named_and_not_the_consumer_that_waits_for_it(agg, messages, stand):
    with ps.span("save", agg):
        assert [stall.tag for stall in stand(range(1, 9)).stalls] == ["save"]


def test_a_consumer_that_died_of_its_handler_is_a_stall(agg, clock, stand):
    handle = ps.stage(lambda n: clock.sleep(0.01) or 1 / (n - 20), "handle", aggregator=agg)

    def work():
        with contextlib.suppress(ZeroDivisionError):
            for n in ps.watch(clock.paced(0.1, range(99)), "recv", aggregator=agg, backlog=int):
                handle(n)

    thread = threading.Thread(target=work, name="consumer")
    thread.start(), thread.join()
    assert stand([0] * 30).headline == (
        'no consumer has come back to "recv" for 30.0 s, since "handle" raised (consumer)'
    )


def test_a_handled_error_before_a_rest_is_no_death(agg, clock, messages, stand):
    with contextlib.suppress(ZeroDivisionError):
        ps.stage(lambda: 1 / 0, "handle", aggregator=agg)()
    assert stand([0] * 30).stalls == ()


def test_a_queue_that_nothing_reads_any_more_gets_no_advice_to_wrap_it(agg, clock):
    def work():
        list(ps.watch(clock.paced(0.1, range(20)), "recv", aggregator=agg, backlog=int))

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    clock.sleep(40)
    report = ps.report(agg)
    assert (report.verdict, report.headline) == ("unknown", 'nothing has read "recv" for 40.0 s')
    assert "watch()" not in " ".join(report.advice)


def test_the_watchdog_tells_it_once_and_then_the_recovery(agg, messages, stand, caplog):
    stalls = []
    watch = _Watch(agg, 10, stalls.append)
    for amount in range(1, 40):
        stand([amount])
        watch.look()
    assert [(stall.tag, stall.index) for stall in stalls] == [("recv", 19)]
    assert 10 <= stalls[0].seconds < 16 and "watch.look()" in stalls[0].stack
    for _ in range(4):
        next(messages), stand([0])
        watch.look()
    assert caplog.text.count("recovered") == 1


def test_a_thread_whose_own_queue_is_empty_is_not_stalled(agg, clock, messages, stand):
    with consumer(agg, clock):
        for amount in range(1, 100):
            next(messages)
            report = stand([amount])
    assert (report.verdict, report.stalls) == ("consumer-bound", ())
