"""Consumers with `backlog=`, under a fake clock. Each snapshot takes a reading."""

import asyncio
import itertools
import queue
import threading

import pytest

import pipestats as ps
from pipestats.monitors.watchdog import _Watch
from pipestats.stats.backlog import Backlog
from pipestats.wrap.consumers import backlog
from tests.conftest import eventually
from tests.prometheus.helpers import scrape
from tests.services.helpers import consumer

pytestmark = pytest.mark.usefixtures("fresh_backlogs")


def trickle(agg, clock, inbox, settle):
    for n in range(20):
        inbox.put(n)
        settle()
        clock.sleep(0.09)


def test_an_empty_queue_is_idle_and_no_stall(agg, clock):
    with consumer(agg, clock) as (inbox, settle), ps.serve(0, aggregator=agg) as server:
        trickle(agg, clock, inbox, settle)
        assert ps.report(agg).headline.endswith("its consumer is busy 10% of the time")
        clock.sleep(600)
        report, metrics = ps.report(agg), scrape(server.port)
    assert (report.root, report.verdict, report.stalls, report.problems) == ("recv", "idle", (), ())
    assert (metrics("verdict", verdict="idle"), metrics("stalled_seconds", tag="recv")) == (1, 0)
    assert (metrics("backlog", tag="recv"), metrics("loop_wait_ratio", tag="recv")) == (0, None)


@pytest.mark.parametrize("outer", [ps.watch, ps.prefetch])
def test_a_queue_behind_another_stage_is_idle_too(agg, clock, outer):
    inbox = queue.Queue()
    source = ps.watch(iter(inbox.get, None), "recv", aggregator=agg, backlog=inbox.qsize)

    def work():
        for _ in outer(map(str, source), "parse", aggregator=agg):
            clock.sleep(0.01)
            inbox.task_done()

    def settle():
        inbox.join()
        eventually(lambda: len(agg.snapshot().in_flight) == 2)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    trickle(agg, clock, inbox, settle)
    report = ps.report(agg)
    inbox.put(None), thread.join()
    assert (report.root, report.verdict) == ("parse", "idle")
    assert report.headline.startswith('"recv" waits for work')


def test_a_consumer_that_never_had_work_is_idle(agg, clock):
    with consumer(agg, clock):
        clock.sleep(600)
        assert ps.report(agg).verdict == "idle"


def test_a_wait_is_a_stall_only_once_work_has_waited_too(agg, clock):
    waiting = [0]
    with consumer(agg, clock, backlog=lambda: waiting[0]) as (inbox, settle):
        trickle(agg, clock, inbox, settle)
        clock.sleep(600)
        agg.snapshot()
        waiting[0] = 5
        assert ps.report(agg).stalls == ()
        clock.sleep(10)
        assert [stall.tag for stall in ps.report(agg).stalls] == ["recv"]


def test_without_the_option_a_stall_on_a_queue_mentions_it(agg, clock):
    with consumer(agg, clock, backlog=None) as (inbox, settle):
        trickle(agg, clock, inbox, settle)
        clock.sleep(600)
        report = ps.report(agg)
    assert report.verdict == "stalled" and "backlog=queue.qsize" in " ".join(report.advice)


def test_the_watchdog_mentions_it_once(agg, clock, caplog):
    watch = _Watch(agg, 10, lambda stall: None)
    with consumer(agg, clock, backlog=None) as (inbox, settle):
        for n in range(2):
            inbox.put(n)
            settle()
            clock.sleep(600)
            watch.look()
    assert caplog.text.count("backlog=queue.qsize") == 1


