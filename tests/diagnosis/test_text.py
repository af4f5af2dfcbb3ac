"""What the text report leaves out, and that the other forms keep it."""

import json

import pytest

import pipestats as ps
from pipestats.stats import text
from tests.diagnosis.test_verdict import MS, lane, snapshot_of


def loader_report(sampler_ms=0.001, steps=2, measuring_ms=0):
    train = lane("t", "main", 8, gap_ms=2, kind="loader", busy_ms=8 + sampler_ms)
    sampler = lane("t/sampler", "main", sampler_ms, caller="t")
    fetch = lane(
        "t/fetch", "w", 9, gap_ms=1, kind="item", consumer="t", measuring_ns=measuring_ms * MS
    )
    quick = (lane(f"t/step{n}", "w", 0.001, caller="t/fetch") for n in range(steps))
    return ps.report(snapshot_of(train, sampler, fetch, *quick))


def test_a_number_stays_with_its_unit():
    assert text.wrap("it took 422 ms for 12 samples", room=12) == [
        "it took",
        "422 ms for",
        "12 samples",
    ]
    assert text.wrap("it took 422 steps", room=12) == ["it took 422", "steps"]


def test_a_sampler_has_a_row_only_if_it_takes_time():
    report = loader_report()
    assert "t/sampler" not in str(report) and "t/step1" in str(report)
    assert "t/sampler" in report.to_html() and "t/sampler" in report.to_json()
    assert "t/sampler" in str(loader_report(sampler_ms=1))


def test_a_long_table_leaves_out_its_quick_steps():
    report = loader_report(steps=30)
    assert "30 quick steps are left out" in str(report) and "t/step" not in str(report)
    assert "t/fetch" in str(report) and len(json.loads(report.to_json())["stages"]) == 33


@pytest.mark.parametrize(("measuring_ms", "shown"), [(1, False), (300, False), (3000, True)])
def test_measuring_is_mentioned_only_where_it_cost_much(measuring_ms, shown):
    report = loader_report(measuring_ms=measuring_ms)
    assert ("Measuring cost" in str(report), "It cost most" in str(report)) == (shown, shown)
    assert "Measuring cost" in report.to_html() and "Measuring cost" in " ".join(report.advice)


def test_an_empty_column_is_left_out(agg, clock, watch):
    for _ in watch(clock.paced(0.001, range(20))):
        clock.sleep(0.1)
    (headings,) = (line for line in str(ps.report(agg)).splitlines() if line.startswith("stage"))
    assert headings.split() == ["stage", "where", "out", "rate", "self/elem", "cpu"]


def test_wide_tables_with_a_problem_fit_one_screen(agg, watch):
    records = [{f"c{n}": 1.0 for n in range(40)} for _ in range(50)]
    records[30]["c39"] = float("nan")
    for tag in "abc":
        records = watch(records, tag, fields=True, on_nonfinite="count")
    list(records)
    lines = str(ps.report(agg)).splitlines()
    assert lines[0].startswith("NONFINITE") and len(lines) <= 30
    assert lines[lines.index('Fields of "a":') + 2].split()[0] == "c39"


@pytest.mark.parametrize("used", [False, True])
def test_a_gpu_is_mentioned_only_if_the_process_uses_one(agg, clock, watch, monkeypatch, used):
    data = pytest.importorskip("torch.utils.data")
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: used)
    for _ in watch(data.DataLoader(range(20), collate_fn=lambda batch: clock.sleep(0.008))):
        clock.sleep(0.002)
    report = ps.report(ps.Snapshot.from_json(agg.snapshot().to_json()))
    assert report.verdict == "input-bound" and ("GPU" in str(report)) == used
