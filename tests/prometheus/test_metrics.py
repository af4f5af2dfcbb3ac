import math
import multiprocessing
import os
import random
import re
import threading

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import pipestats as ps
from pipestats.exporters.metrics import LATENCY_BOUNDS_NS, SIZE_BOUNDS
from pipestats.exporters.metrics import metrics as all_metrics
from tests.prometheus.helpers import (
    NAMES,
    ROOT,
    Series,
    blocked,
    get,
    produce,
    promtool,
    scrape,
    take_three,
)

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_series_start_at_zero(agg, metrics):
    ps.watch([], "scanned", aggregator=agg, on_nonfinite="count")
    found = metrics()
    for name in ("elements_total", "rows_total", "errors_total", "self_seconds_total"):
        assert found(name, tag="scanned") == 0
    for name in ("in_flight_seconds", "latency_seconds_count", "element_size_bytes_sum"):
        assert found(name, tag="scanned") == 0
    assert found.by("nonfinite_values_total", "kind") == {"nan": 0, "inf": 0}


def test_what_is_not_measured_has_no_series(agg, metrics):
    list(ps.watch([math.nan], "read", aggregator=agg))
    found = metrics()
    assert found("elements_total", tag="read") == 1
    for name in ("nonfinite_values_total", "null_values_total", "buffer_elements"):
        assert found.by(name, "tag") == {}
    assert found.by("loop_wait_ratio", "tag") == {}


def test_counts(agg, metrics):
    def key(element):
        raise KeyError

    elements = [[1.0, math.nan, math.nan], [math.inf, None], [threading.Lock()]]
    stage = ps.stage(
        elements.__getitem__, "s", aggregator=agg, rows=len, key=key, on_nonfinite="count"
    )
    with pytest.warns(ps.PipestatsWarning):
        assert [stage(0), stage(1), stage(2)] == elements
    with pytest.raises(IndexError):
        stage(3)
    found = metrics()
    expected = {
        "elements_total": 3,
        "rows_total": 6,
        "errors_total": 1,
        "element_size_bytes_sum": 32,
        "element_size_bytes_count": 2,
        "unsized_elements_total": 1,
        "unscanned_elements_total": 1,
        "null_values_total": 1,
        "callback_failures_total": 2,
    }
    assert {name: found(name, tag="s") for name in expected} == expected
    assert found.by("nonfinite_values_total", "kind") == {"nan": 2, "inf": 1}


def test_times(agg, metrics, clock):
    read = ps.watch(clock.paced(0.25, range(8)), "read", aggregator=agg)
    for _ in ps.watch(clock.paced(0.5, read), "decode", aggregator=agg):
        clock.sleep(1)
    found = metrics()
    assert found.by("self_seconds_total", "tag") == {"read": 2, "decode": 4}
    assert found.by("wait_seconds_total", "tag") == {"read": 2, "decode": 6}
    assert found.by("latency_seconds_sum", "tag") == {"read": 2, "decode": 6}
    assert found("startup_seconds_total", tag="decode") == 0.75
    assert found("consumer_seconds_total", tag="decode") == 8


def test_size_buckets_are_exact_and_inclusive(agg, metrics):
    generator = random.Random(0)
    sizes = [max(bound + step, 0) for bound in SIZE_BOUNDS for step in (-1, 0, 1)]
    sizes += [int(2 ** generator.uniform(0, 40)) for _ in range(300)]
    list(ps.watch(sizes, "s", aggregator=agg, size=int))
    found = metrics()
    buckets = found.by("element_size_bytes_bucket", "le")
    assert len(buckets) == len(SIZE_BOUNDS) + 1
    assert buckets == {le: sum(size <= float(le) for size in sizes) for le in buckets}
    assert found("element_size_bytes_sum", tag="s") == sum(sizes)


def test_latency_buckets_are_exact_and_inclusive(agg, metrics, clock):
    times = [(bound + step) / 1e9 for bound in LATENCY_BOUNDS_NS for step in (-1, 0, 1)]
    for seconds in times:
        agg.record(ps.Measurement("s", latency_seconds=seconds))
    buckets = metrics().by("latency_seconds_bucket", "le")
    assert len(buckets) == len(LATENCY_BOUNDS_NS) + 1
    assert buckets == {le: sum(seconds <= float(le) for seconds in times) for le in buckets}


def test_any_text_stays_text(agg):
    for name in NAMES:
        list(ps.watch(NAMES, name, aggregator=agg, by=str))
    with ps.serve(0, aggregator=agg, labels={"pipeline": NAMES[4]}) as server:
        text = get(server.port)
    found = Series(text)
    assert found.by("elements_total", "tag") == dict.fromkeys(NAMES, len(NAMES))
    for name in NAMES:
        assert found("group_elements_total", tag=name, group=name, pipeline=NAMES[4]) == 1
    assert promtool("check", "metrics", text=text) == ""


@pytest.mark.filterwarnings("ignore::pipestats.PipestatsWarning")
def test_a_group_or_logged_name_that_no_label_can_hold_spares_the_scrape(agg, metrics):
    with ps.Run([], agg) as run:
        for _ in run.steps(ps.watch(["a\ud800", None, "b"], "s", aggregator=agg, by=lambda x: x)):
            run.log(**{"\ud800": 1.0, "loss": 2.0})
    found = metrics()
    assert found("elements_total", tag="s") == 3
    assert found("group_elements_total", tag="s", group="b") == 1
    assert found.by("logged_value", "name") == {"loss": 2}


