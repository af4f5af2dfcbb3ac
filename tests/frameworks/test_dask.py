"""A real Dask cluster, on loopback. The scenarios are in dask_job.py."""

import json
from pathlib import Path

import pytest

import pipestats as ps
from pipestats.integrations.dask import collect
from tests.frameworks.programs import documented, run_python, run_source


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    run_python([Path(__file__).with_name("dask_job.py")], folder, timeout=900)
    return json.loads((folder / "results.json").read_text())


def test_without_collect_each_worker_warns_the_client_once(job):
    seen, said = job["not_collected"]
    assert seen == [[3, 3, 3], 0]
    assert ["dask.collect(client)" in warning for warning in said] == [True, True]


def test_tokens_and_results_stay_the_same(job):
    assert job["tokens"] == [[True, [0, 1, 2, 3], 4], []]


def test_stages_that_a_worker_makes_count_from_collect_on(job):
    assert job["made_there"] == [[6, 8], []]


def test_counts_are_exact_at_once_and_no_worker_writes_to_the_clients_disk(job):
    assert job["at_once"] == [[[3, 6, 9, 12, 15, 18], 1], []]


def test_an_explicit_aggregator_survives_the_scheduler(job):
    assert job["explicit"] == [[10, {"own::plain": 10, "own::sent": 3}, 0, 1], []]


def test_findings_fields_and_stalls_arrive(job):
    assert job["findings"] == [[2, 3], []]
    assert job["stall"] == [["stuck", True, 0], []]


def test_both_attempts_of_a_task_count_even_if_its_worker_is_killed(job):
    assert job["retried"] == [["done", 10], []]
    assert job["killed"] == [["done", 10, 18], []]


def test_a_restart_loses_nothing(job):
    assert job["restarted"] == [[5, 10], []]


def test_a_hung_worker_holds_up_no_other(job):
    counts, (warning,) = job["hangs"]
    assert counts == [2, 5, True]
    assert "slow to answer" in warning


def test_a_worker_that_joins_and_retires_between_readings_counts_and_leaves_no_file(job):
    assert job["joins_and_retires"] == [[7, 0], []]


def test_a_worker_without_pipestats_runs_other_tasks_and_is_named(job):
    result, (warning,) = job["lacks_pipestats"]
    assert result == 3
    assert "ModuleNotFoundError" in warning and "needs this release of pipestats" in warning


def test_reset(job):
    assert job["reset"] == [[[], {"reset": 2}], []]


def test_no_count_falls_when_a_worker_is_lost(job):
    counts, (warning,) = job["lost"]
    assert counts == [4, 4]
    assert "out of reach" in warning


def test_closing_takes_a_last_reading_and_a_later_client_adds_up(job):
    (counts, files, refusal), said = job["closed"]
    assert (counts, files, said) == ([3, 7], 0, [])
    assert "needs a client that is running" in refusal
    assert job["shut_down"] == [3, []]


def test_two_programs_on_one_cluster_keep_their_wrappers_apart(job):
    seen, (warning,) = job["another_client"]
    assert seen == ["{'rival': 1}", 0, 2]
    assert "another client has called collect()" in warning


def test_collect_checks_its_arguments():
    with pytest.raises(TypeError, match=r"must be a distributed\.Client, not str"):
        collect("tcp://127.0.0.1:8786")
    with pytest.raises(TypeError, match="must be an InMemoryAggregator"):
        collect(None, ps.Accumulator())


@pytest.mark.parametrize(
    "edit",
    [("", ""), ("n_workers=2", "processes=False, protocol='tcp'"), ("collect(client)", "pass")],
    ids=["as it is", "threads", "a LocalCluster needs no collect"],
)
def test_the_documented_program(tmp_path, edit):
    done = run_source(documented("many-hosts.md")["Dask"].replace(*edit), tmp_path)
    assert "200 rows in 20 batches" in done.stdout
    assert "pipestats" not in done.stderr
