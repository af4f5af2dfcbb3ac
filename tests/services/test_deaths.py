"""Consumers that end with an exception while the program goes on, under a fake clock."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipestats as ps
from pipestats.monitors.watchdog import _Watch
from pipestats.wrap.consumers import backlog, deaths
from pipestats.wrap.consumers.deaths import weakly
from tests.conftest import eventually
from tests.prometheus.helpers import scrape

pytestmark = pytest.mark.usefixtures("fresh_backlogs")


@pytest.fixture(autouse=True)
def uncaught(monkeypatch):
    """The types of the exceptions that have reached the program's own hook."""
    seen = []
    monkeypatch.setattr(threading, "excepthook", lambda args: seen.append(args.exc_type))
    return seen


class Service:
    def __init__(self, agg, clock):
        self.agg, self.clock, self.inbox = agg, clock, queue.Queue()

    def watch(self, source):
        return ps.watch(source, "recv", aggregator=self.agg, backlog=self.inbox.qsize)

    def handle(self, n):
        self.clock.sleep(0.01)
        if n == 20:
            raise KeyError("secret" + str(n))

    def consume(self):
        for n in self.watch(self.clock.paced(0.001, range(99))):
            self.handle(n)

    async def consume_async(self):
        async def numbers():
            for n in range(99):
                yield n

        async for n in self.watch(numbers()):
            self.handle(n)

    def arrive(self, count, seconds=20):
        """The report after so many messages have come in each second."""
        for _ in range(seconds):
            self.agg.snapshot()
            self.clock.sleep(1)
            for n in range(count):
                self.inbox.put(n)
        return ps.report(self.agg)


@pytest.fixture
def service(agg, clock):
    return Service(agg, clock)


def in_thread(work):
    thread = threading.Thread(target=work, name="reader")
    thread.start(), thread.join()


def in_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work)


async def in_task(work):
    await asyncio.wait([asyncio.create_task(work())])


