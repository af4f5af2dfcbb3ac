import logging

import pytest

import pipestats as ps


def batches(agg, clock, count, seconds=0.01, tag="train"):
    """Elements of 32 rows and 1,024 bytes."""
    return ps.watch(
        clock.paced(seconds, [bytes(1024)] * count), tag, aggregator=agg, rows=lambda _: 32
    )


def observing(**options):
    """A monitor whose floor nothing meets, and the list of its rates."""
    seen = []
    options |= {"every_n_steps": 5, "min_elements_per_second": 1e9}
    return ps.ThroughputMonitor(action=lambda error: seen.append(error.rates), **options), seen


def test_rates_leave_out_nested_eval_and_the_time_between_epochs(agg, clock):
    monitor, seen = observing()
    with ps.Run([monitor], agg) as run:
        for _ in run.epochs(2):
            for number, _ in enumerate(run.steps(batches(agg, clock, 8, 0))):
                clock.sleep(0.02)
                if number == 3:  # under the same tag, even
                    list(run.steps(batches(agg, clock, 20, 1), mode="eval"))
                clock.sleep(0.03)
            clock.sleep(500)
    rates = [
        (r.steps_per_second, r.elements_per_second, r.rows_per_second, r.bytes_per_second)
        for r in seen
    ]
    assert rates == [pytest.approx((20, 20, 640, 20480))] * 3


def test_rates_in_a_loop_that_someone_else_owns(agg, clock):
    monitor, seen = observing()
    with ps.Run([monitor], agg) as run:
        for _ in batches(agg, clock, 11):
            with run.step():
                clock.sleep(0.04)
    assert [(r.tag, r.rows_per_second) for r in seen] == [("train", pytest.approx(640))] * 2


@pytest.mark.parametrize(
    ("floor", "slow"),
    [
        ({"min_elements_per_second": 99}, False),
        ({"min_elements_per_second": 101}, True),
        ({"min_rows_per_second": 3100}, False),
        ({"min_rows_per_second": 3300}, True),
        ({"min_bytes_per_second": 102_000}, False),
        ({"min_bytes_per_second": 103_000}, True),
    ],
)
def test_floors(agg, clock, floor, slow):
    with ps.Run([ps.ThroughputMonitor(every_n_steps=5, action="stop", **floor)], agg) as run:
        clock.sleep(60)  # start-up is in no rate
        list(run.steps(batches(agg, clock, 20)))
    assert run.global_step == (6 if slow else 20)


def test_a_slowdown_against_the_usual_rate(agg, clock):
    monitor = ps.ThroughputMonitor(every_n_steps=5, max_slowdown=2, action="raise")
    with pytest.raises(ps.ThroughputError, match=r"usual 3\.20k"), ps.Run([monitor], agg) as run:
        for _ in run.steps(batches(agg, clock, 100)):
            clock.sleep(0.02 if run.global_step > 31 else 0.005 if run.global_step > 21 else 0)
    assert run.global_step == 36


def test_a_tag_that_names_no_stage_is_an_error(agg, clock):
    with (
        pytest.raises(ValueError, match="typo"),
        ps.Run([ps.ThroughputMonitor("typo", 2)], agg) as run,
    ):
        list(run.steps(batches(agg, clock, 5)))


def test_log_monitor_writes_one_line(agg, clock, caplog):
    caplog.set_level(logging.INFO, "pipestats")
    with ps.Run([ps.LogMonitor(10)], agg) as run:
        for _ in run.steps(batches(agg, clock, 12)):
            clock.sleep(0.03)
            run.log(loss=0.25, batch=[1, 2, 3])
    assert caplog.messages == [
        "train step 1: loss=0.25",
        "train step 11: 25.0 steps/s, 800 rows/s, 25.0 KiB/s, wait 25%, loss=0.25",
    ]


def test_monitors_say_once_that_they_are_off(agg, monkeypatch):
    monkeypatch.setenv("PIPESTATS_DISABLE", "1")
    monitors = [ps.NaNMonitor(None, 1), ps.ThroughputMonitor(None, 1, 1e9), ps.Watchdog()]
    with (
        pytest.warns(ps.PipestatsWarning) as caught,
        ps.Run([*monitors, ps.TerminateOnNaN()], agg) as run,
    ):
        for x in run.steps(ps.watch([1.0, 1.0, float("nan"), 1.0], "x")):
            run.log(loss=x)
    assert ["is off" in str(warning.message) for warning in caught] == [True] * 3
    assert run.global_step == 3


