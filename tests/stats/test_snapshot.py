import dataclasses
import hashlib
import json
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pipestats as ps
from pipestats.stats import Buffer
from pipestats.stats.text import width

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def rich_snapshot(agg, clock):
    rows = [{"x": np.array([1.0, math.nan]), "lang": "en"}, {"x": None, "lang": "fr"}] * 3
    options = {"on_nonfinite": "count", "by": lambda r: r["lang"], "key": lambda r: r["lang"]}
    read = ps.watch(clock.paced(0.01, rows), "read", aggregator=agg, **options)
    ps.watch([], "unused", aggregator=agg)
    with ps.Run([], agg) as run:
        for _ in run.steps(ps.watch(iter(read), "train", aggregator=agg)):
            clock.sleep(0.005)
            run.log(loss=math.inf)
    with ps.span("open", agg):
        return agg.snapshot()


def test_a_window_holds_what_came_between(agg):
    list(ps.watch([b"a" * 10] * 3, "x", aggregator=agg, by=len))
    early = agg.snapshot()
    list(ps.watch([b"a" * 1000] * 2, "x", aggregator=agg, by=len))
    list(ps.watch([1], "new", aggregator=agg))
    late = agg.snapshot()
    window = late - early
    assert (window["x"].elements, window["x"].size_bytes.sum) == (2, 2000)
    assert {name: g.elements for name, g in window["x"].groups.items()} == {"10": 0, "1000": 2}
    assert window["new"].elements == 1
    assert (window.start, window.end) == (early.end, late.end)
    assert (early + window)["x"].size_bytes.counts == late["x"].size_bytes.counts
    assert (early + window)["x"].self_seconds == late["x"].self_seconds
    with pytest.raises(ValueError, match="in that order"):
        early - late


def test_a_window_has_only_its_own_findings(agg):
    dataset = ps.watch(
        [math.nan, 1.0, math.inf, math.nan], "x", aggregator=agg, on_nonfinite="count"
    )
    snapshots = []
    for indices in ([0], [1], [2, 3]):
        [dataset[index] for index in indices]
        snapshots.append(agg.snapshot())
    assert (snapshots[1] - snapshots[0])["x"].first_nonfinite is None
    window = (snapshots[2] - snapshots[1])["x"]
    assert (window.first_nonfinite.index, window.last_nonfinite.index) == (2, 3)


def test_snapshots_of_different_aggregators_merge():
    a, b = ps.InMemoryAggregator(), ps.InMemoryAggregator()
    list(ps.watch([b"ab"], "x", aggregator=a))
    list(ps.watch([b"abcd", b""], "x", aggregator=b))
    sizes = (a.snapshot() + b.snapshot())["x"].size_bytes
    assert (sizes.count, sizes.sum, sizes.min, sizes.max) == (3, 6, 0, 4)


def test_a_snapshot_is_read_only(rich_snapshot):
    with pytest.raises(TypeError):
        rich_snapshot["read"] = None
    with pytest.raises(AttributeError):
        rich_snapshot["read"].rows = 0


def test_json_and_pickle_round_trip(rich_snapshot):
    text = rich_snapshot.to_json()
    json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
    assert ps.Snapshot.from_json(text) == rich_snapshot
    assert pickle.loads(pickle.dumps(rich_snapshot)) == rich_snapshot


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_saved_again_by_an_editor_reads_the_same(rich_snapshot, encoding):
    text = json.dumps(json.loads(rich_snapshot.to_json()), indent=2).replace("\n", "\r\n")
    assert ps.Snapshot.from_json(text.encode(encoding)) == rich_snapshot


def test_format_version_1_opens_whole():
    text = (SAMPLES / "version-1.json").read_text()
    snapshot = ps.Snapshot.from_json(text)
    read = snapshot["read"]
    assert (read.elements, read.nan, read.nulls, read.size_bytes.sum) == (6, 3, 3, 60)
    assert read.latency_seconds.sum == pytest.approx(0.06)
    assert (read.first_nonfinite.path, read.first_nonfinite.key) == ("x[1]", "en")
    assert read.groups["fr"].elements == 3
    assert snapshot.feeds == {("read", "train")}
    assert [call.tag for call in snapshot.in_flight] == ["open"]
    assert snapshot.run.values == {"train": {"loss": math.inf}}
    assert ps.report(snapshot).bottleneck == "read"


