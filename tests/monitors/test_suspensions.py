"""Time for which the program was suspended is nobody's."""

import ctypes
import json
import os
import signal
import subprocess
import sys

import pytest

import pipestats as ps
from pipestats.store import Reader, assemble, suspensions
from tests.conftest import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the evidence is Linux's")


def suspend(agg, clock, seconds):
    suspensions.note(agg._store.path, clock.time, clock.time + seconds)
    clock.sleep(seconds)


@pytest.mark.parametrize("count", [100, 300])
@pytest.mark.parametrize("where", ["stage", "loop"])
@pytest.mark.parametrize("at", [3, 50, 99])
def test_a_suspension_is_in_no_counter(agg, watch, stats, clock, count, where, at):
    @ps.stage("decode", aggregator=agg)
    def decode(number):
        clock.burn(0.001)
        if (where, number) == ("stage", at):
            suspend(agg, clock, 60)
        return number

    monitor = ps.ThroughputMonitor(every_n_steps=20, max_slowdown=2, action="raise")
    with ps.Run([monitor], agg) as run:
        for number in run.steps(watch(map(decode, range(count)))):
            clock.sleep(0.009)
            if (where, number) == ("loop", at):
                suspend(agg, clock, 60)
    report = ps.report(agg)
    assert (report.problems, report.wait_fraction) == ((), pytest.approx(0.1, abs=0.01))
    assert stats("decode").slowest[0].seconds == pytest.approx(0.001)
    assert stats().self_seconds == pytest.approx(0, abs=1e-6)


def test_an_entry_that_comes_too_late_lowers_no_counter(agg, watch, clock, monkeypatch):
    list(watch(clock.paced(60, range(1))))
    monkeypatch.setattr(suspensions, "_has_caught_up", lambda *_: False)
    before = agg.snapshot()
    suspensions.note(agg._store.path, 1000, 1060)
    list(watch(range(1)))
    assert (agg.snapshot() - before)["s"].elements == 1


def test_a_call_that_sleeps_with_the_gil_is_no_suspension(agg, stats):
    with ps.Watchdog(aggregator=agg):
        ps.stage(ctypes.PyDLL(None).usleep, "s", aggregator=agg)(800_000)
    assert stats().slowest[0].seconds >= 0.8


def test_a_real_sigstop(script):
    done = script("""
        import json, os, subprocess, time
        import pipestats as ps

        @ps.stage("decode")
        def decode(n):
            if n == 5:
                subprocess.run(f"kill -STOP {os.getpid()}; sleep 2; kill -CONT $PPID", shell=True)
                time.sleep(0.5)  # The watchdog looks at this call again.

        stalls = []
        with ps.Watchdog(2, stalls.append):
            list(ps.watch(map(decode, range(10)), "train"))
        print(json.dumps([len(stalls), ps.snapshot()["decode"].latency_seconds.max]))
    """)
    stalls, longest = json.loads(done.stdout)
    assert (stalls, longest < 2) == (0, True)


def test_a_program_that_is_suspended_now_has_no_call_in_flight(tmp_path):
    source = """
import time, pipestats as ps
print(ps.default_aggregator()._store.path, flush=True)
ps.stage(time.sleep, "s")(600)
"""
    env, reader = {**os.environ, "TMPDIR": str(tmp_path)}, Reader(lambda *_: None)
    with subprocess.Popen([sys.executable, "-c", source], stdout=-1, env=env, text=True) as program:
        try:
            path = program.stdout.readline().strip()
            eventually(lambda: assemble(reader.read(path), None).in_flight)
            program.send_signal(signal.SIGSTOP)
            eventually(lambda: not assemble(reader.read(path), None).in_flight)
        finally:
            program.kill()
