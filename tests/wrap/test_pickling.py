"""A wrapper pickles wherever what it wraps did, and its copy goes on counting."""

import copy
import functools
import math
import pickle
import sys
import threading

import cloudpickle
import pytest

import pipestats as ps
from tests.wrap.sources import Bulk, Chained
from tests.wrap.test_stage import Shift

AGG = ps.InMemoryAggregator()
CLONES = {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "protocol 2": lambda x: pickle.loads(pickle.dumps(x, 2)),
    "cloudpickle": lambda x: pickle.loads(cloudpickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
}
each_clone = pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)


@ps.stage("outer", aggregator=AGG)
@ps.stage("inner", aggregator=AGG)
def stacked(x):
    return x


@ps.stage("cached", aggregator=AGG)
@functools.cache
def cached(x):
    return x


class Owner:
    @ps.stage("method", aggregator=AGG)
    def method(self, x):
        return x

    @classmethod
    @ps.stage("class method", aggregator=AGG)
    def build(cls, x):
        return x


@each_clone
def test_a_decorated_function_is_pickled_by_name(clone):
    for function in (stacked, ps.unwrap(stacked), cached, Owner.method):
        assert clone(function) is function
    before = AGG.snapshot()
    assert clone(Owner().method)(1) == clone(Owner.build)(1) == 1
    window = AGG.snapshot() - before
    assert window["method"].elements == window["class method"].elements == 1


@each_clone
@pytest.mark.parametrize(
    "fn",
    [abs, stacked, Shift(0), Shift(0).__call__, functools.partial(abs), float],
    ids=["builtin", "stage", "object", "method", "partial", "class"],
)
def test_a_copy_of_a_stage_counts(fn, clone, agg):
    assert clone(ps.stage(fn, "s", aggregator=agg))(2) == 2
    assert agg.snapshot()["s"].elements == 1


def test_a_second_stage_over_a_decorated_function_keeps_its_own_options():
    strict = ps.stage(ps.unwrap(stacked), "outer", aggregator=AGG, on_nonfinite="raise")
    with pytest.raises(ps.NonFiniteError):
        CLONES["pickle"](strict)(math.nan)


@each_clone
def test_a_copy_of_a_dataset_counts(clone, agg):
    source = Chained()
    twin = clone(ps.watch(source, "s", aggregator=agg, rows=lambda _: 2)).with_length(2)
    assert (list(twin), source.length) == ([0, 1], 4)
    assert agg.snapshot()["s"].rows == 4


def test_bound_methods_pickle_as_a_pool_needs(agg):
    clone, watched = CLONES["pickle"], ps.watch(Bulk(), "s", aggregator=agg)
    assert (clone(watched.__getitem__)(3), clone(watched.__len__)()) == (9, 4)
    assert clone(watched.__getitems__)([0]) == [1.0]
    assert clone(ps.watch(Chained(), "s", aggregator=agg).doubled)() == [0, 2, 8, 18]
    assert agg.snapshot()["s"].elements == 2


def test_what_did_not_pickle_still_does_not(agg):
    with pytest.raises(TypeError, match="generator"):
        pickle.dumps(ps.watch((n for n in ()), "s", aggregator=agg))


def test_cloudpickle_takes_a_local_recursive_function(agg):
    @ps.stage("s", aggregator=agg)
    def factorial(n: int, *, base=1):
        """n!"""
        return n * factorial(n - 1) if n else base

    twin = CLONES["cloudpickle"](factorial)
    assert (twin(3), twin.__name__, twin.__kwdefaults__) == (6, "factorial", {"base": 1})
    assert agg.snapshot()["s"].elements == 4


def test_cloudpickle_sends_a_registered_module_by_value():
    module = sys.modules[__name__]
    cloudpickle.register_pickle_by_value(module)
    try:
        twin = CLONES["cloudpickle"](stacked)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    assert twin is not stacked
    assert twin(1) == 1


class Files:
    """Its stage's options lead back to it."""

    def __init__(self, agg, closure):
        self.payload, self.shard = bytes(100_000), "parent"
        key = (lambda element: self.name(element)) if closure else self.name
        self.read = ps.stage(float, "s", aggregator=agg, on_nonfinite="count", key=key)

    def name(self, element):
        return self.shard


@pytest.mark.parametrize(("closure", "copies", "key"), [(False, 1, "worker"), (True, 2, "parent")])
def test_an_option_may_refer_to_its_wrappers_owner(closure, copies, key, agg):
    data = pickle.dumps(Files(agg, closure))
    assert len(data) // 100_000 == copies
    twin = pickle.loads(data)
    twin.shard = "worker"
    twin.read("nan")
    assert agg.snapshot()["s"].first_nonfinite.key == key


def test_an_option_that_cannot_be_pickled_is_a_failure_not_an_error(agg):
    lock = threading.Lock()
    watched = ps.watch([1, 2], "s", aggregator=agg, rows=lambda _: lock.locked())
    with pytest.warns(ps.PipestatsWarning, match="rows= could not be pickled"):
        assert list(CLONES["pickle"](watched)) == [1, 2]
    assert (agg.snapshot()["s"].elements, agg.snapshot()["s"].failures) == (2, 2)


def test_a_scripts_stages_go_by_value_to_a_program_that_cannot_import_it(script):
    done = script(
        """
        import functools, pickle, subprocess, sys
        import cloudpickle
        import pipestats as ps

        agg = ps.InMemoryAggregator()

        @ps.stage("s", aggregator=agg)
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        @ps.stage("cached", aggregator=agg)
        @functools.cache
        def cached(n):
            return n

        assert pickle.loads(cloudpickle.dumps(cached)) is cached
        other = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(3))"
        subprocess.run([sys.executable, "-c", other], input=cloudpickle.dumps(factorial))
        print(agg.snapshot()["s"].elements)
        """
    )
    assert done.stdout.split() == ["6", "4"], done.stderr


SPAWNING = """
import multiprocessing, threading
import pipestats as ps

@ps.stage("decorated", by=lambda x: "all")
def decorated(x):
    return x + 1

def rebound(x):
    return 2 * x

class Locked(ps.StatsAggregator):
    def __init__(self):
        self.lock = threading.Lock()

    def record(self, measurement):
        pass

class Shared(ps.StatsAggregator):
    def __init__(self, context):
        self.total, self.queue = context.Value("i"), context.SimpleQueue()

    def record(self, measurement):
        self.total.value += measurement.rows
        self.queue.put(measurement.tag)

def work(source, *functions):
    for x in source:
        for function in functions:
            x = function(x)
        print(x)

if __name__ == "__main__":
    class Guarded(ps.StatsAggregator):
        def record(self, measurement):
            print("recorded", measurement.tag)

    def three(element):
        return 3

    context = multiprocessing.get_context("spawn")
    shared, default = Shared(context), ps.default_aggregator()
    source = ps.watch([1], "read", aggregator=[default, Locked(), Guarded(), shared], rows=three)
    rebound = ps.stage(rebound, "rebound", aggregator=[default, shared], size=lambda x: x)
    worker = context.Process(target=work, args=(source, decorated, rebound))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert (shared.total.value, shared.queue.get()) == (4, "read")
    stats = ps.snapshot()
    assert (stats["read"].rows, stats["read"].failures) == (3, 1)
    assert stats["decorated"].groups["all"].elements == 1
    assert stats["rebound"].size_bytes.sum == 4
"""


def test_a_spawned_worker_takes_any_option_and_any_aggregator(script):
    done = script(SPAWNING)
    assert done.stdout.splitlines() == ["recorded read", "4"]
    assert done.stderr.count("could not be pickled") == 1
