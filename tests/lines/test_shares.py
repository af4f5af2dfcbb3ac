"""Each line's share, on a fake clock."""

import importlib.util
import itertools
import json
import os
import sys
import time

import pytest

import pipestats as ps
from pipestats.diagnosis import diagnose
from pipestats.stats.lines import Lines
from pipestats.wrap.lines import code
from pipestats.wrap.lines.trace import Trace, running
from tests.lines.conftest import drive


def load(path, source, **names):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    vars(module := importlib.util.module_from_spec(spec)).update(names)
    spec.loader.exec_module(module)
    return module


def test_a_helpers_time_counts_once_and_in_the_helper(agg, burn, stage, shares):
    def helper():
        burn(5)
        return [burn(1) for _ in range(2)]

    def work(number):
        burn(3)
        helper()
        return number

    drive(stage(work))
    assert shares() == {"burn(5)": 50, "burn(3)": 30, "return [burn(1) for _ in range(2)]": 20}
    top, _, inline = ps.report(agg).lines
    line = helper.__code__.co_firstlineno + 1
    assert (top.tag, top.file, top.line, top.function) == ("s", __file__, line, "helper")
    assert inline.function == "helper"


def test_a_function_that_cloudpickle_has_sent_keeps_its_lines(burn, stage, shares):
    def work(number):
        burn(3)
        burn(1)

    work.__code__ = work.__code__.replace(co_filename="<dynamic-code>")
    drive(stage(work))
    assert shares() == {"burn(3)": 75, "burn(1)": 25}


@pytest.mark.parametrize("form", ["generator", "map", "object", "item", "items", "span", "class"])
def test_every_kind_of_stage_has_lines(agg, burn, stage, watch, shares, form):
    def work(number):
        burn(3)
        burn(1)

    def generate():
        for number in range(60):
            burn(3)
            yield number
            burn(1)

    class Source:
        __call__ = __getitem__ = staticmethod(work)
        __iter__ = staticmethod(generate)

        def __getitems__(self, numbers):
            return [work(number) for number in numbers]

    def block(number):
        with ps.span("s", agg, lines=True):
            burn(3)
            burn(1)

    source = watch(Source(), lines=True)
    {
        "generator": lambda: list(stage(generate)()),
        "class": lambda: list(source),
        "map": lambda: list(watch(map(work, range(60)), lines=True)),
        "object": lambda: drive(stage(Source())),
        "item": lambda: drive(source.__getitem__),
        "items": lambda: drive(lambda number: source.__getitems__([number] * 8)),
        "span": lambda: drive(block),
    }[form]()
    assert shares() == {"burn(3)": 75, "burn(1)": 25}


@pytest.mark.parametrize("inner_calls", [2, 300])
def test_a_nested_stages_time_is_its_own(agg, burn, stage, shares, inner_calls):
    @ps.stage("inner", aggregator=agg)
    def inner():
        assert sys.gettrace() is None
        burn(0.05)

    def outer(number):
        burn(2)
        for _ in range(inner_calls):
            inner()

    drive(stage(outer), 30)
    assert shares() == {"burn(2)": 100}
    assert agg.snapshot()["s"].self_seconds == pytest.approx(0.06, rel=1e-3)


def test_a_library_is_followed_one_level(agg, burn, stage, shares, tmp_path):
    packages = tmp_path / "site-packages"
    codec = load(packages / "codec.py", "def decode():\n    burn(6)", burn=burn)
    source = "def get(n):\n    read()\ndef read():\n    burn(2)\n    codec.decode()"
    folder = load(packages / "folder.py", source, burn=burn, codec=codec)
    drive(stage(folder.get, "library"))
    assert shares("library") == {"codec.decode()": 75, "burn(2)": 25}
    drive(stage(lambda number: folder.get(number), "user"))
    (line,) = [line for line in ps.report(agg).lines if line.tag == "user"]
    assert (line.file, round(line.share, 2)) == (__file__, 1)
    assert [(a.source, round(a.share, 2)) for a in line.inside] == [
        ("codec.decode()", 0.75),
        ("burn(2)", 0.25),
    ]


def test_a_line_after_a_caught_exception_gets_its_own_time(burn, stage, shares):
    def fail():
        burn(1)
        raise KeyError

    def work(number):
        try:
            fail()
        except KeyError:
            burn(3)

    drive(stage(work))
    assert shares() == {"burn(3)": 75, "burn(1)": 25}