@pytest.mark.filterwarnings("ignore::pipestats.PipestatsWarning")
def test_groups_are_bounded(agg, metrics):
    list(ps.watch(range(250), "s", aggregator=agg, by=str, rows=lambda _: 2))
    found = metrics()
    groups = found.by("group_elements_total", "group")
    assert (len(groups), groups["other"], groups["7"]) == (101, 150, 1)
    assert found("group_rows_total", tag="s", group="other") == 300
    assert found("group_size_bytes_total", tag="s", group="other") == 1200


def test_a_run(agg, metrics):
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        for loss in run.steps([0.5, 0.25, math.nan, 0.0]):
            assert metrics().by("monitor_events_total", "monitor") == {"TerminateOnNaN": 0}
            run.log(loss=loss, low=-math.inf)
    found = metrics()
    assert found("steps_total", mode="train") == 3
    assert math.isnan(found("logged_value", mode="train", name="loss"))
    assert found("logged_value", mode="train", name="low") == -math.inf
    assert found("monitor_events_total", monitor="TerminateOnNaN", event="nonfinite") == 1


def test_fields_have_a_bounded_number_of_series(agg, server):
    first = {"km": 1.5, NAMES[4]: "text", "gate": None}
    rows = [first, {**first, "km": math.nan}, {"km": 2.5} | {f"id{n}": n for n in range(300)}]
    list(ps.watch(rows, "read", aggregator=agg, fields=True))
    assert promtool("check", "metrics", text=get(server.port)) == ""
    found = scrape(server.port)
    names = "values_total", "missing_values_total", "mean", "min", "max"
    assert [found(f"field_{n}", tag="read", field="km") for n in names] == [3, 1, 2, 1.5, 2.5]
    assert [found(f"field_{n}", tag="read", field="gate") for n in names] == [2, 2, *[None] * 3]
    assert len(found.by("field_values_total", "field")) == 100


def test_a_constant_label_may_be_called_field():
    registry = CollectorRegistry()
    agg = ps.PrometheusAggregator(registry, labels={"field": "north"})
    list(ps.watch([{"km": 3}], "read", aggregator=agg, fields=True))
    with ps.serve(0, aggregator=agg) as server:
        for found in (scrape(server.port), Series(generate_latest(registry).decode())):
            assert found("elements_total", tag="read", field="north") == 1
            assert found("field_max", tag="read", field="north", exported_field="km") == 3


def test_a_buffer(agg, metrics):
    take_three(agg)
    found = metrics()
    assert found("buffer_capacity_elements", tag="ahead") == 4
    assert found("buffer_elements", tag="ahead") == 0
    assert found("buffer_room_elements_total", tag="ahead") == 12
    assert found("buffer_found_elements_total", tag="ahead") == 3


@forks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_counters_never_fall_and_series_never_grow_as_workers_come_and_go(agg, metrics):
    produce(agg, 2)
    scrapes, context = [metrics()], multiprocessing.get_context("fork")
    for _ in range(10):
        worker = context.Process(target=produce, args=(agg, 3000))
        worker.start()
        scrapes.append(metrics())
        worker.join()
        scrapes.append(metrics())
    assert scrapes[-1]("elements_total", tag="read") == 30_002
    assert scrapes[-1]("live_workers") == 0
    for key in scrapes[0]:
        if key[0].endswith(("_total", "_bucket", "_sum", "_count")):
            values = [one[key] for one in scrapes]
            assert values == sorted(values), key
    steady = [{key for key in one if not key[0].startswith("loop_")} for one in scrapes]
    assert steady[0] == steady[-1]


def test_a_call_in_flight_ages_and_ends(agg, metrics, clock):
    with blocked(agg, "fetch"):
        clock.sleep(0.5)
        found = metrics()
        assert found("in_flight_seconds", tag="fetch") == 0.5
        assert found("stalled_seconds", tag="fetch") == 0
        clock.sleep(90)
        found = metrics()
        assert found("stalled_seconds", tag="fetch") == 90.5
        assert found("verdict", verdict="stalled") == 1
    found = metrics()
    assert found("in_flight_seconds", tag="fetch") == found("stalled_seconds", tag="fetch") == 0


@forks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_call_in_which_a_worker_died_is_not_in_flight(agg, metrics, clock):
    die = ps.stage(os._exit, "die", aggregator=agg)
    worker = multiprocessing.get_context("fork").Process(target=die, args=(1,))
    worker.start()
    worker.join()
    clock.sleep(100)
    assert [call.dead for call in agg.snapshot().in_flight] == [True]
    found = metrics()
    assert found("in_flight_seconds", tag="die") == found("stalled_seconds", tag="die") == 0
    assert found("verdict", verdict="stalled") == 0


def test_a_users_own_aggregator_is_served():
    class Mine(ps.Accumulator):
        pass

    mine = Mine()
    produce(mine, 4)
    with ps.serve(0, aggregator=mine) as server:
        assert scrape(server.port)("element_size_bytes_sum", tag="read") == 12


def test_the_docs_list_every_metric_and_count_a_stages_series(agg, metrics):
    docs = (ROOT / "docs/prometheus.md").read_text()
    assert set(re.findall(r"^\| `(pipestats_\w+)", docs, re.M)) == {m.name for m in all_metrics()}
    empty = len(metrics())
    assert f"| a process | {empty}," in docs
    ps.watch([], "s", aggregator=agg)
    assert f"| a stage | {len(metrics()) - empty} |" in docs
