"""Generators and other iterators: resuming, errors, positions and threads."""

import copy
import inspect
import itertools
import math
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

from tests.wrap.sources import Flaky, Rewinding

pytestmark = pytest.mark.usefixtures("either_path")


def echo(log):
    try:
        while (sent := (yield len(log))) != "stop":
            log.append(sent)
    except KeyError:
        yield "caught"
    finally:
        log.append("finally")
    return "result"


def test_a_generator_gets_send_and_gives_its_return_value(watch, stats):
    def outer(inner):
        yield (yield from inner)

    log = []
    watched = watch(echo(log))
    assert inspect.isgenerator(watched)
    assert (watched.__name__, inspect.getgeneratorstate(watched)) == ("echo", "GEN_CREATED")
    driver = outer(watched)
    assert [next(driver), driver.send("a"), driver.send("stop")] == [0, 1, "result"]
    assert log == ["a", "finally"]
    assert (stats().elements, stats().errors) == (2, 0)


def test_a_generator_gets_throw_and_close(watch, stats):
    log = []
    watched = watch(echo(log))
    next(watched)
    assert watched.throw(KeyError()) == "caught"
    watched.close()
    assert (log, list(watched)) == (["finally"], [])
    assert (stats().elements, stats().errors) == (2, 0)


def test_another_types_send_is_no_element(watch, stats):
    class Channel(Rewinding):
        def send(self, message):
            return len(message)

    assert watch(Channel([])).send(message="abc") == 3
    assert stats().elements == 0


def test_break_leaves_the_rest_in_place(watch, stats):
    source = (value for value in [0.0, 1.0, 2.0, math.nan, 4.0])
    watched = watch(source, on_nonfinite="count")
    for _ in watched:
        break
    assert len(list(itertools.islice(watched, 3))) == 3
    del watched
    assert list(source) == [4.0]
    assert stats().first_nonfinite.index == 3


def test_a_dropped_pass_is_finalized_at_once(watch):
    log = []

    class Source:
        def __iter__(self):
            return echo(log)

    watched = watch(Source())
    for _ in watched:
        break
    assert log == ["finally"]


def test_no_element_is_kept(watch):
    watched = watch((np.zeros(2) for _ in range(9)), on_nonfinite="count")
    element = weakref.ref(next(watched))
    assert element() is None


def test_an_iterator_goes_on_after_an_error(watch, stats):
    def drain(iterator):
        seen = []
        for _ in range(9):
            try:
                seen.append(next(iterator))
            except OSError as error:
                seen.append(repr(error))
        return seen

    assert drain(watch(Flaky())) == drain(Flaky())
    assert (stats().elements, stats().errors) == (6, 3)


def test_an_error_in_iter_passes_and_counts(watch, stats):
    error = OSError("no such shard")

    class Broken:
        def __iter__(self):
            raise error

    with pytest.raises(OSError) as caught:
        list(watch(Broken()))
    assert caught.value is error
    assert (stats().elements, stats().errors) == (0, 1)


@pytest.mark.parametrize("taken", [1, 2, 9])
def test_an_index_starts_again_when_the_iterator_rewinds(taken, watch, stats):
    watched = watch(Rewinding([0.0, 1.0, math.inf]), on_nonfinite="count")
    list(itertools.islice(watched, taken))
    list(watched)
    assert {finding.index for finding in stats().findings} == {2}


def test_an_index_goes_on_when_iter_does_not_rewind(watch, stats):
    class Checked(Rewinding):
        def __iter__(self):
            assert self.values
            return self

    watched = watch(Checked([0.0, 1.0, math.inf]), on_nonfinite="count")
    next(watched)
    list(watched)
    assert stats().first_nonfinite.index == 2


def test_two_passes_at_once_have_their_own_positions(watch, stats):
    watched = watch([0.0, math.nan], on_nonfinite="count")
    assert len([(a, b) for a in watched for b in watched]) == 4
    assert [finding.index for finding in stats().findings] == [1, 1, 1]


def test_threads_share_an_iterator(watch, stats):
    watched, parts = watch(iter(range(20_000))), [[] for _ in range(4)]
    threads = [threading.Thread(target=part.extend, args=(watched,)) for part in parts]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(itertools.chain(*parts)) == list(range(20_000))
    assert (stats().elements, stats().size_bytes.sum) == (20_000, 160_000)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_an_iterator_resumes_and_is_measured(clone, watch, stats):
    watched = watch(iter([0.0, 1.0, math.inf]), on_nonfinite="count")
    next(watched)
    assert list(clone(watched)) == list(watched) == [1.0, math.inf]
    assert stats().elements == 5
    assert [finding.index for finding in stats().findings] == [2, 2]
