import queue
import threading

import pytest

import pipestats as ps
from pipestats.exporters import state
from tests.conftest import eventually
from tests.prometheus.helpers import produce, scrape


@pytest.fixture
def loop(agg, clock, metrics):
    """Runs read -> decode -> train for some seconds at the given costs, scraped every 15."""
    costs = {}
    read = ps.stage(lambda: clock.sleep(costs["read"]), "read", aggregator=agg)
    decode = ps.stage(lambda _: clock.sleep(costs["decode"]), "decode", aggregator=agg)
    stream = ps.watch(iter(lambda: decode(read()), "end"), "train", aggregator=agg)

    def run(seconds, **given):
        costs.update(given)
        end, due = clock() + seconds, clock()
        while clock() < end:
            next(stream)
            clock.sleep(costs["step"])
            if clock() >= due:
                due = clock() + 15
                metrics()
        return metrics()

    return run


def ones(found, metric, label):
    return [name for name, value in found.by(metric, label).items() if value]


def test_the_bottleneck_follows_the_recent_past(agg, loop):
    found = loop(300, read=0.375, decode=0.0, step=0.125)
    assert ones(found, "bottleneck", "tag") == ["read"]
    assert found("loop_wait_ratio", tag="train") == pytest.approx(0.75, abs=0.01)
    assert found("loop_max_speedup_ratio", tag="train") == pytest.approx(4, abs=0.1)

    found = loop(60, read=0.0, decode=0.25)
    assert ps.report(aggregator=agg).bottleneck == "read"
    assert ones(found, "bottleneck", "tag") == ["decode"]
    assert ones(found, "verdict", "verdict") == ["input-bound"]

    found = loop(60, decode=0.01, step=0.49)
    assert ones(found, "bottleneck", "tag") == []
    assert ones(found, "verdict", "verdict") == ["consumer-bound"]
    assert found("loop_wait_ratio", tag="train") == pytest.approx(0.02, abs=0.001)


def test_a_loop_slower_than_the_window_has_a_verdict(loop):
    found = loop(900, read=30, decode=0, step=20)
    assert ones(found, "bottleneck", "tag") == ["read"]
    assert found("loop_wait_ratio", tag="train") == pytest.approx(0.6, abs=0.05)


def test_an_idle_pipeline_loses_its_verdict(loop, clock, metrics):
    assert ones(loop(60, read=0.5, decode=0, step=0.1), "bottleneck", "tag") == ["read"]
    for _ in range(12):
        clock.sleep(30)
        found = metrics()
    assert ones(found, "verdict", "verdict") == ["unknown"]
    assert ones(found, "bottleneck", "tag") == []
    assert found.by("loop_wait_ratio", "tag") == {}


def test_frequent_scrapes_keep_few_snapshots(agg, clock):
    memory = state.Recent()
    for _ in range(1000):
        clock.sleep(1)
        memory.state(agg.snapshot())
    assert len(memory.short.kept + memory.long.kept) <= 12


def test_only_the_innermost_stage_is_stalled_and_never_a_span_around_the_loop(agg, clock, metrics):
    seen = []

    def source():
        yield from clock.paced(0.5, range(200))
        seen.append(metrics())
        clock.sleep(70)
        seen.append(metrics())

    with ps.span("epoch", agg):
        list(ps.watch(ps.watch(source(), "read", aggregator=agg), "train", aggregator=agg))
    healthy, stuck = seen
    assert healthy("in_flight_seconds", tag="epoch") == 100
    assert ones(healthy, "stalled_seconds", "tag") == []
    assert stuck.by("in_flight_seconds", "tag") == {"epoch": 170, "train": 70, "read": 70}
    assert stuck.by("stalled_seconds", "tag") == {"epoch": 0, "train": 0, "read": 70}


def test_a_stage_held_back_by_a_full_queue_is_not_stalled(agg, clock, metrics):
    full = queue.Queue(1)
    full.put(0)
    thread = threading.Thread(target=ps.stage(full.put, "put", aggregator=agg), args=(1,))
    thread.start()
    eventually(lambda: full.not_full._waiters)
    clock.sleep(100)
    found = metrics()
    full.get()
    thread.join()
    assert found("in_flight_seconds", tag="put") == 100
    assert found("stalled_seconds", tag="put") == 0


@pytest.mark.filterwarnings("error")
def test_an_aggregator_that_starts_again_is_still_diagnosed(clock):
    class Resets(ps.StatsAggregator):
        inner = ps.Accumulator()

        def record(self, measurement):
            self.inner.record(measurement)

        def snapshot(self):
            return self.inner.snapshot()

    mine, memory = Resets(), state.Recent()
    produce(mine, 100)
    memory.state(mine.snapshot())
    mine.inner = ps.Accumulator()
    list(ps.watch(clock.paced(1, range(40)), "read", aggregator=mine.inner))
    assert memory.state(mine.snapshot()).bottleneck == "read"


def test_a_failing_diagnosis_costs_one_warning_and_no_count(agg, server, monkeypatch):
    monkeypatch.setattr(state, "speed_of", lambda *_, **__: 1 / 0)
    produce(agg, 5)
    with pytest.warns(ps.PipestatsWarning, match="ZeroDivisionError") as warnings:
        found = [scrape(server.port), scrape(server.port)][-1]
    assert len(warnings) == 1
    assert found("elements_total", tag="read") == 5
    assert ones(found, "verdict", "verdict") == ["unknown"]
