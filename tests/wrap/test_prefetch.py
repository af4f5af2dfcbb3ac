import contextvars
import copy
import gc
import itertools
import math
import os
import pickle
import threading

import pytest

import pipestats as ps
from tests.conftest import eventually
from tests.wrap.sources import Flaky, Rewinding, Squares


@pytest.fixture
def prefetch(agg):
    eventually(lambda: not threads())  # an earlier test's may still be ending
    return lambda source, **options: ps.prefetch(source, "s", aggregator=agg, **options)


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "prefetch s"]


@pytest.mark.parametrize("source", [range(700), Squares(), Rewinding([1, 2]), []])
def test_every_pass_gives_the_same_elements(source, prefetch, stats):
    expected, ahead = list(source), prefetch(source)
    assert [list(ahead), list(ahead)] == [expected, expected]
    assert (stats().elements, stats().errors) == (2 * len(expected), 0)
    assert ps.unwrap(ahead) is source


def test_it_has_a_length_only_if_the_source_has(prefetch):
    assert len(prefetch([1, 2])) == 2
    assert not hasattr(prefetch(iter([1, 2])), "__len__")


def test_a_generators_return_value_arrives(prefetch):
    def source():
        yield 1
        return "done"

    def outer():
        yield (yield from prefetch(source()))

    assert list(outer()) == [1, "done"]


def test_it_reads_no_further_ahead_than_its_depth(prefetch, stats):
    counter = itertools.count()
    ahead = prefetch(counter, depth=3)
    assert not threads()
    next(ahead)
    eventually(lambda: stats().buffer.size == 3)
    ahead.close()
    assert next(counter) == 4
    assert (stats().buffer.size, stats().buffer.capacity, stats().elements) == (0, 3, 1)


def test_utilization_is_how_full_the_consumer_found_the_buffer(prefetch, stats):
    ahead = prefetch(itertools.count(), depth=4)
    for _ in range(10):
        next(ahead)
        eventually(lambda: stats().buffer.size == 4)
    assert stats().buffer.utilization == 0.9  # the first read finds it empty


def test_the_streams_end_takes_no_place_in_the_buffer(prefetch, stats):
    ahead = prefetch(iter([1, 2]), depth=4)
    next(ahead)
    eventually(lambda: not threads())
    assert stats().buffer.size == 1


def test_capacity_counts_once_whoever_reads(prefetch, stats):
    ahead = prefetch(itertools.count(), depth=3)
    next(ahead)
    reader = threading.Thread(target=next, args=(ahead,))
    reader.start()
    reader.join()
    assert (stats().buffer.capacity, stats().elements) == (3, 2)


def test_the_buffer_is_still_shown_after_many_elements(prefetch, stats):
    ahead = prefetch(itertools.count(), depth=3)
    list(itertools.islice(ahead, 3000))
    eventually(lambda: (stats().buffer.size, stats().buffer.capacity) == (3, 3))
    assert stats().buffer.room == 3 * stats().elements


def test_errors_arrive_in_order_and_the_stream_goes_on(prefetch, stats):
    ahead, seen = prefetch(Flaky(), depth=9), []
    for _ in range(10):
        try:
            seen.append(next(ahead, "end"))
        except OSError as error:
            seen.append(f"error {error}")
    assert seen == [0, 1, "error 2", 3, 4, "error 5", 6, 7, "error 8", "end"]
    assert (stats().elements, stats().errors) == (6, 3)


@pytest.mark.parametrize("error", [OSError(), SystemExit(3)], ids=repr)
def test_an_error_in_iter_reaches_the_consumer(error, prefetch):
    class Broken:
        def __iter__(self):
            raise error

    with pytest.raises(type(error)) as caught:
        list(prefetch(Broken()))
    assert caught.value is error


def test_a_finding_has_its_position(prefetch):
    with pytest.raises(ps.NonFiniteError) as caught:
        list(prefetch([0.0, 1.0, math.nan], on_nonfinite="raise"))
    assert caught.value.finding.index == 2


