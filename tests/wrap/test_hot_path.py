"""Which path a call takes. The tests that use `either_path` check that both give the same."""

import pytest

import pipestats as ps
from pipestats.wrap.call import Call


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
