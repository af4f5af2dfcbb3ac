"""Which path a call takes. The tests that use `either_path` check that both give the same."""

import abc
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
    # The nine batches after start-up are all samples.
    assert general.count("step") > 900 and general.count("read") < 100


@pytest.mark.parametrize("buffered", [5, 100, 5000])
def test_each_pass_has_its_start_up(agg, watch, clock, monkeypatch, buffered):
    general, begin = [], Call.begin
    monkeypatch.setattr(Call, "begin", lambda *a: general.append(1) or begin(*a))

    def shuffled():
        rows = iter(watch(clock.paced(0.001, range(buffered + 300)), "read"))
        yield from list(itertools.islice(rows, buffered))
        yield from rows

    for passes in (1, 2, 3):
        list(watch(shuffled(), "shuffle"))
        (lane,) = agg.snapshot()["read"].lanes
        assert lane.startup_elements == passes * buffered
        assert lane.startup_self_ns == pytest.approx(passes * buffered * 1e6)
    assert lane.samples > 12 and len(general) < 300 + buffered // 4


def test_a_class_with_a_metaclass_stays_on_the_hot_path_without_sizes(watch, clock, monkeypatch):
    slow, measure = [], Probe.measure
    monkeypatch.setattr(Probe, "measure", lambda *a: slow.append(1) or measure(*a))
    element = abc.ABCMeta("Tensor", (), {})()
    assert len(list(watch([element] * 100, size=None))) == 100 and len(slow) < 20


def test_a_sample_that_slows_many_calls_comes_rarely(agg, watch, clock):
    def batch_samples(rows_in_batch):
        rows = iter(watch(clock.paced(0.01 / rows_in_batch, range(500 * rows_in_batch)), "read"))
        tag = f"batch of {rows_in_batch}"
        list(watch(iter(lambda: list(itertools.islice(rows, rows_in_batch)), []), tag))
        return agg.snapshot()[tag].lanes[0].samples

    assert 12 < batch_samples(40) < 20 and batch_samples(1) > 30
