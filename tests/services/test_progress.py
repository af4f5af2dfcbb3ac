"""Progress, monitors that fire by the clock, and LogMonitor's fields."""

import functools
import logging

import numpy as np
import pytest

import pipestats as ps
from pipestats.cli.recent import Recent
from pipestats.stats.progress import Progress
from pipestats.wrap.lengths import length_of
from tests.cli.test_top import drawn
from tests.prometheus.helpers import scrape


class Files:
    def __init__(self):
        self.names = list(range(200))

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


class Counting(Files):
    def __len__(self):
        return sum(1 for _ in self)


def progress_in_second_pass(agg, clock, make):
    for _ in make():
        clock.sleep(0.5)
    for n, _ in enumerate(make(), 1):
        clock.sleep(0.5)
        if n == 50:
            return Progress.of(agg.snapshot()["read"])


@pytest.mark.parametrize(
    ("source", "options"),
    [(lambda: range(200), {}), (Files, {}), (lambda: iter(range(200)), {"total": 200})],
)
def test_a_length_or_a_total_gives_progress(agg, clock, source, options):
    found = progress_in_second_pass(
        agg, clock, lambda: ps.watch(source(), "read", aggregator=agg, **options)
    )
    assert found == (50, 200, pytest.approx(75, rel=0.01))


@pytest.mark.parametrize(("source", "options"), [(Counting, {}), (Files, {"total": 10})])
def test_a_costly_length_or_a_wrong_total_gives_none(agg, clock, source, options):
    wrapper = ps.watch(source(), "read", aggregator=agg, **options)
    assert progress_in_second_pass(agg, clock, lambda: wrapper) is None


@pytest.mark.parametrize(("source", "options"), [(Files, {}), (Counting, {"total": 200})])
def test_prefetch_gives_progress(agg, clock, source, options):
    ahead = ps.prefetch(source(), "read", aggregator=agg, **options)
    assert progress_in_second_pass(agg, clock, lambda: ahead)[:2] == (50, 200)


def test_a_length_runs_none_of_the_programs_other_code():
    queries = []

    class Table:
        def __len__(self):
            return queries.append(1) or 7

    class Source:
        table, files, array, size = Table(), Files(), np.zeros((30, 2)), 8
        counted = property(lambda self: len(self.table))
        cached = functools.cached_property(lambda self: len(self.table))
        rows = property(lambda self: self.array.shape[0])

    def length(method):
        return length_of(type("Sized", (Source,), {"__len__": method})())

    assert length(lambda self: len(self.table)) == length(lambda self: self.counted) == 0
    assert length(lambda self: self.cached) == length(lambda self: 1 if self.table else 2) == 0
    assert length(lambda self: len(self.files) // self.size) == 25
    assert (length(lambda self: self.rows), queries) == (30, [])


def test_a_loaders_length_is_its_batches(agg, clock):
    data = pytest.importorskip("torch.utils.data")
    loader = ps.watch(data.DataLoader(range(399), 4, shuffle=True), "read", aggregator=agg)
    assert progress_in_second_pass(agg, clock, lambda: loader)[:2] == (50, 100)


def test_top_prometheus_and_the_log_show_it(agg, clock, caplog):
    caplog.set_level(logging.INFO, "pipestats")
    with ps.Run([ps.LogMonitor(every_n_steps=49)], agg) as run:
        for n in run.steps(ps.watch(range(200), "read", aggregator=agg)):
            clock.sleep(0.5)
            run.log(loss=0.25, name=3)
            if n == 49:
                break
    record, frame = caplog.records[-1], Recent(agg.snapshot()).frame()
    assert "50 of 200 (25%), 75.0 s left, loss=0.25" in record.getMessage()
    assert (record.step, record.tag, record.done, record.total) == (50, "read", 50, 200)
    assert (record.values, record.name) == ({"loss": 0.25, "name": 3}, "pipestats")
    assert record.rows_per_second == pytest.approx(2)
    assert '"read": 50 of 200 (25%), 75.0 s left' in drawn(frame, 80)
    with ps.serve(0, aggregator=agg) as server:
        metrics = scrape(server.port)
    assert metrics("progress_ratio", tag="read") == 0.25
    assert metrics("time_left_seconds", tag="read") == pytest.approx(75)


def test_a_monitor_fires_by_the_clock_too(agg, clock):
    fired = []

    class Fired(ps.EveryN):
        def every_n_step_end(self, step, outputs):
            fired.append(step)

    with ps.Run([Fired(every_n_steps=10, every_n_seconds=5)], agg) as run:
        for n in run.steps(range(20)):
            clock.sleep(2 if n < 7 else 0.01)
    assert fired == [1, 4, 7, 17]


@pytest.mark.parametrize("name", ["NaNMonitor", "DataMonitor", "ThroughputMonitor", "LogMonitor"])
def test_each_ready_made_monitor_takes_seconds(name):
    assert getattr(ps, name)(every_n_seconds=2)._every_n_seconds == 2
    with pytest.raises(ValueError, match="every_n_seconds"):
        getattr(ps, name)(every_n_seconds=0)
