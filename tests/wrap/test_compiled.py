"""The compiled hot path against the Python one, on which `make test-pure` runs the other tests."""

import dataclasses
import gc
import inspect
import itertools
import os
import pickle
import platform
import sys
import traceback
import weakref

import cloudpickle
import pytest

import pipestats as ps
from pipestats.compiled import compiled
from pipestats.notices import is_set
from pipestats.wrap import hot_path

needs_it = pytest.mark.skipif(not compiled("pipestats.wrap._hot_path"), reason="it isn't in use")


@pytest.mark.skipif(
    os.environ.get("CI") != "true" or is_set("PIPESTATS_PURE_PYTHON"),
    reason="only CI is sure to have a compiler",
)
def test_the_install_has_built_the_modules():
    assert compiled("pipestats.wrap._hot_path") and compiled("pipestats.measure._size")
    assert compiled("pipestats.measure._floats") or platform.machine() != "x86_64"


PROGRAM = """
import random, sys, time, types, warnings
clock = [1024.0]
time.perf_counter = lambda: clock[0]
import numpy as np
import pipestats as ps
from pipestats.wrap.hot_path import measured_next
warnings.simplefilter("ignore")
rng = random.Random(0)
KINDS = [b"ab", "é", np.ones(3), np.ones(2, "U3"), {"a": [1, 2.0]}, [np.nan], iter([]), 2**70]

def make(*arguments, **keywords):
    clock[0] += rng.randrange(1, 64) / 2**20
    if rng.random() < 0.01:
        raise rng.choice([KeyError, OSError])
    return rng.choice(KINDS)

class Data:
    __getitem__ = __next__ = make
    def __iter__(self): return self
    def __len__(self): return 100

rows, data = ps.watch(Data(), "rows", rows=lambda _: 3), ps.watch(Data(), "data")
inner = ps.stage(make, "inner", on_nonfinite="count", by=lambda x: type(x).__name__)

@ps.stage("outer")
def outer(n):
    return [inner(), inner(n, 1), inner(k=n), data[n % 100], next(rows)][n % 5]

for n in range(6000):
    try:
        outer(n)
    except (KeyError, OSError):
        pass
for tag, s in ps.snapshot().items():
    print(tag, s.elements, s.rows, s.errors, s.unsized, s.nan, s.size_bytes.sum, s.self_seconds)
    print(s.latency_seconds.sum, [(one.index, one.seconds) for one in s.slowest], s.groups)
print([(p.kind, p.tag, p.index, p.count) for p in ps.report().problems])
print(type(measured_next) is types.FunctionType, file=sys.stderr)
"""


@needs_it
def test_both_record_the_same(script):
    quick, plain = (script(PROGRAM, env={"PIPESTATS_PURE_PYTHON": pure}) for pure in "01")
    assert (quick.stderr.split(), plain.stderr.split()) == (["False"], ["True"])
    assert quick.stdout == plain.stdout
    assert "outer 5" in quick.stdout and "('error', 'inner'" in quick.stdout


def hot(agg, function, **options):
    stage = ps.stage(function, "s", aggregator=agg, **options)
    for _ in range(50):
        stage(0)
    assert stage._pipestats.hot_lanes
    return stage


@pytest.mark.parametrize(
    "outcome", [b"sized", iter([]), KeyError], ids=["sized", "unsized", "error"]
)
@pytest.mark.filterwarnings("ignore::pipestats.PipestatsWarning")
def test_no_reference_is_lost_or_kept(agg, clock, outcome):
    def work(argument):
        if argument and outcome is KeyError:
            raise KeyError
        return outcome

    def counts():
        for _ in range(1000):
            try:  # noqa: SIM105
                stage(argument)
            except KeyError:
                pass
        gc.collect()
        return [sys.getrefcount(one) for one in (*held, *map(type, held))]

    stage, argument = hot(agg, work, rows=lambda _: 2), object()
    (lane,) = stage._pipestats.hot_lanes.values()
    held = (
        work,
        outcome,
        argument,
        clock,
        stage._pipestats,
        lane,
        lane.context,
        hot_path._stage,
    )
    before, blocks = counts(), sys.getallocatedblocks()
    assert all(abs(old - new) < 100 for old, new in zip(before, counts(), strict=True))
    assert sys.getallocatedblocks() - blocks < 900


def test_an_error_keeps_its_context_and_frees_its_frames(agg, clock):
    def work(argument):
        try:
            return argument and {}[0]
        except KeyError:
            raise OSError from None

    def call(argument):
        try:
            raise ValueError
        except ValueError:
            try:
                stage(argument)
            except OSError as error:
                names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
                return type(error.__context__), names[0], names[-1]

    stage, argument = hot(agg, work), {1}
    reference = weakref.ref(argument)
    gc.disable()
    try:
        assert call(argument) == (KeyError, "call", "work")
        del argument
        assert reference() is None
    finally:
        gc.enable()


def test_an_error_that_takes_no_attributes_passes(agg, clock):
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        number: int

    def work(number):
        if number:
            raise FrozenError(number)

    stage = hot(agg, work)
    with pytest.raises(FrozenError):
        stage(1)
    assert agg.snapshot()["s"].errors == 1


def test_a_wrappers_methods_pass_for_pythons(agg, watch):
    numbers, stage = watch(iter(range(9)), "w"), ps.stage(abs, "s", aggregator=agg)
    for pickler in (pickle, cloudpickle):
        assert pickle.loads(pickler.dumps(numbers.__next__))() == 0
    assert pickle.loads(cloudpickle.dumps(stage.__call__))(-2) == 2
    assert weakref.WeakMethod(numbers.__next__)()() == 0
    assert inspect.getsource(stage.__call__).startswith("def measured_call")


@needs_it
def test_a_recursive_stage_gets_as_deep_as_in_python(script):
    program = """
        import pipestats as ps
        @ps.stage("s")
        def descend(depth):
            global deepest
            deepest = depth
            descend(depth + 1)
        try:
            descend(0)
        except RecursionError:
            print(deepest)
        """
    quick, plain = (int(script(program, env={"PIPESTATS_PURE_PYTHON": p}).stdout) for p in "01")
    assert quick >= plain > 100


@needs_it
@pytest.mark.filterwarnings("ignore::pipestats.PipestatsWarning")
@pytest.mark.parametrize("wrong", [None, -1, 2**70, memoryview(b""), "missing"])
def test_a_wrong_value_in_a_slot_is_no_crash(clock, wrong):
    names = "began context ends head index inners limit sizes starts used"
    places = [*itertools.product([True], names.split()), (False, "sizes"), (False, "hot_lanes")]
    outcomes = set()
    for in_lane, name in places:
        stage = hot(ps.InMemoryAggregator(), lambda _: b"")
        (lane,) = stage._pipestats.hot_lanes.values()
        owner = lane if in_lane else stage._pipestats
        right = getattr(owner, name)
        delattr(owner, name) if wrong == "missing" else setattr(owner, name, wrong)
        try:
            outcomes.add(stage(0))
        except Exception:
            outcomes.add("raised")
        setattr(owner, name, right)
    assert outcomes == {b"", "raised"}