@pytest.mark.parametrize("length", [2, 3, 8])
def test_short_epochs_and_the_time_after_break_bend_no_rate(agg, clock, length):
    monitor, seen = observing()
    with ps.Run([monitor], agg) as run:
        for _ in run.epochs(12):
            for number, _ in enumerate(run.steps(batches(agg, clock, 100, 0.02)), 1):
                if number == length:
                    break
            clock.sleep(60)  # a checkpoint
    assert [rates.elements_per_second for rates in seen] == pytest.approx([50] * len(seen))
    assert len(seen) > 3


def test_a_stage_in_another_aggregator_is_no_rate_of_zero(agg, clock):
    monitor = ps.ThroughputMonitor(every_n_steps=5, min_rows_per_second=1, action="stop")
    with pytest.raises(ValueError, match="the Run's aggregator"), ps.Run([monitor], agg) as run:
        list(run.steps(batches(ps.InMemoryAggregator(), clock, 20)))


@pytest.mark.filterwarnings("ignore:.*unsized")
def test_unsized_elements_later_in_a_job_only_warn(agg, clock):
    data = ps.watch(clock.paced(0.01, [b"a"] * 10 + [object()] * 20), "x", aggregator=agg)
    monitor = ps.ThroughputMonitor(every_n_steps=5, min_bytes_per_second=1)
    with pytest.warns(ps.PipestatsWarning, match="can't check"), ps.Run([monitor], agg) as run:
        assert len(list(run.steps(data))) == 30


def test_a_monitor_that_only_warns_never_raises_for_its_floor(agg, clock):
    monitor = ps.ThroughputMonitor(every_n_steps=5, min_rows_per_second=1)
    with (
        pytest.warns(ps.PipestatsWarning, match="can't check") as said,
        ps.Run([monitor], agg) as run,
    ):
        assert len(list(run.steps(clock.paced(0.01, range(20))))) == 20
    assert len(said) == 1


def test_loops_of_one_step_are_said_to_have_no_rate(agg, clock):
    monitor = ps.ThroughputMonitor(every_n_steps=2, min_elements_per_second=100)
    with pytest.warns(ps.PipestatsWarning, match="no rate"), ps.Run([monitor], agg) as run:
        for _ in run.epochs(10):
            list(run.steps(batches(agg, clock, 1)))


@pytest.mark.parametrize("every", [5, 100])
def test_a_smooth_fourfold_decline_is_a_slowdown(agg, clock, every):
    monitor = ps.ThroughputMonitor(every_n_steps=every, max_slowdown=2, action="stop")
    with ps.Run([monitor], agg) as run:
        for _ in run.steps(batches(agg, clock, 1500, 0)):
            clock.sleep(0.01 * 4 ** (run.global_step / 1500))
    assert 750 < run.global_step < 1200
    assert "the loop's own work takes" in run.stop_reason


def test_a_slow_sink_is_named_and_not_the_stage_that_the_loop_reads(agg, clock):
    write = ps.stage(clock.sleep, "write", aggregator=agg)
    monitor = ps.ThroughputMonitor(every_n_steps=10, max_slowdown=2, action="stop")
    with ps.Run([monitor], agg) as run:
        for _ in run.steps(batches(agg, clock, 100)):
            write(0.2 if run.global_step > 51 else 0.01)
    assert '"write", in the loop\'s body, rose from 10.0 ms to 200 ms' in run.stop_reason


@pytest.mark.parametrize(
    ("usual", "slow", "cause"),
    [
        ((0.01, 0), (0.01, 0.05), "; the cause is a wait for a free core"),
        ((0.003, 0.009), (0.015, 0.045), '; the time in "read" rose'),
    ],
)
def test_a_wait_for_a_core_is_not_the_stages_time(agg, clock, usual, slow, cause):
    def read():
        for work, starved in [usual] * 201 + [slow] * 50:
            yield clock.burn(work), clock.starve(starved)

    monitor = ps.ThroughputMonitor(every_n_steps=40, max_slowdown=2, action="stop")
    with ps.Run([monitor], agg) as run:
        list(run.steps(ps.watch(read(), "read", aggregator=agg)))
    assert cause in run.stop_reason and run.stop_reason.count("core") == cause.count("core")