def test_a_handler_that_hangs_is_not_blamed_on_the_input(agg, clock):
    waiting = [0]

    def work(message):
        clock.sleep(0.01)
        agg.snapshot()
        if message == 29:
            for waiting[0] in range(1, 30):
                clock.sleep(1)
                agg.snapshot()
            return ps.report(agg, stall_after=60), ps.report(agg)

    handle = ps.stage(work, "handle", aggregator=agg)
    source = clock.paced(0.09, range(30))
    for message in ps.watch(source, "recv", aggregator=agg, backlog=lambda: waiting[0]):
        reports = handle(message)
    slow, stuck = reports
    assert (slow.verdict, slow.loop_bottleneck) == ("consumer-bound", "handle")
    assert slow.headline.endswith("busy 92% of the time")
    assert (stuck.verdict, stuck.bottleneck) == ("stalled", None)
    assert stuck.advice[0] == 'The backlog of "recv" is 29.'
    assert stuck.problems[0].message.endswith("None has been taken for 29.0 s.")


def test_work_that_piles_up_after_the_last_wait_does_not_explain_the_waits(agg, clock):
    waiting = [0]
    source = clock.paced(0.09, range(30))
    for message in ps.watch(source, "recv", aggregator=agg, backlog=lambda: waiting[0]):
        agg.snapshot()
        for waiting[0] in range(1, 30 if message == 29 else 0):
            clock.sleep(1)
            report = ps.report(agg, stall_after=60)
    assert report.verdict == "consumer-bound"


def test_a_task_that_hangs_is_a_stall_while_others_go_on(agg, clock):
    @ps.stage("handle", aggregator=agg)
    async def handle(message):
        clock.sleep(0.1)
        await asyncio.sleep(1000 if message == 10 else 0)

    async def messages(numbers):
        for number in numbers:
            yield number

    async def work(numbers):
        async for message in ps.watch(messages(numbers), "recv", aggregator=agg):
            await handle(message)

    async def main():
        numbers = iter(range(60))
        await asyncio.wait(
            [asyncio.create_task(work(numbers)) for _ in range(2)], return_when="FIRST_COMPLETED"
        )
        return ps.report(agg)

    assert [stall.tag for stall in asyncio.run(main()).stalls] == ["handle"]


def test_frequent_reads_do_not_each_wait_for_the_function(agg, clock, monkeypatch):
    monkeypatch.setattr(backlog, "_LONGEST_REST", 5)
    reads = []
    messages = ps.watch(
        iter("ab"), "recv", aggregator=agg, backlog=lambda: reads.append(clock.sleep(0.008)) or 0
    )
    next(messages)
    for _ in range(20):
        backlog._refresh()
    assert 0 < len(reads) < 10


def test_a_reader_is_answered_when_the_last_wrapper_has_gone(agg, monkeypatch):
    monkeypatch.setattr(backlog, "_SHORTEST_PAUSE", 60)
    probe = ps.watch([], "recv", aggregator=agg, backlog=int)._pipestats.probe
    backlog.follow(probe)
    reader = backlog._readers[tuple(probe.handles)]
    eventually(lambda: reader._wake._cond._waiters)
    reader.probes.clear()
    backlog._refresh()
    assert reader.is_quick and reader not in backlog._readers.values()


@pytest.mark.parametrize("options", [{"total": 5}, {"backlog": int}])
def test_a_plain_function_refuses_the_options_of_a_stream(agg, options):
    with pytest.raises(TypeError, match="needs a stream"):
        ps.stage(abs, "abs", aggregator=agg, **options)
    assert list(ps.stage(lambda: (yield 1), "one", aggregator=agg, **options)()) == [1]


def overloaded(agg, clock, amounts):
    """The report after each message has taken 0.1 s, with these amounts waiting."""
    waiting = [amounts[0]]
    handle = ps.stage(lambda message: clock.sleep(0.1) or message, "handle", aggregator=agg)
    messages = ps.watch(iter(amounts), "recv", aggregator=agg, backlog=lambda: waiting[0])

    def work():
        for waiting[0] in messages:
            handle(1)
            agg.snapshot()

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    return ps.report(agg)


