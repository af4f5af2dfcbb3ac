"""`to_dict`, `export` and OpenTelemetry."""

import json
import math
import queue
import threading

import pytest

import pipestats as ps


def read(agg, clock, count, tag="read"):
    rows = clock.paced(0.5, [b"abcd"] * count)
    list(ps.watch(rows, tag, aggregator=agg, rows=lambda _: 10))


def test_a_window_as_flat_finite_numbers(agg, clock):
    read(agg, clock, 7)
    before = agg.snapshot()
    read(agg, clock, 4)
    list(ps.watch([{"x": math.nan}], "filter(f)/..", aggregator=agg, fields=True))
    figures = (agg.snapshot() - before).to_dict()
    assert (figures["read/rows"], figures["read/bytes"]) == (40, 16)
    assert figures["read/rows_per_second"] == pytest.approx(20)
    assert figures["filter_f_/_./fields/x/missing"] == 1
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures
    assert ps.Snapshot().to_dict() == {}


def test_names_that_become_alike_stay_apart(agg, clock):
    read(agg, clock, 1, "a(b)"), read(agg, clock, 2, "a[b]")
    figures = agg.snapshot().to_dict()
    assert (figures["a_b_/elements"], figures["a_b_/elements_"]) == (1, 2)


def test_a_long_name_keeps_its_ends_within_what_mlflow_takes(agg):
    list(ps.watch([1], "read", aggregator=agg, by=lambda _: "g" * 300))
    (name,) = (name for name in agg.snapshot().to_dict() if "groups" in name)
    assert len(name) <= 250 and name.startswith("read/groups/g") and name.endswith("g/rows")


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_windows_add_up_also_where_the_sink_raises(agg, clock, error):
    got, failures = queue.Queue(), [error] * 2

    def sink(figures):
        if failures:
            raise failures.pop()
        got.put(figures["read/elements"])

    read(agg, clock, 3)
    with pytest.warns(ps.PipestatsWarning, match=error.__name__), ps.export(sink, 0.001, agg):
        assert got.get(timeout=60) == 3
        read(agg, clock, 5)
    assert sum(got.queue) == 5


def test_a_sink_that_hangs_holds_up_no_element(agg, clock, monkeypatch):
    monkeypatch.setattr("pipestats.exporters.function._TIMEOUT_SECONDS", 0.01)
    entered, release = threading.Event(), threading.Event()
    read(agg, clock, 1)
    exporting = ps.export(lambda _: entered.set() or release.wait(), 0.001, agg)
    assert entered.wait(60)
    read(agg, clock, 100)
    with pytest.warns(ps.PipestatsWarning, match="not done"):
        assert exporting.close() is False
    release.set()


def test_an_async_sink_is_refused():
    async def sink(figures):
        pass

    with pytest.raises(TypeError, match="async"):
        ps.export(sink)


def test_the_last_window_is_sent_at_exit(script):
    source = """
        import pipestats as ps
        ps.export(lambda figures: print(figures["read/rows"]))
        list(ps.watch(range(9), "read"))
    """
    assert script(source).stdout == "9\n"


def test_opentelemetry_gets_the_same_metrics(agg, clock):
    sdk = pytest.importorskip("opentelemetry.sdk.metrics")
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from pipestats.integrations.opentelemetry import register

    reader = InMemoryMetricReader()
    provider = sdk.MeterProvider([reader])
    register(provider, agg), register(provider, agg)

    def collect():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {
            (one.name, *point.attributes.values()): point.value
            for one in scope.metrics
            for point in one.data.data_points
        }

    read(agg, clock, 30)
    found = collect()
    assert found["pipestats_rows_total", "read"] == 300
    assert found["pipestats_latency_seconds_sum", "read"] == pytest.approx(15)
    assert found["pipestats_element_size_bytes_bucket", "read", "8.0"] == 30
    assert found["pipestats_verdict", "input-bound"] == 1
    read(agg, clock, 1)
    assert collect()["pipestats_rows_total", "read"] == 310
    with pytest.raises(TypeError, match="MeterProvider"):
        register(agg)
    provider.shutdown()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_every_sink_is_exact_with_everything_on():
    pytest.importorskip("opentelemetry.sdk.metrics")
    from benchmarks import everything

    assert everything.service(1000, seconds=0.5).snapshot()["collect"].elements == 1000