@pytest.mark.parametrize("fails", [False, True])
def test_no_thread_outlives_a_dropped_iterator(fails, prefetch, no_collector):
    ahead = prefetch(1 // n for n in itertools.count(0 if fails else 1))
    try:
        next(ahead)
    except ZeroDivisionError:
        assert fails
    running = threads()
    del ahead
    for thread in running:
        thread.join(30)
    assert not threads()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_break_keeps_an_iterators_place(prefetch):
    ahead = prefetch(iter(range(9)))
    for _ in ahead:
        break
    assert list(ahead) == list(range(1, 9))


def test_a_new_pass_waits_until_an_abandoned_one_has_left_the_source(prefetch):
    log, release = [], threading.Event()

    class Source:
        def __iter__(self):
            log.append("open")
            yield 1
            log.append("reading")
            release.wait(30)
            log.append("read")
            yield 2

    ahead = prefetch(Source())
    for _ in ahead:
        eventually(lambda: "reading" in log)
        break
    timer = threading.Timer(0.05, release.set)
    timer.start()
    assert list(ahead) == [1, 2]
    assert log == ["open", "reading", "read"] * 2


def test_a_dropped_pass_is_in_flight_only_while_another_waits_for_it(prefetch, agg):
    release = threading.Event()
    read = ps.stage(lambda n: n and release.wait(30), "read", aggregator=agg)

    class Source:
        def __iter__(self):
            return map(read, range(2))

    def flying():
        return {call.tag for call in agg.snapshot().in_flight}

    ahead = prefetch(Source())
    for _ in ahead:
        eventually(lambda: flying() == {"read"})
        break
    assert not flying()
    again = threading.Thread(target=list, args=(ahead,))
    again.start()
    eventually(lambda: flying() == {"read", "s"})
    release.set()
    again.join()


def test_the_thread_after_an_abandoned_one_shows_its_calls(prefetch, agg):
    for _ in range(2):
        release = threading.Event()
        ahead = prefetch(ps.watch(map(release.wait, [0, 30]), "read", aggregator=agg))
        next(ahead)
        eventually(lambda: [(c.tag, c.index) for c in agg.snapshot().in_flight] == [("read", 1)])
        del ahead
        release.set()
        eventually(lambda: not threads())


@pytest.mark.parametrize("started", [False, True])
def test_close_closes_the_source(started, prefetch):
    source = (n for n in itertools.count())
    ahead = prefetch(source)
    if started:
        next(ahead)
    ahead.close()
    eventually(lambda: source.gi_frame is None)
    assert list(ahead) == []


def test_threads_share_it(prefetch, stats):
    ahead, parts = prefetch(iter(range(600))), [[], [], []]
    readers = [threading.Thread(target=part.extend, args=(ahead,)) for part in parts]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert sorted(itertools.chain(*parts)) == list(range(600))
    assert stats().elements == 600


def test_the_source_sees_the_consumers_context_variables(prefetch):
    variable = contextvars.ContextVar("variable", default="unset")
    ahead = prefetch(variable.get() for _ in range(1))
    variable.set("set")
    assert list(ahead) == ["set"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_is_copied_until_it_has_started(clone, prefetch, stats):
    ahead = prefetch(iter([1, 2]))
    assert list(clone(ahead)) == list(clone(prefetch([1, 2]))) == [1, 2]
    assert stats().elements == 4
    next(ahead)
    with pytest.raises(TypeError, match="once it has started"):
        clone(ahead)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_it_works_or_says_why_and_exit_is_not_held_up(script):
    done = script(
        """
        import os, sys, threading
        import pipestats as ps

        unstarted = ps.prefetch(iter([1, 2]), "unstarted")
        blocked = (n or threading.Event().wait() for n in [1, 0])
        started = ps.prefetch(blocked, "started")
        next(started)
        if os.fork() == 0:
            print(list(unstarted))
            try:
                next(started)
            except RuntimeError as error:
                print(error)
            sys.exit()
        os.wait()
        print(ps.snapshot()["unstarted"].elements)
        """
    )
    first, second, third = done.stdout.splitlines()
    assert (first, third) == ("[1, 2]", "2")
    assert "started before a fork" in second
