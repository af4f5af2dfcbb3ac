"""Timing lines changes nothing in the program, and steps aside for other tools."""

import cProfile
import gc
import io
import pdb
import sys
import threading
import warnings
import weakref

import pytest

import pipestats as ps
from pipestats.stats.lines import Lines
from pipestats.wrap.lines.trace import running
from tests.lines.conftest import drive


class Big:
    pass


@pytest.fixture(autouse=True)
def _leaves_nothing():
    gc.disable()
    yield
    gc.enable()
    assert (sys.gettrace(), sys.getprofile(), running) == (None, None, {})
    assert not hasattr(sys, "monitoring") or not any(map(sys.monitoring.get_tool, range(6)))


def timed_calls(agg):
    return agg.snapshot()["s"].section(Lines).calls


def test_no_local_outlives_its_use(agg, burn, watch):
    made = []

    def make():
        made.append(weakref.ref(big := Big()))
        return big

    def generate():
        for number in range(60):
            big = make()
            burn(1)
            del big
            assert made[-1]() is None
            yield (box := [make()]).pop()
            assert not box and number >= 0

    source = watch(generator := generate(), lines=True, size=None)
    for _ in range(59):
        next(source)
        assert not any(reference() for reference in made)
        assert generator.gi_frame.f_trace is None
    assert timed_calls(agg) >= 5


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, StopIteration])
def test_an_exception_passes_as_it_is(agg, burn, stage, error):
    traced = []

    def work(number):
        burn(1)
        for turn in range(1000):
            if running and turn == 900:
                traced.append(number)
                raise error(number)

    timed, caught = stage(work), []
    for number in range(40):
        try:
            timed(number)
        except error as raised:
            caught += raised.args
            assert (sys.gettrace(), sys.getprofile(), raised.__context__) == (None, None, None)
    assert caught == traced != []


def test_an_interrupt_at_any_point_leaves_tracing_off(clock, burn, monkeypatch):
    def work(number):
        inner()
        for turn in range(400):
            number += turn
        burn(1)

    left = [0]

    def interrupting():
        left[0] -= bool(running)
        if running and left[0] == 0:
            raise KeyboardInterrupt
        return clock.time

    for name, module in list(sys.modules.items()):
        if name.startswith("pipestats.wrap") and hasattr(module, "now"):
            monkeypatch.setattr(module, "now", interrupting)
    interrupts = 0
    for position in [*range(1, 40), *range(40, 500, 9)]:
        agg, left[0] = ps.InMemoryAggregator(), -1
        inner = ps.stage(lambda: None, "inner", aggregator=agg)
        timed = ps.stage(work, "s", aggregator=agg, lines=True)
        left[0] = position
        try:
            drive(timed, 8)
        except KeyboardInterrupt:
            interrupts += 1
        assert (sys.gettrace(), sys.getprofile(), running) == (None, None, {})
    assert interrupts > 40


def test_code_that_reads_its_locals_sees_no_change(burn, stage):
    def work(first, second=2):
        burn(1)
        names = []
        for name in locals():
            names.append(name)
        return set(names)

    assert drive(stage(work)) == drive(work)


def test_a_generator_may_yield_inside_a_span(agg, burn, stage):
    def generate():
        for number in range(40):
            with ps.span("s", agg, lines=True):
                burn(1)
                yield number

    for _ in generate():
        assert sys.gettrace() is None
        burn(1)
    assert timed_calls(agg) == 0
    assert agg.snapshot()["s"].latency_seconds.min == pytest.approx(0.002, rel=1e-3)


def test_another_threads_lines_are_not_counted(agg, burn, stage, shares):
    def work(number):
        if number is None:
            return burn(3)
        thread = threading.Thread(target=work, args=(None,))
        thread.start(), thread.join()

    drive(stage(work), 30)
    assert shares() == {"thread.start(), thread.join()": 100}


def test_it_steps_aside_for_a_profiler(agg, burn, stage):
    with cProfile.Profile() as profile:
        drive(stage(lambda number: burn(1)))
    assert timed_calls(agg) == 0
    assert [one.callcount for one in profile.getstats() if one.code is burn.__code__] == [60]


def test_it_steps_aside_for_coverage(agg, burn, stage):
    coverage = pytest.importorskip("coverage").Coverage(None, include=__file__, config_file=False)

    def work(number):
        burn(1)
        if number == 20:
            burn(2)

    coverage.start()
    try:
        drive(stage(work))
    finally:
        coverage.stop()
    assert timed_calls(agg) == 0
    assert work.__code__.co_firstlineno + 3 in coverage.get_data().lines(__file__)


@pytest.mark.parametrize("turns", [0, 2000])
def test_a_debugger_can_start_in_a_timed_call(burn, stage, turns):
    output, commands = io.StringIO(), io.StringIO("next\nnext\np marker\ncontinue\n")
    debuggers = [pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False)]

    def work(number):
        burn(1)
        for turn in range(turns):
            number += abs(turn)
        if running and debuggers:
            debuggers.pop().set_trace()
            marker = "before"
            marker = "after"
            marker += ""
        return number

    drive(stage(work), 20)
    assert '-> marker = "after"' in output.getvalue()


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_files_syntax_warnings_do_not_come_again(burn, stage, shares, tmp_path, action):
    source = "def load(n):\n    burn(5)\n    return n is 1\n"
    (file := tmp_path / "loading.py").write_text(source)
    with pytest.warns(SyntaxWarning):
        exec(compile(source, str(file), "exec"), scope := {"burn": burn})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        before = list(warnings.filters)
        drive(stage(scope["load"]))
        assert (caught, warnings.filters) == ([], before)
    assert shares() == {"burn(5)": 100}
