import json

import pytest

import pipestats as ps


def test_it_names_the_stage_that_changed(cli, saved):
    done = cli("diff", saved("old", decode=0.015), saved("new", decode=0.035))
    lines = done.out.splitlines()
    assert (done.code, lines[0]) == (0, '"train" runs at 0.50x: 50.0 -> 25.0 rows/s.')
    assert " ".join(lines[-1].split()) == "decode 15.0 ms 35.0 ms +133% 4 B 4 B"


@pytest.mark.parametrize(("least", "code"), [(0.49, 0), (0.51, 1)])
def test_fail_below(cli, saved, least, code):
    done = cli("diff", saved("old"), saved("new", decode=0.035), "--json", "--fail-below", least)
    assert (done.code, "below" in done.err) == (code, bool(code))
    assert json.loads(done.out)["ratio"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("change", "ratio"), [({"decode": 0.035, "rows": 2}, 1.0), ({"eager": 0.4}, 0.5)]
)
def test_speed_is_in_rows_and_includes_start_up(cli, saved, change, ratio):
    done = cli("diff", saved("old"), saved("new", **change), "--json")
    assert json.loads(done.out)["ratio"] == pytest.approx(ratio)


def test_stages_that_came_and_went(cli, saved):
    out = cli("diff", saved("old"), saved("new", tags=("parse", "train"))).out
    rows = {line.split()[0]: line for line in out.splitlines()}
    assert "removed" in rows["decode"] and "added" in rows["parse"]


def test_a_gate_with_nothing_to_judge_does_not_pass(cli, home, saved):
    (home / "empty").write_text(ps.Snapshot().to_json())
    saved("old"), saved("renamed", tags=("decode", "fit"))
    for after, cause in (("empty", "no loop consumed any rows in AFTER"), ("renamed", '"fit"')):
        assert "can't be compared" in cli("diff", "old", after).out
        done = cli("diff", "old", after, "--fail-below", 0.1)
        assert done.code == 2 and cause in done.err
    assert cli("diff", "old", "renamed", "--root", "decode", "--fail-below", 0.9).code == 0
    assert 'renamed has no stage "train"' in cli("diff", "old", "renamed", "--root", "train").err


def test_loaders_that_were_numbered_in_another_order_are_not_compared(cli, home, clock):
    for name, lengths in (("old", (50, 10)), ("new", (10, 50))):
        agg = ps.InMemoryAggregator()
        for tag, length in zip(("loader", "loader2"), lengths, strict=True):
            list(ps.watch(clock.paced(0.01, range(length)), tag, aggregator=agg))
        (home / name).write_text(agg.snapshot().to_json())
    done = cli("diff", "old", "new", "--fail-below", 0.9)
    assert done.code == 2 and "another order" in done.err
    assert cli("diff", "old", "old", "--fail-below", 0.9).code == 0