@pytest.mark.parametrize("turns", [5000, 60_000])
def test_a_tight_loop_causes_few_events_and_hides_no_later_line(
    burn, stage, shares, monkeypatch, turns
):
    events = []

    def work(number):
        total = 0
        for turn in range(turns):
            total += turn
        burn(3)
        burn(1)
        events.extend(one.events + getattr(one, "_all_turns", 0) for one in running.values())

    drive(stage(work), 20)
    assert shares() == {"burn(3)": 75, "burn(1)": 25}
    assert 0 < max(events) < 1000


def test_a_loop_hides_no_line_that_makes_no_call(agg, clock, stage, shares):
    def work(number):
        for turn in range(2000):
            number += turn
        clock.time += 0.003
        clock.time += 0.001

    drive(stage(work), 30)
    assert shares() == {"clock.time += 0.003": 75, "clock.time += 0.001": 25}


def test_too_few_calls_give_no_lines(burn, stage, shares):
    drive(stage(lambda number: burn(1)), 7)
    assert shares() == {}


def test_lines_are_off_by_default_and_for_quick_stages(agg, burn, stage):
    drive(ps.stage(lambda number: burn(1), "off", aggregator=agg))
    drive(stage(lambda number: burn(0.01)))
    assert not any(stats.section(Lines).calls for stats in agg.snapshot().values())
    with pytest.raises(TypeError, match="lines must be True or False"):
        ps.watch([], "s", lines="yes")


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_rare_costly_call_counts_as_rare(agg, burn, stage, shares, is_timed):
    rare = [True]

    def work(number):
        if rare and number > 10 and bool(running) == is_timed:
            rare.pop()
            burn(1000)
        burn(1)

    list(ps.watch(map(stage(work), range(1000)), "loop", aggregator=agg))
    assert shares() == ({"burn(1)": 50, "burn(1000)": 50} if is_timed else {"burn(1)": 50})
    assert ("No line is known for 50%" in str(ps.report(agg))) != is_timed


def test_a_pattern_in_the_data_is_sampled_fairly(burn, stage, shares):
    def work(number):
        if number % 2:
            burn(9)
        burn(1)

    drive(stage(work), 200)
    assert shares() == {"burn(9)": 82, "burn(1)": 18}


def test_what_tracing_adds_is_measuring_and_keeps_to_the_budget(
    agg, clock, burn, stage, monkeypatch
):
    count = Trace._count
    monkeypatch.setattr(Trace, "_count", lambda trace: (burn(0.1), count(trace)))
    timed = stage(lambda number: burn(1))
    drive(timed, 200)
    early = agg.snapshot()
    drive(timed, 20_000)
    whole, late = agg.snapshot()["s"], (agg.snapshot() - early)["s"]
    assert whole.latency_seconds.max == pytest.approx(0.001, rel=0.01)
    assert whole.self_seconds == pytest.approx(20.2, rel=1e-4)
    assert whole.lanes[0].cpu_ns == pytest.approx(whole.lanes[0].sampled_ns, rel=1e-4)
    assert late.section(Lines).calls > 20
    assert 0.001 < late.lanes[0].measuring_ns / 20e9 < 0.006


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="only settrace slows a callee")
def test_a_callee_that_tracing_slows_is_scaled_back(agg, clock, stage, shares, burn):
    def step():
        burn(0.002 if sys.gettrace() else 0.0005)

    def work(number):
        burn(3)
        for _ in range(2000):
            step()

    drive(stage(work), 30)
    assert shares()["burn(3)"] == 75
    assert agg.snapshot()["s"].latency_seconds.max == pytest.approx(0.004, rel=0.01)


SOURCE = "def work(n):\n    burn(3)  # <b>\x1b\n    burn(1)\n"


def test_reports_show_the_saved_source_as_text(agg, burn, stage, watch, tmp_path):
    module = load(tmp_path / "job.py", SOURCE, burn=burn)
    list(watch(map(stage(module.work), range(60)), "loop"))
    saved = agg.snapshot().to_json()
    (tmp_path / "job.py").write_text("secret\n" * 5)
    report = diagnose(ps.Snapshot.from_json(saved))
    assert report.lines == ps.report(agg).lines
    assert "   75%  job.py:2 in work\n          burn(3)  # <b>\\x1b\n   25%  job.py:3" in str(
        report
    )
    assert "<code>    burn(3)  # &lt;b&gt;\\x1b</code>" in report.to_html()
    assert [line["line"] for line in json.loads(report.to_json())["lines"]] == [2, 3]
    with pytest.raises(ValueError, match="wrong band or path"):
        ps.Snapshot.from_json(saved.replace('"22 ', '"x '))


