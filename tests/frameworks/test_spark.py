"""Spark in local mode, on loopback. The scenarios are in spark_job.py."""

import json
from pathlib import Path

import pytest

from pipestats.integrations.spark import collect
from tests.frameworks.programs import run_python


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    run_python([Path(__file__).with_name("spark_job.py")], folder, timeout=900)
    return json.loads((folder / "results.json").read_text())


def test_without_collect_the_worker_warns(job):
    ((result, (warning,)), counted), _ = job["not_collected"]
    assert (result, counted) == (3, 0)
    assert "spark.collect(spark)" in warning


def test_a_watch_inside_map_in_pandas_counts_once_even_if_collected_twice(job):
    assert job["in_pandas"] == [[True, 12, 100], []]


def test_counts_are_exact_at_once_and_no_worker_writes_to_the_drivers_directory(job):
    assert job["at_once"] == [[[4, 8, 12], 1], []]


def test_a_workers_warning_reaches_the_driver_once(job):
    counts, (warning,) = job["warned"]
    assert counts == [3, 3] and "in a Spark worker" in warning and "ZeroDivisionError" in warning


def test_a_modules_stage_counts_in_each_task_of_a_reused_worker(job):
    assert job["module"] == [[[1, 3, 5, 7, 9], [12, 17]], []]


def test_an_explicit_aggregator(job):
    assert job["explicit"] == [[{"own::plain": 3, "own::sent": 6}, 0, 1], []]


def test_findings_and_fields_arrive(job):
    assert job["findings"] == [[2, 6], []]


def test_both_attempts_of_a_task_count_even_if_its_worker_is_killed(job):
    assert job["retried"] == [[["done"], 10], []]
    assert job["killed"] == [[["done"], 10, 12], []]


def test_reset(job):
    assert job["reset"] == [[[], {"killed": 4}], []]


def test_a_task_that_a_limit_cuts_short_is_no_problem(job):
    assert job["limited"] == [[3, []], []]


def test_a_worker_without_pipestats_fails_only_in_tasks_that_use_it(job):
    (plain, error), _ = job["lacks_pipestats"]
    assert plain == [1, 2]
    assert "No module named 'pipestats" in error


def test_counts_outlive_the_session_and_a_later_one_adds_up(job):
    assert job["stopped"] == [[[4, 12], "collect() needs a session that has not been stopped"], []]


def test_the_documented_program(job):
    assert "200 rows in 2 batches" in job["in_the_manual"][0]


def test_collect_needs_a_session():
    with pytest.raises(TypeError, match="must be a SparkSession, not str"):
        collect("local")
