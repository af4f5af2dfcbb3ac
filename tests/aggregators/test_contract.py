import math
import threading

import numpy as np
import pytest

import pipestats as ps
from pipestats.store.store import MAX_TAGS, OVERFLOW_TAG


class Collecting(ps.StatsAggregator):
    def __init__(self):
        self.seen = []

    def record(self, measurement):
        self.seen.append(measurement)


def test_tf_datas_own_example(agg):
    arrays = (np.arange(n, dtype=np.int64) for n in range(100))
    list(ps.bytes_produced_stats("bytes", agg)(arrays))
    sizes = agg.snapshot()["bytes"].size_bytes
    assert (sizes.count, sizes.sum, sizes.min, sizes.max) == (100, 39600, 0, 792)
    assert sizes.sum_squares == 21014400


def test_latency_stats_takes_no_size(agg, clock):
    list(ps.latency_stats("t", agg)(clock.paced(1e-6, [object()] * 1000)))
    stage = agg.snapshot()["t"]
    assert (stage.elements, stage.size_bytes.count, stage.unsized) == (1000, 0, 0)
    assert stage.latency_seconds.sum == pytest.approx(1e-3)


def test_one_tag_adds_up_and_reading_resets_nothing(agg):
    watched = ps.watch([b"a"] * 3, "x", aggregator=agg)
    assert agg.snapshot()["x"].elements == 0
    list(watched), agg.snapshot(), list(watched), list(ps.watch([b"a"], "x", aggregator=agg))
    assert agg.snapshot()["x"].elements == ps.snapshot(aggregator=agg)["x"].elements == 7


@pytest.mark.parametrize("count", [255, 256, 257, 4352, 4353, 20_000])
def test_totals_are_exact_on_both_sides_of_a_fold(agg, count):
    list(ps.watch((bytes(n % 100) for n in range(count)), "x", aggregator=agg))
    stage = agg.snapshot()["x"]
    assert (stage.elements, stage.rows) == (count, count)
    assert stage.size_bytes == ps.Histogram.of([n % 100 for n in range(count)])


def test_a_prefix_goes_before_each_tag():
    agg = ps.InMemoryAggregator(prefix="eval")
    list(
        ps.watch(
            iter(ps.watch([math.nan], "a", aggregator=agg, on_nonfinite="count")),
            "b",
            aggregator=agg,
        )
    )
    assert agg.snapshot().feeds == {("eval::a", "eval::b")}
    assert agg.snapshot()["eval::a"].first_nonfinite.tag == "eval::a"


def test_each_aggregator_of_a_list_gets_each_element_once(agg, clock):
    own, second = Collecting(), ps.InMemoryAggregator()
    elements = clock.paced(0.5, [[1.0, math.nan], [math.inf]])
    list(
        ps.watch(elements, "x", aggregator=[own, agg, second, agg], on_nonfinite="count", rows=len)
    )
    seen = [
        (m.tag, m.size_bytes, m.latency_seconds, m.self_seconds, m.rows, m.nan, m.inf)
        for m in own.seen
    ]
    assert seen == [("x", 16, 0.5, 0.5, 2, 1, 0), ("x", 8, 0.5, 0.5, 1, 0, 1)]
    assert agg.snapshot()["x"].rows == second.snapshot()["x"].rows == 3
    assert ps.snapshot([own, agg])["x"].elements == 2


def test_an_own_aggregator_with_an_accumulator_can_be_polled():
    class Mine(ps.Accumulator):
        calls = 0

        def record(self, measurement):
            self.calls += 1
            super().record(measurement)

    mine = Mine()
    data = ps.watch(map(float, ["1", "nan", "x"]), "x", aggregator=mine, on_nonfinite="count")
    with ps.Run([ps.NaNMonitor(every_n_steps=1, action="stop")], mine) as run:
        assert len(list(run.steps(data))) == mine.calls == 2
    assert "element 1" in run.stop_reason
    with pytest.raises(ValueError, match="could not convert"):
        next(data)
    assert (mine.snapshot()["x"].elements, mine.snapshot()["x"].errors) == (2, 1)


def test_an_aggregator_that_cannot_be_read_says_so():
    with pytest.raises(TypeError, match="Accumulator"):
        ps.snapshot(Collecting())


