"""Which path a call takes. The tests that use `either_path` check that both give the same."""

import itertools

import pytest

import pipestats as ps
from pipestats.wrap.call import Call
from pipestats.wrap.probe import Probe


@pytest.mark.parametrize("kind", ["iterator", "function", "dataset"])
def test_the_hot_path_is_really_taken(agg, clock, monkeypatch, kind):
    general, begin = [], Call.begin
    monkeypatch.setattr(Call, "begin", lambda *a, **k: general.append(1) or begin(*a, **k))
    numbers = range(100)
    if kind == "iterator":
        list(ps.watch(clock.paced(1e-6, numbers), "x", aggregator=agg))
    elif kind == "function":
        list(map(ps.stage(abs, "x", aggregator=agg), numbers))
    else:
        list(map(ps.watch(numbers, "x", aggregator=agg).__getitem__, numbers))
    assert agg.snapshot()["x"].elements == 100
    assert agg.snapshot()["x"].lanes[0].samples < 20
    assert 0 < len(general) < 20


@pytest.mark.parametrize("option", ["rows", "key", "by"])
def test_rows_key_and_by_stay_on_the_hot_path(watch, stats, clock, monkeypatch, option):
    slow, measure = [], Probe.measure
    monkeypatch.setattr(Probe, "measure", lambda *a: slow.append(1) or measure(*a))
    list(watch([b"ab"] * 100, **{option: len}))
    assert stats().rows == (200 if option == "rows" else 100)
    assert [g.size_bytes for g in stats().groups.values()] == [200] * (option == "by")
    assert len(slow) < 20


def test_a_sample_of_a_batch_leaves_the_deeper_steps_on_the_hot_path(
    agg, watch, clock, monkeypatch
):
    general, begin = [], Call.begin
    monkeypatch.setattr(Call, "begin", lambda *a: general.append(a[0].probe.tag) or begin(*a))
    rows = iter(watch(watch(clock.paced(0.001, range(1000)), "read"), "step"))
    batches = watch(iter(lambda: list(itertools.islice(rows, 100)), []), "batch")
    assert sum(map(len, batches)) == agg.snapshot()["read"].elements == 1000
    # All ten batches are samples. Start-up takes the general path too.
    assert general.count("step") > 1000 and general.count("read") < 300