def test_a_growing_backlog_is_a_problem_and_the_handler_is_named(agg, clock):
    report = overloaded(agg, clock, range(100, 1100, 25))
    assert (report.verdict, report.loop_bottleneck) == ("consumer-bound", "handle")
    assert report.headline == '"recv" has 1,075 waiting, and its consumer is busy 100% of the time'
    assert [(one.kind, one.tag) for one in report.problems] == [("backlog", "recv")]
    assert "from 100 to 1,075" in report.problems[0].message
    assert "Add consumers" in report.problems[0].message
    assert ps.report(ps.Snapshot.from_json(report.snapshot.to_json())) == report


@pytest.mark.parametrize(
    "amounts",
    [
        range(1000, 0, -25),
        [1000] * 40,
        [1] * 20 + [1000] * 20,
        [*range(0, 500, 25), *range(500, 0, -25)],
        [3, 9, 2, 14] * 10,
    ],
)
def test_a_backlog_that_drains_or_stays_is_no_problem(agg, clock, amounts):
    assert overloaded(agg, clock, amounts).problems == ()


def test_slow_receiving_with_work_waiting_is_input_bound(agg, clock):
    for _ in ps.watch(clock.paced(0.1, range(30)), "recv", aggregator=agg, backlog=lambda: 50):
        clock.sleep(0.01)
        report = ps.report(agg)
    assert (report.verdict, report.bottleneck) == ("input-bound", "recv")


def test_an_asyncio_consumer_is_busy_and_then_idle(agg, clock):
    @ps.stage("handle", aggregator=agg)
    async def handle(message):
        clock.sleep(0.1)
        await asyncio.sleep(0)
        return ps.report(agg) if message == 20 else None

    async def main():
        inbox, reports = asyncio.Queue(), []

        async def messages():
            while True:
                yield await inbox.get()

        async def work():
            async for message in ps.watch(messages(), "recv", aggregator=agg, backlog=inbox.qsize):
                reports.append(await handle(message))
                inbox.task_done()

        for n in range(30):
            inbox.put_nowait(n)
        task = asyncio.create_task(work())
        await inbox.join()
        clock.sleep(600)
        idle = ps.report(agg)
        task.cancel()
        return reports[20], idle

    busy, idle = asyncio.run(main())
    assert (busy.verdict, busy.loop_bottleneck) == ("consumer-bound", "handle")
    assert (idle.verdict, idle.stalls) == ("idle", ())


@pytest.mark.parametrize("function", [lambda: 1 / 0, lambda: "many", lambda: -1])
def test_a_bad_function_warns_and_breaks_nothing(agg, function):
    with pytest.warns(ps.PipestatsWarning, match="backlog="):
        messages = ps.watch(iter(range(3)), "recv", aggregator=agg, backlog=function)
        assert list(messages) == [0, 1, 2]
        eventually(lambda: agg.snapshot()["recv"].failures)


def test_a_function_that_hangs_holds_nothing_up(agg, monkeypatch):
    monkeypatch.setattr(backlog, "_PATIENCE_SECONDS", 0.01)
    release = threading.Event()
    messages = ps.watch(iter(range(3)), "recv", aggregator=agg, backlog=lambda: release.wait())
    try:
        assert (list(messages), agg.snapshot()["recv"].elements) == ([0, 1, 2], 3)
        other = ps.watch(iter(range(3)), "other", aggregator=agg, backlog=lambda: 7)
        next(other)
        eventually(lambda: agg.snapshot().to_dict().get("other/backlog") == 7)
    finally:
        release.set()
        eventually(lambda: agg.snapshot()["recv"].sections.get("backlog"))


@pytest.mark.parametrize("nested", [False, True])
def test_a_throughput_monitor_is_quiet_when_work_is_scarce(agg, clock, nested):
    def run(waiting):
        slow, paces = [], itertools.chain([0.001] * 100, [1] * 50)
        monitor = ps.ThroughputMonitor(every_n_steps=10, min_rows_per_second=5, action=slow.append)
        messages = ps.watch(
            map(clock.sleep, paces), "recv", aggregator=agg, backlog=lambda: waiting
        )
        with ps.Run([monitor], agg) as one:
            list(one.steps(ps.watch(messages, "parse", aggregator=agg) if nested else messages))
        return len(slow)

    assert run(0) == 0 < run(100)


