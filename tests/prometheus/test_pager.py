"""Jobs run for an hour of a fake clock, and Prometheus's engine applies the rules to their scrapes.

Each job is a generator that yields after each minute.
"""

import contextlib
import json
import math
import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import pipestats as ps
from pipestats.exporters.prometheus.aggregator import exporter_of
from tests.prometheus.helpers import ROOT, blocked, promtool
from tests.services.helpers import consumer

MINUTES, TURN = 56, 36  # A fault begins once there is half an hour to compare with.


def training(agg, clock, fault=None):
    def decode(n):
        clock.sleep(0.1)
        if n == 777 or (fault == "errors" and n > 20 * TURN and n % 4 == 0):
            raise OSError
        return np.full(4, math.nan if fault == "nan" and n == 20 * TURN else 1.0)

    decode = ps.stage(decode, "decode", aggregator=agg, on_nonfinite="count")

    def samples():
        for n in range(10**6):
            with contextlib.suppress(OSError):
                yield decode(n)

    batches = ps.watch(samples(), "train", aggregator=agg)
    for minute in range(MINUTES):
        if fault == "hang" and minute == TURN:
            with blocked(agg, "decode"):
                yield from range(MINUTES)
        slow = fault == "slow" and minute >= TURN
        for _ in range(1 if slow else 20):
            next(batches)
            clock.sleep(59 if slow else 2.85)
        yield


def idle_consumer(agg, clock):
    with consumer(agg, clock) as (inbox, settle):
        for minute in range(MINUTES):
            for n in range(20 if minute < TURN else 0):
                inbox.put(n)
                settle()
            yield


def busy_consumer(agg, clock, fault):
    waiting = [0]
    messages = ps.watch(iter(int, 1), "recv", aggregator=agg, backlog=lambda: waiting[0])
    handle = ps.stage(lambda _: clock.sleep(2.9), "handle", aggregator=agg)
    for minute in range(MINUTES):
        if fault.endswith("bursts"):  # 60 are handled in three minutes.
            waiting[0] += (80 if fault == "large bursts" else 60) * (minute % 3 == 0) - 20
        else:
            waiting[0] += 30 * (minute >= TURN)
        for _ in range(20):
            handle(next(messages))
        yield


def hanging_consumer(agg, clock):
    """It hangs outside any stage, where it would mark a message as done."""
    waiting, hung, release = [0], threading.Event(), threading.Event()
    with consumer(agg, clock, backlog=lambda: waiting[0]) as (inbox, settle):
        for _ in range(TURN):
            for n in range(20):
                inbox.put(n)
                settle()
            yield
        inbox.task_done = lambda: hung.set() or release.wait()
        inbox.put(0), hung.wait()
        try:
            for waiting[0] in range(20, 20 * MINUTES, 20):
                yield
        finally:
            release.set()


def dying_consumer(agg, clock):
    inbox = queue.Queue()

    def work():
        for n in ps.watch(iter(inbox.get, None), "recv", aggregator=agg, backlog=inbox.qsize):
            clock.sleep(1 / n)
            inbox.task_done()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work)
        for minute in range(MINUTES):
            for _ in range(20):
                inbox.put(minute != TURN)
                inbox.join() if minute < TURN else pool.submit(int).result()
            yield


def etl(agg, clock, fault=None):
    rng = np.random.default_rng(0)

    def tables():
        for n in range(10**6):
            lost = rng.random(200) < (1 if fault == "column" and n >= 2 * TURN else 0.05)
            yield pd.DataFrame({"delay": np.where(lost, math.nan, rng.normal(size=200))})

    options = {"on_nonfinite": "count", "fields": True}
    chunks = ps.watch(tables(), "read", aggregator=agg, **options)
    for minute in range(MINUTES):
        if minute == TURN and fault in ("crash", "kill", "end"):
            yield {"crash": "failed", "kill": "running", "end": "succeeded"}[fault]
        for _ in range(2):
            next(chunks)
            clock.sleep(29)
        yield


JOBS = {
    "training": (training, set()),
    "an idle consumer": (idle_consumer, set()),
    "a consumer of bursts": (lambda *given: busy_consumer(*given, "bursts"), set()),
    "ETL with gaps": (etl, set()),
    "a job that ends": (lambda *given: etl(*given, "end"), set()),
    "a hang": (lambda *given: training(*given, "hang"), {"Stalled"}),
    "a NaN": (lambda *given: training(*given, "nan"), {"NonFinite"}),
    "many errors": (lambda *given: training(*given, "errors"), {"Errors"}),
    "a collapse": (lambda *given: training(*given, "slow"), {"ThroughputCollapsed"}),
    "an overloaded consumer": (lambda *given: busy_consumer(*given, "load"), {"BacklogGrowing"}),
    "too large bursts": (lambda *given: busy_consumer(*given, "large bursts"), {"BacklogGrowing"}),
    "a hang in no stage": (hanging_consumer, {"Stalled"}),
    "a consumer that dies": (dying_consumer, {"Stalled"}),
    "a lost column": (lambda *given: etl(*given, "column"), {"MissingValuesRose"}),
    "a crash": (lambda *given: etl(*given, "crash"), {"JobFailed"}),
    "a kill": (lambda *given: etl(*given, "kill"), {"JobSilent"}),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.usefixtures("fresh_backlogs")
@pytest.mark.system
def test_a_job_fires_the_one_alert_that_names_its_cause(agg, clock, tmp_path, name):
    (job, expected), exporter = JOBS[name], exporter_of(agg, {"job": "j", "instance": "i"})
    series, start, ended = defaultdict(lambda: ["_"] * MINUTES), clock(), None
    with contextlib.closing(job(agg, clock)) as minutes:
        for minute in range(MINUTES):
            if not ended:  # After that, the gateway repeats the last push.
                ended = one if isinstance(one := next(minutes), str) else None
                clock.time = start + 60 * (minute + 1)
                text = exporter.text(outcome=ended or "running", sent=60.0 * minute).decode()
            for line in text.splitlines():
                if not line.startswith("#") and "_bucket{" not in line:
                    labels, _, value = line.rpartition(" ")
                    series[labels][minute] = value
    # Info is for a dashboard, and pages nobody.
    fired = 'ALERTS{alertstate="firing", severity!="info"}'
    check = {
        "expr": f"group by (alertname) (last_over_time({fired}[2h]))",
        "eval_time": f"{MINUTES - 1}m",
        "exp_samples": [{"labels": f'{{alertname="Pipestats{a}"}}', "value": 1} for a in expected],
    }
    inputs = [{"series": labels, "values": " ".join(values)} for labels, values in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}]
    rules = [str(ROOT / "grafana/alerts.yml")]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": rules, "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yml")
