"""A real Ray of two nodes, on loopback. The scenarios are in ray_job.py."""

import json
from pathlib import Path

import pytest

import pipestats as ps
from pipestats.integrations.ray import collect
from tests.frameworks.programs import documented, run_python, run_source


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    run_python([Path(__file__).with_name("ray_job.py")], folder, timeout=900)
    return json.loads((folder / "results.json").read_text())


def test_counts_are_exact_as_soon_as_get_returns_even_if_collected_twice(job):
    assert job["at_once"] == [[*range(3, 31, 3), 31], []]


def test_workers_write_nothing_in_the_drivers_directory(job):
    assert job["unshared"] == [[False, 1], []]


def test_stages_that_no_pickle_carries_are_collected(job):
    assert job["never_pickled"] == [[8, 6], []]


def test_a_modules_stage_keeps_its_options_and_aggregator(job):
    assert job["module_level"] == [[10, 10, 100, ["own::plain"]], []]


def test_a_stage_can_be_a_task_or_an_actors_method(job):
    assert job["decorated"] == [[[3, 0, 1, -5, -5, 7], [1, 2, 1, 1]], []]


def test_a_stage_that_a_task_passes_on_or_returns_counts_once(job):
    assert job["passed_on"] == [5, []]


def test_counts_outlive_workers_that_exit_or_are_killed_before_any_reading(job):
    assert job["workers_exit"] == [26, []]


def test_findings_and_stalls_name_the_worker(job):
    assert job["finding_and_stall"] == [[2, "stuck", "127.0.0.1 pid N", 4], []]


def test_map_batches_in_tasks_and_in_an_actor_pool(job):
    assert job["data"] == [[20, 200, 20], []]


def test_the_report_blames_a_stage_on_another_node(job):
    assert job["bottleneck"] == [["train", "input-bound", "decode"], []]


def test_the_scrape_holds_the_workers_counts(job):
    ((line,), _) = job["scrape"]
    assert float(line.split()[-1]) == 31


def test_a_hung_node_gives_its_last_reading_and_catches_up(job):
    counts, said = job["node_hangs"]
    assert counts == [4, 4, 8]
    assert any("slow to answer" in warning for warning in said)


def test_no_count_falls_when_a_node_is_lost(job):
    assert job["node_is_lost"][0] == [31, 31]


def test_reading_after_shutdown_starts_no_ray_and_a_later_job_adds_up(job):
    assert job["after_shutdown"][0] == [7, 31, False]
    assert job["second_job"][0] == 14


def test_collect_belongs_on_the_driver(job):
    assert "must be called on a driver" in job["in_a_task"][0]


def test_collect_needs_a_running_ray_and_a_shared_aggregator():
    with pytest.raises(RuntimeError, match=r"call ray\.init\(\) first"):
        collect()
    with pytest.raises(TypeError, match="must be an InMemoryAggregator"):
        collect(ps.Accumulator())


def test_the_documented_program(tmp_path):
    output = run_source(documented("many-hosts.md")["Ray"], tmp_path).stdout
    assert "200 rows in 20 batches" in output