def test_readings_stay_few():
    kept = Backlog()
    for second in range(0, 10**6, 997):
        kept = Backlog.merged([kept, Backlog({"1": ((second, float(second != 5 * 997)),)})])
    readings = kept.readings(10**6 - 997)
    assert len(readings) < 100 and (5 * 997, 0) in readings


def test_the_readings_of_ended_processes_are_dropped():
    kept = Backlog()
    for pid in range(100):
        kept = Backlog.merged([kept, Backlog({str(pid): ((10.0 * pid, 1.0),)})])
    assert list(kept.by_process) == ["98", "99"]


def test_an_idle_watchdog_seldom_takes_a_whole_snapshot(agg, clock, monkeypatch):
    stalls, whole, waiting = [], [], [0]
    watch = _Watch(agg, 60, stalls.append)
    monkeypatch.setattr(agg, "snapshot", lambda: whole.append(1) or agg._store.snapshot())
    with consumer(agg, clock, backlog=lambda: waiting[0]):
        clock.sleep(600)
        for _ in range(30):
            clock.sleep(0.4)
            watch.look()
        assert (stalls, len(whole)) == ([], 2)
        waiting[0] = 5
        for _ in range(14):
            watch.look()
            clock.sleep(5)
    assert [stall.tag for stall in stalls] == ["recv"]


@pytest.mark.parametrize(
    ("receiving", "verdict", "load"),
    [
        (0, "consumer-bound", "was busy 100% of the last 20.0 s, and 1% of the whole run"),
        (0.9, "input-bound", None),
    ],
)
def test_an_old_service_is_judged_by_the_time_since_work_piled_up(
    agg, clock, receiving, verdict, load
):
    waiting = [0]
    source = map(clock.sleep, [0, 2000, *[receiving] * 20])
    for n, _ in enumerate(ps.watch(source, "recv", aggregator=agg, backlog=lambda: waiting[0])):
        agg.snapshot()
        waiting[0] = 50 * bool(n)
        report = ps.report(agg)
        clock.sleep(1 - receiving)
    assert report.verdict == verdict and (load or "50 waiting") in report.headline


def test_the_loop_of_another_thread_is_found_without_the_option(agg, clock):
    def work():
        for _ in ps.watch(clock.paced(0.001, range(30)), "recv", aggregator=agg):
            with ps.span("handle", agg):
                clock.sleep(0.02)

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    report = ps.report(agg)
    assert (report.root, report.verdict) == ("recv", "consumer-bound")
    assert report.loop_bottleneck == "handle"


def test_a_consumer_that_is_in_no_stage_has_no_recent_figure(agg, clock):
    source = map(clock.sleep, [0, 2000, *[1] * 20])
    messages = ps.watch(source, "recv", aggregator=agg, backlog=int)
    list(itertools.islice(messages, 22))
    clock.sleep(30)
    assert ps.report(agg).headline.endswith("its consumer was busy 0% of the whole run")


@pytest.mark.parametrize(("burst", "grows"), [(100, True), (75, False)])
def test_bursts_show_a_backlog_only_if_they_outrun_the_consumer(
    agg, clock, messages, waiting, burst, grows
):
    """A burst comes each minute, and 75 are handled in that time. It is asked 14 s after each."""
    waiting[0], found = 10, []
    for second in range(12 * 60):
        waiting[0] += burst * (second % 60 == 0) - 1.25
        next(messages), clock.sleep(0.999), agg.snapshot()
        if second % 60 == 14 and second > 180:
            found.append(any(one.kind == "backlog" for one in ps.report(agg).problems))
    assert found == [grows] * 9
