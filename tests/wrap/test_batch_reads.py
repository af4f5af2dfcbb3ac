"""A batch's samples are scanned, and their fields taken, once the whole batch has been read."""

import numpy as np
import pytest

from pipestats.wrap.items import read_each

pytestmark = pytest.mark.usefixtures("either_path")


class Samples:
    def __init__(self, fails=None):
        self.fails = fails

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == self.fails:
            raise OSError
        return {"x": np.full(3, np.nan if index in (70, 75) else 1.0), "id": index}


def test_each_sample_counts_once_and_keeps_its_index(agg, watch):
    data = watch(Samples(), fields=True, on_nonfinite="count")
    for start in range(0, 200, 20):
        read_each(data, range(start, start + 20))
    stage = agg.snapshot()["s"]
    assert (stage.elements, stage.nan, stage.fields["id"].counts) == (
        200,
        6,
        dict.fromkeys(range(200), 1),
    )
    assert [finding.index for finding in stage.findings] == [70, 75]


def test_the_samples_before_a_failed_read_are_looked_at(agg, watch):
    data = watch(Samples(fails=72), fields=True, on_nonfinite="count")
    read_each(data, range(10))
    with pytest.raises(OSError):
        read_each(data, range(10, 100))
    stage = agg.snapshot()["s"]
    assert (stage.elements, stage.nan, stage.fields["id"].count) == (72, 3, 72)


def test_the_look_is_measuring_and_not_the_callers_own_time(agg, watch, clock, monkeypatch):
    data = watch(Samples(), on_nonfinite="count")
    read_each(data, range(2))
    monkeypatch.setattr("pipestats.wrap.record._look", lambda *_: clock.sleep(0.01))
    list(watch((read_each(data, range(20)) for _ in range(5)), "batch"))
    snapshot = agg.snapshot()
    assert snapshot["batch"].self_seconds == pytest.approx(0, abs=1e-6)
    assert sum(a.measuring_ns for a in snapshot["s"].lanes) == pytest.approx(1e9, rel=1e-3)


@pytest.mark.parametrize("form", [lambda a: a, lambda a: {"x": a[:]}], ids=["itself", "a view"])
def test_a_buffer_that_is_filled_again_is_looked_at_after_each_read(agg, watch, form):
    buffer = np.zeros(4)

    class Refilled(Samples):
        def __getitem__(self, index):
            buffer[:] = np.nan if index in (21, 47) else index
            return form(buffer)

    data = watch(Refilled(), on_nonfinite="count")
    for start in range(0, 64, 16):
        read_each(data, range(start, start + 16))
    stage = agg.snapshot()["s"]
    assert (stage.nan, [finding.index for finding in stage.findings]) == (8, [21, 47])
