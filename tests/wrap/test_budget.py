"""`size="sampled"`, and what the report says that measuring cost."""

import numpy as np
import pytest

import pipestats as ps
from pipestats.measure import registry
from pipestats.wrap import budget

pytestmark = pytest.mark.usefixtures("either_path")


@pytest.fixture
def costly(clock, monkeypatch):
    """An element of 100 bytes that takes a millisecond to size."""

    class Costly:
        pass

    monkeypatch.setattr(budget, "_spenders", {})
    monkeypatch.setattr(budget, "_limited", set())
    monkeypatch.setattr(registry, "_registered", {})
    ps.register_type(Costly, size=lambda _: clock.burn(0.001) or 100)
    return Costly()


@pytest.mark.filterwarnings("error")
def test_costly_sizes_keep_to_the_budget_and_counts_and_times_stay_exact(agg, clock, costly):
    steps = [ps.stage(lambda x: x, f"step {n}", aggregator=agg, size="sampled") for n in range(3)]
    start = clock()
    for element in clock.paced(0.004, [costly] * 5000):
        for step in steps:
            step(element)
    assert clock() - start == pytest.approx(20 * (1 + budget.SHARE), rel=0.002)
    for stage in agg.snapshot().values():
        assert (stage.elements, stage.latency_seconds.sum, stage.size_bytes.mean) == (5000, 0, 100)
        assert stage.unsized == stage.skipped == 5000 - stage.size_bytes.count
        assert 25 < stage.size_bytes.count < 45


@pytest.mark.parametrize(
    "element", [b"abc", np.zeros(10**6), {"x": np.zeros(3), "box": [1, 2, 3, 4], "name": "a"}]
)
def test_cheap_elements_are_all_sized(watch, stats, element):
    list(watch([element] * 6000, f"cheap {type(element)}", size="sampled"))
    sizes = stats(f"cheap {type(element)}").size_bytes
    assert (sizes.count, sizes.sum) == (6000, 6000 * ps.sizeof(element))


def test_a_few_cheap_elements_buy_no_costly_ones(watch, clock, costly):
    start = clock()
    list(watch(clock.paced(0.004, [None, costly, costly, costly] * 1500), size="sampled"))
    assert clock() - start < 24 * (1 + 3 * budget.SHARE)


def test_wrappers_are_exact_by_default(watch, stats, costly):
    list(watch([costly] * 300))
    assert stats().size_bytes.count == 300


def test_a_rate_of_bytes_allows_for_what_was_skipped(agg, watch, clock, costly):
    monitor = ps.ThroughputMonitor(every_n_steps=10, min_bytes_per_second=9000, action="raise")
    with ps.Run([monitor], agg) as run:
        list(run.steps(watch(clock.paced(0.01, [costly] * 300), size="sampled")))
    assert monitor.rates.bytes_per_second == pytest.approx(10_000, rel=0.02)


def test_the_report_states_the_cost_and_what_to_change(agg, watch, clock, costly):
    step = ps.stage(lambda x: clock.burn(0.003) or x, "step", aggregator=agg)
    list(watch(map(step, [costly] * 500), "train", size=None))
    cost, remedy = ps.report(agg).advice[-2:]
    assert float(cost.split("and ")[1].split("%")[0]) == pytest.approx(25, abs=1.5)
    assert remedy.startswith('It cost most in "step", which takes') and "sampled" in remedy


def test_the_remedy_for_costly_fields_is_not_to_stop_scanning(agg, watch, clock):
    rules = {"": lambda value: clock.burn(0.001) or True}
    step = ps.stage(lambda x: x, "step", aggregator=agg, expect=rules, on_nonfinite="count")
    list(watch(clock.paced(0.003, map(step, [1.0] * 500)), "train", size=None))
    assert ps.report(agg).advice[-1].startswith('It cost most in "step", whose fields are checked')
