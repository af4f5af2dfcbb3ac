import math

import numpy as np
import pytest

import pipestats as ps


def scanned(agg, values, tag="x"):
    return ps.watch(values, tag, aggregator=agg, on_nonfinite="count")


def test_nan_monitor_raises_at_its_next_poll_and_blames_the_element(agg):
    data = scanned(agg, [1.0, 1.0, math.nan] + [1.0] * 20)
    with (
        pytest.raises(ps.NonFiniteError) as caught,
        ps.Run([ps.NaNMonitor(every_n_steps=5)], agg) as run,
    ):
        list(run.steps(data))
    assert (run.global_step, caught.value.finding.index) == (6, 2)


def test_nan_monitor_polls_once_more_at_the_end(agg):
    with pytest.raises(ps.NonFiniteError, match="Inf"), ps.Run([ps.NaNMonitor()], agg) as run:
        list(run.steps(scanned(agg, [1.0, 1.0, math.inf])))


def test_nan_monitor_acts_on_each_new_finding_once(agg):
    list(scanned(agg, [math.nan]))  # before the run
    findings = []
    with ps.Run([ps.NaNMonitor(every_n_steps=1, action=findings.append)], agg) as run:
        list(run.steps(scanned(agg, [1.0, math.nan, 1.0, 1.0, math.nan, 1.0])))
    assert [finding.index for finding in findings] == [1, 4]
    assert run.snapshot().run.events == {"NaNMonitor": {"nonfinite": 2}}


def test_nan_monitor_names_the_first_stage_among_its_tags(agg):
    def stop_reason(tags):
        with ps.Run([ps.NaNMonitor(tags, action="stop")], agg) as run:
            list(run.steps(scanned(agg, iter(scanned(agg, [math.nan, 1.0], "in")), "out")))
        return run.stop_reason

    assert 'NaN in "in"' in stop_reason(None)
    assert 'NaN in "out"' in stop_reason("out")


def test_nan_monitor_may_only_warn(agg):
    with (
        pytest.warns(ps.PipestatsWarning, match="element 0"),
        ps.Run([ps.NaNMonitor(action="warn")], agg) as run,
    ):
        assert len(list(run.steps(scanned(agg, [math.nan, 1.0])))) == 2


@pytest.mark.filterwarnings("ignore:.*never saw")
@pytest.mark.parametrize("tags", [None, "x", "typo"])
def test_nan_monitor_refuses_to_watch_nothing(agg, tags):
    with pytest.raises(ValueError, match="on_nonfinite"), ps.Run([ps.NaNMonitor(tags)], agg) as run:
        list(run.steps(ps.watch([1.0], "x", aggregator=agg)))


def test_nan_monitor_works_by_hand():
    monitor = ps.NaNMonitor("by hand", action="stop")
    monitor.begin()
    monitor.step_begin(1)
    list(scanned(None, [math.nan], "by hand"))
    assert monitor.step_end(1, {}) is True


def stops(agg, monitor, mode="train", ds_id=None, **values):
    with ps.Run([monitor], agg) as run:
        for _ in run.steps(range(3), mode, ds_id):
            run.log(**values)
    return run.stop_reason


@pytest.mark.parametrize(
    "value",
    [
        math.nan,
        -math.inf,
        np.float32("nan"),
        [1.0, math.inf],
        complex(1, math.nan),
        np.array([[0, math.nan]]),
        {"a": math.nan},
    ],
    ids=repr,
)
def test_terminate_stops_on_any_non_finite_value(agg, value):
    assert '"val_loss" at train step 1' in stops(agg, ps.TerminateOnNaN(), val_loss=value)


@pytest.mark.filterwarnings("ignore:.*can't check")
@pytest.mark.parametrize("value", [1.0, 10**400, "nan", None, {"a": 1}, object()], ids=type)
def test_terminate_lets_other_values_pass(agg, value):
    assert stops(agg, ps.TerminateOnNaN(), loss=value) is None


def test_terminate_picks_its_names(agg):
    values = {"loss": 1.0, "accuracy": math.nan, "norm": math.inf}
    assert stops(agg, ps.TerminateOnNaN(), **values) is None
    assert 'NaN in "accuracy", Inf in "norm"' in stops(agg, ps.TerminateOnNaN("*"), **values)
    assert "accuracy" not in stops(agg, ps.TerminateOnNaN(["norm", "absent"]), **values)


@pytest.mark.filterwarnings("ignore:.*checked nothing")
@pytest.mark.parametrize(
    ("options", "mode", "ds_id", "stopped"),
    [
        ({"mode": "eval"}, "train", None, False),
        ({"mode": ["eval", "test"]}, "test", None, True),
        ({"mode": "!infer"}, "eval", None, True),
        ({"mode": "!infer"}, "infer", None, False),
        ({"mode": ["!train", "!eval", "!test", "!infer"]}, "train", None, False),
        ({"ds_id": "a"}, "train", "a", True),
        ({"ds_id": "a"}, "train", None, False),
        ({"ds_id": "!a"}, "train", None, True),
        ({"ds_id": "!a"}, "train", "a", False),
    ],
)
def test_terminate_keeps_to_its_modes_and_datasets(agg, options, mode, ds_id, stopped):
    assert bool(stops(agg, ps.TerminateOnNaN(**options), mode, ds_id, loss=math.nan)) is stopped


def test_terminate_checks_an_epochs_values(agg):
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        for epoch in run.epochs(5):
            list(run.steps([0]))
            run.log(mean_loss=math.nan if epoch == 1 else 0.0)
    assert (epoch, run.stop_reason) == (
        1,
        'TerminateOnNaN: NaN in "mean_loss" at the end of epoch 1',
    )


def test_terminate_warns_if_nothing_ever_matched(agg):
    with pytest.warns(ps.PipestatsWarning, match="checked nothing"):
        stops(agg, ps.TerminateOnNaN(), error=math.nan)


def test_terminate_checks_values_between_loops_where_there_are_no_epochs(agg):
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        for loss in (1.0, math.nan, 1.0):
            list(run.steps([0]))
            run.log(val_loss=loss)
    assert (run.global_step, "val_loss" in run.stop_reason) == (2, True)