@pytest.mark.parametrize("now", [None, "\n" + SOURCE, SOURCE.replace("3", "4"), "def ("])
def test_a_file_that_changed_since_its_import_gives_no_source(agg, burn, stage, tmp_path, now):
    module = load(path := tmp_path / "job.py", SOURCE, burn=burn)
    path.unlink() if now is None else path.write_text(now)
    drive(stage(module.work))
    assert [(line.line, line.source) for line in ps.report(agg).lines] == [(2, ""), (3, "")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells when a program began")
@pytest.mark.parametrize(("age", "compilations"), [(0, 1), (6, 0)])
def test_a_file_is_compiled_again_only_if_it_is_newer_than_the_program_and_then_once(
    agg, burn, stage, tmp_path, monkeypatch, age, compilations
):
    source = "def helper():\n    burn(5)\n\ndef work(number):\n    burn(3)\n    helper()\n"
    module = load(path := tmp_path / "job.py", f"{source}# {age}\n", burn=burn)
    os.utime(path, (0, code.program_start() - age))
    compiled, original = [], code.compile_quietly
    monkeypatch.setattr(code, "compile_quietly", lambda s: compiled.append(s) or original(s))
    drive(stage(module.work))
    assert [line.source for line in ps.report(agg).lines] == ["burn(5)", "burn(3)"]
    assert compiled.count(path.read_text()) == compilations


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells when a program began")
def test_a_forked_worker_counts_from_its_programs_start(script):
    before = time.time()
    done = script("""
        import os, time
        first_line = time.time()
        from pipestats.disk.system import program_start
        if not os.fork():
            print(first_line, program_start(), flush=True)
            os._exit(0)
        os.wait()
    """)
    first_line, start = map(float, done.stdout.split())
    assert before - 0.02 <= start <= first_line  # The kernel counts in hundredths of a second.


def test_snapshots_merge_and_subtract(agg, burn, stage, shares):
    def work(number):
        if number < 0:
            burn(2)
        else:
            burn(3)

    timed = stage(work)
    drive(lambda number: timed(-1), 600)
    early = agg.snapshot()
    drive(timed, 2000)
    window = agg.snapshot() - early
    top = diagnose(window).lines[0]
    assert (top.source, round(top.share, 1)) == ("burn(3)", 1)
    calls = [one["s"].section(Lines).calls for one in (early, window, early + window)]
    assert calls[0] + calls[1] == calls[2] == agg.snapshot()["s"].section(Lines).calls


def test_a_slow_loops_own_work_shows_its_lines(agg, burn, stage, watch):
    def write(number):
        burn(5)

    timed = stage(write, "write")
    for number in watch(range(60), "read"):
        timed(number)
    assert 'in "write":\n  100%  test_shares.py' in str(ps.report(agg))


def test_a_wait_for_a_core_is_spread_over_the_lines(clock, burn, stage, shares):
    def work(number):
        burn(3)
        burn(1), state.update(time=clock.time + 0.02, starved=clock.starved + 0.02)

    state = vars(clock)
    drive(stage(work))
    assert list(shares().values()) == [75, 25]
    assert next(iter(shares())) == "burn(3)"


def test_the_cost_of_tracing_is_not_blamed_on_sizing(agg, burn, watch, monkeypatch):
    count = Trace._count
    monkeypatch.setattr(Trace, "_count", lambda trace: (burn(2), count(trace)))
    list(watch(map(lambda number: burn(1), range(60)), lines=True))  # noqa: C417
    report = ps.report(agg)
    assert report.measuring_seconds > 0.04
    assert "It cost most" not in str(report)


def test_a_line_that_calls_a_library_thousands_of_times(burn, stage, shares, tmp_path):
    source = "def parse():\n" + "    burn(0.01)\n" * 30
    library = load(tmp_path / "site-packages" / "dates.py", source, burn=burn)

    def work(number):
        list(itertools.starmap(library.parse, [()] * 1200))
        burn(120)

    drive(stage(work), calls=14)
    share = next(share for source, share in shares().items() if "starmap" in source)
    assert share == pytest.approx(75, abs=3)  # settrace charges a little for its own events.
