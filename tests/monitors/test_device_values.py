"""Logged tensors that the scan can't simply read."""

import math

import pytest

import pipestats as ps
from tests.monitors.test_nan import stops

torch = pytest.importorskip("torch")
rules = pytest.importorskip("pipestats.measure.libraries.torch")


@pytest.fixture
def _unscannable(monkeypatch):
    """CPU tensors stand in for those of a device that has no scan."""
    monkeypatch.setattr(rules, "_on_host", lambda x: False)
    monkeypatch.setattr(rules, "_marker", None)


@pytest.mark.usefixtures("_unscannable")
@pytest.mark.filterwarnings("error")
def test_a_single_number_that_cannot_be_scanned_is_read(agg):
    assert "NaN" in stops(agg, ps.TerminateOnNaN(), loss=torch.tensor([math.nan]))
    assert stops(agg, ps.TerminateOnNaN(), loss=torch.ones(1)) is None


@pytest.mark.usefixtures("_unscannable")
@pytest.mark.parametrize(("length", "tracing"), [(2, ()), (1, ("cpu",))])
def test_a_value_that_cannot_be_read_warns_once(agg, monkeypatch, length, tracing):
    monkeypatch.setattr(rules, "_TRACING_DEVICES", tracing)
    with pytest.warns(ps.PipestatsWarning, match='can\'t check "loss"') as caught:
        assert stops(agg, ps.TerminateOnNaN(), loss=torch.full([length], math.nan)) is None
    assert len(caught) == 1


@pytest.mark.usefixtures("_unscannable")
def test_each_stage_that_should_raise_says_that_it_could_not_scan(watch):
    with pytest.warns(ps.PipestatsWarning, match="not scanned whole") as caught:
        for tag, action in [("a", "count"), ("b", "raise"), ("c", "raise")]:
            list(watch([torch.tensor([math.nan])] * 3, tag, on_nonfinite=action))
    assert len(caught) == 3
