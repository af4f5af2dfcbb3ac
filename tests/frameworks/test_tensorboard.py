"""What SummarySaver writes, as TensorBoard's own reader finds it."""

import errno

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX.record_writer import RecordWriter

import pipestats as ps
from pipestats.integrations.tensorboard import SummarySaver
from tests.frameworks.programs import documented, run_source


def read(logdir):
    return EventAccumulator(str(logdir), {"histograms": 0}).Reload()


def scalars(events, tag):
    return {event.step: pytest.approx(event.value, 1e-4) for event in events.Scalars(tag)}


def test_rates_and_values_at_each_nth_step_and_the_last(agg, clock, tmp_path):
    elements = clock.paced(0.3, [np.zeros(10, "f4")] * 13)
    data = ps.watch(elements, "léer <1>", aggregator=agg, rows=len)
    with ps.Run([SummarySaver(tmp_path, every_n_steps=5)], agg) as run:
        for _ in run.steps(data):
            clock.sleep(0.2)
            run.log(loss=1 / run.global_step, batch=np.zeros(3))
    events, later = read(tmp_path), (6, 11, 13)
    assert scalars(events, "logged/loss") == {step: 1 / step for step in (1, *later)}
    assert "logged/batch" not in events.Tags()["scalars"]
    for tag, value in {
        "loop/steps_per_second": 2,
        "loop/wait_fraction": 0.6,
        "léer <1>/elements_per_second": 2,
        "léer <1>/rows_per_second": 20,
        "léer <1>/bytes_per_second": 80,
    }.items():
        assert scalars(events, tag) == dict.fromkeys(later, value), tag


def test_histograms_hold_every_element_in_its_bucket(agg, clock, tmp_path):
    sizes = np.random.default_rng(0).lognormal(5, 2, 300).astype(int)
    data = ps.watch(clock.paced(0.25, map(bytes, sizes)), "read", aggregator=agg)
    with ps.Run([SummarySaver(tmp_path)], agg) as run:
        list(run.steps(data))
    events = read(tmp_path)
    written = events.Histograms("read/size_bytes")
    assert [(e.step, e.histogram_value.num) for e in written] == [
        (n, n) for n in (1, 101, 201, 300)
    ]
    last = written[-1].histogram_value
    assert (last.min, last.max, last.sum) == (sizes.min(), sizes.max(), sizes.sum())
    assert last.sum_squares == pytest.approx((sizes**2).sum())
    assert np.cumsum(last.bucket).tolist() == [
        (sizes <= limit).sum() for limit in last.bucket_limit
    ]
    for low, high, count in zip(
        last.bucket_limit, last.bucket_limit[1:], last.bucket[1:], strict=False
    ):
        assert not count or high - low <= max(1, 0.04 * high)
    latency = events.Histograms("read/latency_seconds")[-1].histogram_value
    assert (latency.num, latency.sum, latency.bucket_limit) == (300, 75, [0.25])


def test_it_can_be_read_during_the_run_and_eval_steps_add_nothing(agg, tmp_path):
    with ps.Run([SummarySaver(tmp_path, 1)], agg) as run:
        for _ in run.steps(range(2)):
            run.log(loss=run.global_step)
            for _ in run.steps(range(3), "eval"):
                run.log(loss=-1)
        assert [(e.step, e.value) for e in read(tmp_path).Scalars("logged/loss")] == [
            (1, 1),
            (2, 2),
        ]


def test_a_full_disk_costs_one_warning_and_no_step(agg, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ps.Run([SummarySaver(tmp_path, 1)], agg) as run:
        monkeypatch.setattr(RecordWriter, "write", full)
        with pytest.warns(ps.PipestatsWarning, match="No space left") as caught:
            assert list(run.steps(range(30))) == list(range(30))
    assert len(caught) == 1


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="logdir must be a path"):
        SummarySaver(100)
    with pytest.raises(ValueError, match="every_n_steps"):
        SummarySaver("logs", 0)


def test_the_documented_program(tmp_path):
    run_source(documented("trainers.md")["TensorBoard"], tmp_path)
    assert read(tmp_path / "logs").Histograms("read/size_bytes")[-1].histogram_value.num == 50