@pytest.mark.parametrize(
    ("name", "digest"),
    [("version-1", "86615e344f4828ee"), ("version-1-workers", "c3e8c5cf303a7fb2")],
)
def test_a_released_sample_never_changes(name, digest):
    assert hashlib.sha256((SAMPLES / f"{name}.json").read_bytes()).hexdigest().startswith(digest)


@pytest.mark.parametrize("name", ["version-1-workers", "version-2"])
def test_workers_ranks_and_queues_open_whole(name):
    snapshot = ps.Snapshot.from_json((SAMPLES / f"{name}.json").read_text())
    assert ps.Snapshot.from_json(snapshot.to_json()) == snapshot
    assert f"{snapshot}\n" == (SAMPLES / f"{name}.txt").read_text()
    assert {(a.worker, a.owner.rank, a.owner.role) for a in snapshot.lanes if a.elements} == {
        ("rank 1/main", 1, "main"),
        ("rank 1/prefetch train", 1, "other"),
        ("rank 1/worker 0", 1, "loader"),
        ("rank 1/worker 1", 1, "loader"),
    }
    assert (snapshot["train"].buffer.room, snapshot["unused"].touched) == (8, ("keys",))
    report = ps.report(snapshot)
    assert (report.bottleneck, report.nonfinite_origin.index) == ("loader/fetch", 5)
    assert [(s.tag, s.worker, s.dead) for s in report.stalls] == [("die", "rank 1/helper", True)]


def test_a_field_that_a_file_lacks_takes_its_default(rich_snapshot):
    body = json.loads(rich_snapshot.to_json())
    del body["live_workers"], body["stages"]["train"]["sections"], body["in_flight"][0]["stack"]
    stages = {**rich_snapshot, "train": replace(rich_snapshot["train"], sections={})}
    assert ps.Snapshot.from_json(json.dumps(body)) == replace(rich_snapshot, _stages=stages)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("tag,count", "not JSON"),
        (b"\x89PNG\xff", "not text"),
        ("[1]", "not a pipestats snapshot"),
        ("[" * 100_000, "not JSON"),
        ('{"format":"pipestats-snapshot","version":1,"sta', "truncated"),
        ('{"format":"pipestats-snapshot","version":99}', "version 99, newer"),
        ('{"format":"pipestats-snapshot","version":1}', "lacks stages"),
    ],
    ids=range(8),
)
def test_bad_json_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        ps.Snapshot.from_json(text)


def test_json_whose_tag_was_edited_in_one_place_is_refused(rich_snapshot):
    with pytest.raises(ValueError, match="another tag"):
        ps.Snapshot.from_json(rich_snapshot.to_json().replace('"read":{', '"reed":{'))


def test_the_table_is_in_human_units(agg, clock):
    list(ps.watch(clock.paced(0.0103, [bytes(2**20)] * 3), "read", aggregator=agg))
    assert str(agg.snapshot()).splitlines() == [
        "stage  elements  rows      size  p50 latency      p99  self time",
        "read          3     3  3.00 MiB      10.3 ms  10.3 ms    30.9 ms",
    ]


def test_the_table_fits_80_columns_and_keeps_text_as_text(agg):
    for tag in ("x" * 300, "表" * 100, "a\nb\x1b[2J"):
        options = {"on_nonfinite": "count", "key": lambda _: "\x1b" + "k" * 200}
        list(ps.watch([math.nan], tag, aggregator=agg, rows=lambda _: 10**14, **options))
    for text in (str(agg.snapshot()), str(ps.report(agg))):
        assert max(map(width, text.splitlines())) <= 80
        assert "\x1b" not in text
        assert r"a\nb\x1b[2J" in text


def test_stage_stats_are_built_and_replaced_as_released():
    finding = ps.Finding("x", 1, None, "", "nan", "main")
    stage = ps.StageStats(7, 1, nan=2, buffer=Buffer(1, 2), findings=(finding,), touched=("map",))
    assert (stage.rows, stage.errors, stage.nan, stage.buffer) == (7, 1, 2, Buffer(1, 2))
    changed = dataclasses.replace(stage, nan=0, findings=())
    assert (changed.rows, changed.nan, changed.findings, changed.touched) == (7, 0, (), ("map",))
    with pytest.raises(TypeError, match="nans"):
        ps.StageStats(nans=1)
