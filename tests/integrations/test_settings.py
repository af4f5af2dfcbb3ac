"""A loader's settings and the usable cores, from recording them to `pipestats diff`."""

import json
import os

import pytest

import pipestats as ps
from pipestats.cli import main
from pipestats.process import usable_cores
from pipestats.stats.settings import Cores, LoaderSettings

V1 = "cpu,cpuacct/"


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "200000 100000"}, 2),
        ("0::/a", {"other/cpu.max": "100000 100000"}, 8),
        # A container sees its own cgroup at the mount, under the host's name for it.
        (
            "2:cpu,cpuacct:/x/y",
            {V1 + "cpu.cfs_quota_us": "50", V1 + "cpu.cfs_period_us": "100"},
            0.5,
        ),
        ("2:cpu,cpuacct:/", {V1 + "cpu.cfs_quota_us": "-1", V1 + "cpu.cfs_period_us": "100"}, 8),
        ("nonsense", {}, 8),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(str(tmp_path)) == cores


def test_any_stage_records_the_cores_and_they_do_not_add_up(agg, watch):
    list(watch(range(3)))
    snapshot = ps.Snapshot.from_json(agg.snapshot().to_json())
    assert (snapshot + snapshot).program.section(Cores).count == usable_cores()


@pytest.mark.parametrize("how", ["watch", "iterator", "instrument"])
def test_a_loaders_settings_are_recorded(agg, watch, stats, how, monkeypatch):
    data = pytest.importorskip("torch.utils.data")
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)  # Another test may use a GPU.
    from pipestats.integrations.torch import instrument

    loader = data.DataLoader(range(8), 4, num_workers=1, prefetch_factor=3, persistent_workers=True)
    if how == "instrument":
        list(instrument(loader, "s", aggregator=agg))
    else:
        list(watch(loader if how == "watch" else iter(loader)))
    assert stats().section(LoaderSettings) == LoaderSettings(1, 4, 3, persistent_workers=True)
    list(watch(data.DataLoader(range(8), None)))
    assert stats().section(LoaderSettings) == LoaderSettings(0, varied=True)


def test_diff_names_the_settings_that_changed(tmp_path, monkeypatch, capsys):
    data = pytest.importorskip("torch.utils.data")
    paths = [str(tmp_path / name) for name in "ab"]
    for path, size in zip(paths, (2, 4), strict=True):
        monkeypatch.setattr("pipestats.process.usable_cores", lambda size=size: size / 4)
        agg = ps.InMemoryAggregator()
        list(ps.watch(data.DataLoader(range(8), size), "train", aggregator=agg))
        (tmp_path / path).write_text(agg.snapshot().to_json())
    main(["diff", *paths])
    assert [line for line in capsys.readouterr().out.splitlines() if "changed" in line] == [
        "The program changed its cores: 0.5 -> 1.",
        '"train" changed its batch_size: 2 -> 4.',
    ]
    main(["diff", paths[0], paths[0], "--json"])
    assert json.loads(capsys.readouterr().out)["settings"] == []


def test_diff_does_not_compare_a_loaders_work_with_its_wait(tmp_path, capsys):
    data = pytest.importorskip("torch.utils.data")
    paths = [tmp_path / name for name in "ab"]
    for workers, path in enumerate(paths):
        agg = ps.InMemoryAggregator()
        list(ps.watch(data.DataLoader(range(8), num_workers=workers), "train", aggregator=agg))
        path.write_text(agg.snapshot().to_json())
    for compared, has_change in (paths, False), ([paths[0]] * 2, True):
        main(["diff", *map(str, compared)])
        (row,) = (line for line in capsys.readouterr().out.splitlines() if line[:5] == "train")
        assert ("%" in row) == has_change
