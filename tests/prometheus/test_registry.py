import math
import multiprocessing
import pickle

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest, start_http_server
from prometheus_client.openmetrics import exposition, parser

import pipestats as ps
from tests.prometheus.helpers import NAMES, Series, get, produce, promtool, scrape


@pytest.fixture
def registry():
    return CollectorRegistry()


def collected(registry):
    return Series(generate_latest(registry).decode())


def test_it_shares_an_applications_registry_and_server(registry):
    Counter("requests", "The application's own.", registry=registry).inc()
    produce(ps.PrometheusAggregator(registry), 5)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    try:
        found = scrape(server.server_port)
    finally:
        server.shutdown()
        server.server_close()
    assert (found("requests_total"), found("elements_total", tag="read")) == (1, 5)


@pytest.mark.usefixtures("fresh_backlogs")
def test_the_registry_and_the_server_agree_on_every_metric(registry, clock):
    agg = ps.PrometheusAggregator(registry, labels={"pipeline": "a"})
    ahead = ps.prefetch([math.nan, *NAMES], NAMES[4], aggregator=agg, on_nonfinite="count", by=str)
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        for _ in run.steps(ahead):
            with ps.span("step", agg):
                clock.sleep(1)
            run.log(loss=1e-20)
    table = ps.watch([{NAMES[0]: 1}] * 2, "table", aggregator=agg, fields=True, backlog=lambda: 3)
    list(table)
    with ps.serve(0, aggregator=agg) as server:
        text = get(server.port)
    assert Series(text) == collected(registry)
    assert promtool("check", "metrics", text=text) == ""
    assert promtool("check", "metrics", text=generate_latest(registry).decode()) == ""
    strict = parser.text_string_to_metric_families(exposition.generate_latest(registry).decode())
    only_of_batch_jobs = [
        f"pipestats_{when}_timestamp_seconds" for when in ("sent", "last_success")
    ]
    assert [family.name for family in strict if not family.samples] == only_of_batch_jobs


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_count_without_the_registry(registry, method):
    agg = ps.PrometheusAggregator(registry)
    assert b"prometheus_client" not in pickle.dumps(agg)
    worker = multiprocessing.get_context(method).Process(target=produce, args=(agg, 7))
    worker.start()
    worker.join()
    assert collected(registry)("element_size_bytes_sum", tag="read") == 21


def test_a_copy_is_not_counted_twice(registry):
    produce(pickle.loads(pickle.dumps(ps.PrometheusAggregator(registry))), 3)
    assert collected(registry)("elements_total", tag="read") == 3


def test_those_with_the_same_labels_add_up_and_others_stay_apart(registry):
    for count in (1, 2):
        produce(ps.PrometheusAggregator(registry), count)
    produce(ps.PrometheusAggregator(registry, prefix="p"), 4)
    produce(ps.PrometheusAggregator(registry, labels={"pipeline": "b"}), 8)
    found = collected(registry)
    assert found("elements_total", tag="read") == 3
    assert found("elements_total", tag="p::read") == 4
    assert found("elements_total", tag="read", pipeline="b") == 8


def test_a_registry_that_was_cleared_takes_a_new_one(registry):
    produce(ps.PrometheusAggregator(registry), 1)
    for collector in list(registry._collector_to_names):
        registry.unregister(collector)
    del collector
    produce(ps.PrometheusAggregator(registry), 2)
    assert collected(registry)("elements_total", tag="read") == 2


def test_a_name_that_the_application_has_taken_is_an_error(registry):
    Gauge("pipestats_running", "Someone else's.", registry=registry)
    with pytest.raises(ValueError, match="pipestats_running"):
        ps.PrometheusAggregator(registry)


def test_a_bad_registry():
    with pytest.raises(TypeError, match=r"registry must be a prometheus_client\.CollectorRegistry"):
        ps.PrometheusAggregator("train")


def test_the_default_is_the_global_registry_which_serve_leaves_alone(script):
    script("""
        import sys
        import pipestats as ps
        assert "prometheus_client" not in sys.modules
        from prometheus_client import REGISTRY
        ps.serve(0)
        assert REGISTRY.get_sample_value("pipestats_running") is None
        for cell in range(2):
            list(ps.watch("abc", "read", aggregator=ps.PrometheusAggregator()))
        assert REGISTRY.get_sample_value("pipestats_elements_total", {"tag": "read"}) == 6
    """)