WAYS = {
    "a thread": lambda service: in_thread(service.consume),
    "a pool's job": lambda service: in_pool(service.consume),
    "a task": lambda service: asyncio.run(in_task(service.consume_async)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_death_is_a_stall_once_work_comes(agg, service, way):
    WAYS[way](service)
    report = service.arrive(3)
    (stall,) = report.stalls
    line = Service.handle.__code__.co_firstlineno + 3
    assert (report.verdict, stall.dead, stall.index) == ("stalled", True, 20)
    assert report.headline.startswith(
        f'the loop over "recv" died 20.0 s ago of KeyError at test_deaths.py:{line}, on element 20'
    )
    assert "self.handle(n)" in stall.stack and "secret20" not in report.snapshot.to_json()
    assert ps.report(ps.Snapshot.from_json(report.snapshot.to_json())) == report
    with ps.serve(0, aggregator=agg) as server:
        metrics = scrape(server.port)
    assert metrics("stalled_seconds", tag="recv") == pytest.approx(20)
    assert metrics("backlog", tag="recv") == 60


@pytest.mark.parametrize("left", [0, 50])
def test_a_queue_that_is_given_up_is_no_stall_but_the_report_tells(service, left):
    for n in range(left):
        service.inbox.put(n)
    in_thread(service.consume)
    report = service.arrive(0)
    assert (report.stalls, report.problems) == ((), ())
    assert report.advice[0].startswith('The loop over "recv" died 20.0 s ago of KeyError at ')


def test_a_consumer_that_is_started_again_is_not_dead(service):
    in_thread(service.consume)
    assert service.arrive(1).verdict == "stalled"
    for _ in service.watch(range(20)):
        report = service.arrive(1, seconds=1)
    assert report.stalls == () and "died" not in str(report)


def test_the_death_of_one_of_two_is_told_while_work_waits(service):
    for n in service.watch(range(20)):
        if n == 1:
            in_thread(service.consume)
        report = service.arrive(1, seconds=1)
    assert report.stalls == () and "died 19.0 s ago of KeyError" in report.advice[0]


def test_an_exception_that_is_raised_anew_is_traced_to_the_loop(service):
    def work():
        try:
            service.consume()
        except KeyError:
            raise RuntimeError from None

    in_thread(work)
    assert "of KeyError at" in service.arrive(1).headline


@pytest.mark.parametrize("ending", [SystemExit, None])
def test_a_thread_that_leaves_its_loop_on_purpose_has_not_died(service, ending):
    def work():
        for _ in service.watch(range(99)):
            if ending:
                raise ending
            break
        raise KeyError

    in_thread(work)
    report = service.arrive(1)
    assert report.stalls == () and "died" not in str(report)


def test_the_watchdog_tells_a_death_once(agg, service):
    stalls = []
    watch = _Watch(agg, 10, stalls.append)
    in_thread(service.consume)
    for _ in range(40):
        service.arrive(1, seconds=1)
        watch.look()
    assert [(stall.tag, stall.dead) for stall in stalls] == [("recv", True)]


def test_the_programs_hook_still_gets_a_threads_exception(service, uncaught):
    hook = threading.excepthook
    in_thread(service.consume)
    assert uncaught == [KeyError] and threading.excepthook is hook


def test_asyncio_still_warns_of_an_exception_that_nobody_retrieved(service, caplog):
    WAYS["a task"](service)
    gc.collect()
    assert "exception was never retrieved" in caplog.text


@pytest.mark.parametrize("way", WAYS)
def test_a_dead_consumers_queue_is_not_kept_alive(agg, clock, way, caplog):
    caplog.set_level("CRITICAL", "asyncio")  # A log's record would hold the traceback.
    service = Service(agg, clock)
    inbox = weakref.ref(service.inbox)
    WAYS[way](service)
    del service
    eventually(lambda: gc.collect() >= 0 and inbox() is None)
    agg.snapshot()
    assert not any(handles[0].store is agg._store for handles in list(backlog._readers))


def test_a_thread_that_lives_on_keeps_no_aggregator_open():
    messages = ps.watch(range(3), "recv", aggregator=ps.InMemoryAggregator(), backlog=int)
    handle = weakref.ref(messages._pipestats.probe.handles[0])
    list(messages)
    del messages
    eventually(lambda: backlog._refresh() or (gc.collect() >= 0 and handle() is None))


def test_a_closed_queue_raises_no_warning(agg, clock):
    class Inbox(queue.Queue):
        is_closed = False

        def qsize(self):
            return 1 / 0 if self.is_closed else super().qsize()

    service = Service(agg, clock)
    service.inbox = Inbox()
    in_thread(service.consume)
    agg.snapshot()
    service.inbox.is_closed = True
    assert service.arrive(1).stalls == ()


def test_a_dead_consumers_own_queue_is_a_stall_beside_those_that_are_read(agg, service):
    for n in ps.watch(range(20), "recv", aggregator=agg, backlog=int):
        if n == 1:
            in_thread(service.consume)
        report = service.arrive(2, seconds=1)
    assert [(stall.worker, stall.dead) for stall in report.stalls] == [("reader", True)]
    assert report.problems[0].message.endswith("A consumer has stopped taking it.")


def test_a_death_is_not_blamed_for_another_queue(agg, service, messages, stand):
    next(messages)
    in_thread(service.consume)
    assert stand(range(1, 30)).stalls == ()


def test_a_pools_next_job_on_the_same_wrapper_is_followed(agg, service):
    messages = service.watch(service.clock.paced(0.001, range(99)))

    def work(last):
        for n in messages:
            service.clock.sleep(0.01)
            divmod(1, n - last)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work, 40), pool.submit(work, 43)
    assert [stall.index for stall in service.arrive(1).stalls] == [43]


def test_a_death_may_come_from_the_loop_over_batches(service):
    def take(messages):
        return [next(messages) for _ in range(7)]

    def work():
        messages = service.watch(iter(range(99)))
        while True:
            service.handle(take(messages)[-1])

    in_thread(work)
    assert "of KeyError at" in service.arrive(1).headline


def test_a_slow_consumers_death_is_a_stall_as_soon(service):
    def work():
        for n in service.watch(range(99)):
            service.clock.sleep(300), service.handle(n)

    in_thread(work)
    assert service.arrive(1).verdict == "stalled"


def test_a_dead_consumer_gets_no_advice_on_its_speed(service):
    in_thread(service.consume)
    report = service.arrive(1, seconds=5)
    assert report.verdict == "unknown" and "died" in report.advice[0]
    assert not any(word in str(report) for word in ("stage()", "left there"))


def test_a_tasks_context_is_not_kept(service):
    variable = contextvars.ContextVar("request")

    async def work():
        token = variable.set(value := threading.Event())
        reference = weakref.ref(value)
        for _ in service.watch(range(3)):
            pass
        variable.reset(token)
        del value
        return reference()

    assert asyncio.run(work()) is None


@pytest.mark.parametrize("make", [lambda self: self.qsize, lambda self: lambda: self.qsize()])
@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_function_lasts_as_long_as_its_queue(make, kind):
    inbox = kind()
    inbox.put(0)
    function = weakly(make(inbox))
    assert function()() == 1
    del inbox
    assert function() is None


def test_a_function_of_globals_lasts():
    held = weakly(lambda: len(WAYS))
    assert held()() == 3


def test_a_function_of_local_variables_is_let_go_and_never_copied():
    position, inbox = 0, queue.Queue()
    functions = [lambda: position, lambda own=inbox: own.qsize(), functools.partial(int, 7)]
    held, position = list(map(weakly, functions)), 5
    assert [function()() for function in held] == [5, 0, 7]
    functions.clear()
    assert [function() for function in held] == [None] * 3


def test_a_death_in_a_process_that_has_ended_is_no_stall(agg, service):
    in_thread(service.consume)
    old = service.arrive(3).snapshot["recv"].sections["absences"]
    for _ in ps.watch(range(20), "recv", aggregator=agg, backlog=int):
        service.clock.sleep(1)
        later = agg.snapshot()
    later["recv"].sections["absences"] = old
    report = ps.report(later)
    assert report.stalls == () and "died" not in str(report)


def test_a_library_may_replace_the_class_of_threads(monkeypatch, messages, stand):
    monkeypatch.setattr(threading, "Thread", type("Thread", (threading.Thread,), {}))
    monkeypatch.setattr(deaths, "_fates", weakref.WeakKeyDictionary())
    next(messages)
    assert "has 7 waiting" in stand([7] * 3).headline


def test_prefetch_without_a_backlog_leaves_its_thread_alone(agg):
    def work():
        hook = threading.current_thread()._invoke_excepthook
        with contextlib.closing(ps.prefetch(iter(range(9)), "ahead", aggregator=agg)) as ahead:
            list(ahead)
        same.append(threading.current_thread()._invoke_excepthook is hook)

    same = []
    in_thread(work)
    assert same == [True]