def test_recording_by_hand(agg):
    agg.record(ps.Measurement("x", size_bytes=5, latency_seconds=0.25, self_seconds=0.125, rows=2))
    stage = agg.snapshot()["x"]
    assert (stage.rows, stage.size_bytes.sum) == (2, 5)
    assert (stage.latency_seconds.sum, stage.self_seconds) == pytest.approx((0.25, 0.125))
    with pytest.raises(ValueError, match="latency_seconds"):
        agg.record(ps.Measurement("x", latency_seconds=math.nan))
    with pytest.raises(TypeError, match="rows"):
        agg.record(ps.Measurement("x", rows=True))
    agg.record(ps.Measurement("x", unscanned=np.True_))
    assert agg.snapshot()["x"].unscanned == 1


def test_groups_beyond_a_hundred_count_under_other(agg):
    def consume(numbers):
        list(ps.watch(numbers, "x", aggregator=agg, by=str, rows=lambda _: 2))

    consume(range(80))
    thread = threading.Thread(target=consume, args=(range(150),))
    thread.start(), thread.join()
    groups = agg.snapshot()["x"].groups
    assert len(groups) == 101
    assert (groups["0"].elements, groups["0"].rows, groups["0"].size_bytes) == (2, 4, 16)
    assert (groups["99"].elements, groups["other"].elements) == (1, 50)


def test_a_tag_for_each_element_meets_a_limit(agg):
    with pytest.warns(ps.PipestatsWarning, match="tag made for each element") as caught:
        for number in range(MAX_TAGS + 50):
            with ps.span(f"item {number}", agg):
                pass
    snapshot = agg.snapshot()
    assert (len(caught), len(snapshot), snapshot[OVERFLOW_TAG].elements) == (1, MAX_TAGS + 1, 50)


def test_importing_loads_only_numpy_and_starts_nothing(script, tmp_path):
    script("""
        import os, sys, threading
        import pipestats
        heavy = {"pyarrow", "prometheus_client", "rich", "torch", "pandas", "cloudpickle"}
        assert not heavy & set(sys.modules)
        assert threading.active_count() == 1 and not os.listdir(os.environ["TMPDIR"])
    """)


def test_an_own_aggregator_alone_gets_the_right_index_and_warns_once():
    own = Collecting()
    parse = ps.stage(float, "parse", aggregator=own, on_nonfinite="count")
    list(map(parse, ["1", "2", "nan"]))
    assert own.seen[-1].finding.index == 2
    own.seen = None
    with pytest.warns(ps.PipestatsWarning) as caught:
        for _ in range(3):
            with ps.span("block", own):
                pass
    assert len(caught) == 1


def test_the_later_windows_logged_value_wins(agg):
    snapshots = [agg.snapshot()]
    with ps.Run([], agg) as run:
        for loss in run.steps([9.0, 1.0]):
            run.log(loss=loss)
            snapshots.append(agg.snapshot())
    a, b, c = snapshots
    assert ((b - a) + (c - b)).run.values == {"train": {"loss": 1.0}}


class Subclass(ps.Accumulator):
    def record(self, measurement):
        super().record(measurement)


class Delegating(ps.StatsAggregator):
    def __init__(self):
        self.inner = ps.Accumulator()

    def record(self, measurement):
        self.inner.record(measurement)

    def snapshot(self):
        return self.inner.snapshot()


@pytest.mark.parametrize("make", [Subclass, Delegating])
def test_an_own_record_keeps_the_stage_tree_and_the_wait(clock, make):
    own = make()
    read = ps.watch(clock.paced(0.001, range(200)), "read", aggregator=own)
    parse = ps.stage(lambda x: clock.burn(0.004) or x, "parse", aggregator=own)
    for _ in ps.watch(map(parse, read), "train", aggregator=own):
        clock.sleep(0.002)
    report = ps.report(own)
    assert own.snapshot().feeds == {("read", "train"), ("parse", "train")}
    assert [stage.elements for stage in own.snapshot().values()] == [200] * 3
    assert (report.bottleneck, round(report.wait_fraction, 2)) == ("parse", 0.71)


def test_an_own_record_may_leave_out_or_change_a_measurement():
    class Choosy(ps.Accumulator):
        def record(self, measurement):
            if measurement.size_bytes:
                measurement.rows = 5
                super().record(measurement)
                super().record(ps.Measurement("derived", latency_seconds=2))

    own = Choosy()
    list(ps.watch([b"", b"a"] * 300, "x", aggregator=own))
    x, derived = own.snapshot().values()
    assert (x.elements, x.rows, derived.latency_seconds.sum) == (300, 1500, pytest.approx(600))
