"""`PIPESTATS_JOB`: separate programs in one store."""

import json
import os
import subprocess
import sys

import pytest

MEMBER = """
import json, os, sys, time, pipestats as ps
from pipestats.exporters.prometheus.aggregator import exporter_of
slow = 0.03 * int(os.environ.get("RANK", 0))
def read(count):
    for _ in ps.watch((time.sleep(slow) for _ in range(count)), "train"):
        time.sleep(0.003)
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""
COUNT = "ps.snapshot()['train'].elements"


@pytest.fixture
def member(tmp_path):
    started = []

    def start(job="a", **variables):
        env = {**os.environ, "TMPDIR": str(tmp_path), "PIPESTATS_JOB": job, **variables}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-c", MEMBER], env=env, **pipes)
        started.append(process)

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        ask.process = process
        return ask

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_job_lasts_while_it_has_a_member_and_the_next_starts_afresh(member, tmp_path):
    idle, first, stranger = member(), member(), member("b")
    idle("0"), first("read(3)"), stranger("read(5)")
    first.process.communicate(), stranger.process.communicate()
    assert idle(COUNT) == 3
    idle.process.kill(), idle.process.wait()
    (store,) = tmp_path.iterdir()
    assert store.stat().st_mode & 0o777 == 0o700
    later = member()
    assert later(f"read(2) or {COUNT}") == 2
    later.process.communicate()
    assert not list(tmp_path.iterdir())


def test_ranks_are_judged_apart_and_each_exports_its_own(member):
    fast, slow = member(), member(RANK="1", WORLD_SIZE="2")
    fast("read(4) or globals().update(early=ps.snapshot())")
    # Lightning's first process becomes rank 0 only as it starts the others.
    fast("os.environ.update(LOCAL_RANK='0', WORLD_SIZE='2') or read(12)")
    slow("read(12)")
    lanes = "sorted((a.owner.rank, a.worker, a.elements) for a in {}.lanes)"
    assert slow(lanes.format("ps.snapshot()")) == [[0, "rank 0/main", 16], [1, "rank 1/main", 12]]
    assert fast(lanes.format("(ps.snapshot() - early)"))[0] == [0, "rank 0/main", 12]
    assert fast("[ps.report().verdict, ps.report().straggler]") == ["input-bound", "rank 1"]
    for rank, own in ((fast, 16), (slow, 12)):
        text = rank("exporter_of(None, None).text().decode()")
        assert f'pipestats_elements_total{{tag="train"}} {own}' in text
    assert slow(f"ps.reset() or read(2) or {COUNT}") == 2
    assert fast(COUNT) == 30
