"""Real ranks, with gloo on loopback. The scenarios are in ranks_job.py."""

import json
from pathlib import Path

import pytest
import torch

import pipestats as ps
from pipestats.integrations.distributed import gather
from tests.frameworks.programs import documented, run_python, run_source, torchrun


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    run_python([*torchrun(3), Path(__file__).with_name("ranks_job.py")], folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


def each(job, scenario, field):
    return [rank[scenario][0][field] for rank in job]


def test_ranks_that_nothing_stops_take_every_step_in_silence(job):
    assert [rank["no_stop"] for rank in job] == [
        [{"steps": 30, "reason": None, "error": None}, []]
    ] * 3


def test_a_stop_on_one_rank_ends_all_at_that_step(job):
    reason = 'rank 1: TerminateOnNaN: NaN in "loss" at train step 13'
    assert each(job, "stop", "steps") == [13] * 3
    assert each(job, "stop", "reason") == [reason] * 3


def test_a_monitors_error_is_raised_on_its_rank_and_stops_the_others(job):
    assert each(job, "raises", "steps") == [4] * 3
    assert each(job, "raises", "error") == [None, None, "ArithmeticError"]
    assert each(job, "raises", "reason") == ["rank 2: ArithmeticError: planted"] * 3


def test_a_chief_only_monitor_runs_there_and_stops_all(job):
    assert each(job, "chief_only", "calls") == [6, 0, 0]
    assert each(job, "chief_only", "steps") == [6] * 3


def test_a_stop_at_an_epochs_end_begins_no_other(job):
    assert each(job, "stop_at_epoch_end", "steps") == [10] * 3


def test_a_stop_in_eval_lets_its_collectives_finish(job):
    assert each(job, "stop_in_eval", "evaluated") == [4] * 3
    assert each(job, "stop_in_eval", "steps") == [10] * 3


def test_an_error_in_an_eval_that_one_rank_runs_waits_for_the_steps_end(job):
    assert each(job, "raise_in_the_chiefs_own_eval", "steps") == [5] * 3
    assert each(job, "raise_in_the_chiefs_own_eval", "error") == ["ArithmeticError", None, None]


@pytest.mark.parametrize("scenario", ["uneven", "uneven_in_a_loop_of_the_users"])
def test_uneven_inputs_under_join_all_pass(job, scenario):
    assert each(job, scenario, "steps") == [9, 15, 21]
    assert each(job, scenario, "reason") == [None] * 3


def test_a_stop_reaches_ranks_that_have_joined(job):
    assert each(job, "uneven_with_a_stop", "steps") == [6, 10, 13]
    assert all(reason.startswith("rank 2") for reason in each(job, "uneven_with_a_stop", "reason"))


def test_ranks_still_stop_together_after_one_was_late(job):
    assert each(job, "step_left_open_across_a_barrier", "steps") in ([6] * 3, [7] * 3)


def test_without_votes_ranks_stop_together_at_most_a_step_later(job):
    trials = list(zip(*(rank["stops_without_votes"][0] for rank in job), strict=True))
    assert len(trials) == 20
    for ranks in trials:
        (raiser, raised_at), (_, stopped_at) = ranks[0]["wishes"]
        ((steps, reason),) = {(rank["steps"], rank["reason"]) for rank in ranks}
        assert reason is not None
        assert steps - min(raised_at, stopped_at) in (0, 1)
        errors = [number for number, rank in enumerate(ranks) if rank["error"]]
        assert errors == ([raiser] if raised_at <= steps else [])


def test_an_exception_that_the_user_catches_holds_nobody_up(job):
    assert each(job, "users_exception", "steps") == [8, 4, 8]
    assert each(job, "users_exception", "reason") == [None] * 3


def test_a_run_on_one_rank_alone_goes_on_and_says_so(job):
    result, (warning,) = job[0]["run_on_the_chief_alone"]
    assert result == {"steps": 3}
    assert "only 1 of 3 ranks" in warning and "sync_ranks=False" in warning


def test_gather_names_the_straggler_its_stage_and_another_ranks_nan(job):
    report = job[0]["straggler"][0]
    assert (report["straggler"], report["bottleneck"]) == ("rank 1", "read")
    origin = report["nonfinite_origin"]
    assert (origin["worker"], origin["index"]) == ("rank 2/main", 7)
    assert each(job, "straggler", "elements") == [45] * 3
    assert each(job, "straggler", "advice") == [report["advice"]] * 3
    assert each(job, "straggler", "pair") == [30, None, 30]


def test_an_uncaught_exception_ends_the_job_with_that_exception(tmp_path):
    source = """
import torch, torch.distributed as dist, pipestats as ps
dist.init_process_group("gloo")
with ps.Run() as run:
    for step in run.steps(range(100)):
        if (dist.get_rank(), step) == (1, 3):
            raise KeyError("the user's own")
        dist.all_reduce(torch.ones(1))
"""
    done = run_source(source, tmp_path, torchrun(2), check=False)
    assert done.returncode == 1
    assert 'KeyError: "the user\'s own"' in done.stderr


SPAWNED = """
import collections, json, time
import torch, torch.distributed as dist, pipestats as ps
from pipestats.integrations.distributed import gather

def main(rank):
    dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
    dataset = ps.watch(list(range(12)), "read")
    loader = torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    slow = (time.sleep(0.1 * rank) or batch for batch in batches)
    with ps.Run() as run:
        for batch in run.steps(ps.watch(slow, "train")):
            dist.all_reduce(batch)
    report = gather()
    counts = collections.Counter()
    for lane in report.snapshot.lanes:
        counts[f"{lane.tag} on {lane.host}"] += lane.elements
    if rank == 0:
        print(json.dumps([report.straggler, +counts, ps.snapshot()["train"].elements]))
    # The group is left to the exit: torch 2.1 can deadlock in destroying it after a collective.

if __name__ == "__main__":
    list(ps.watch(range(5), "prepare"))
    torch.multiprocessing.spawn(main, nprocs=2)
"""


def test_spawned_ranks_share_a_store_and_count_once(tmp_path):
    straggler, counts, shared = json.loads(run_source(SPAWNED, tmp_path).stdout.splitlines()[-1])
    assert (straggler, shared) == ("rank 1", 24)
    # One rank's worker may take over the file of the other's, if that has finished already.
    assert counts.pop("read on rank 0", 0) + counts.pop("read on rank 1", 0) == 24
    assert counts == {"prepare on launcher": 5, "train on rank 0": 12, "train on rank 1": 12}


def test_gather_outside_a_job_is_the_plain_report(agg):
    list(ps.watch(range(5), "read", aggregator=agg))
    report = gather(agg)
    assert (report.root, report.straggler, report.snapshot["read"].elements) == ("read", None, 5)


def test_a_torch_whose_store_would_crash_is_left_alone(agg, monkeypatch):
    monkeypatch.setattr("pipestats.monitors.ranks._CRASHING_TORCH", (torch.__version__,))
    monkeypatch.setattr("pipestats.monitors.ranks.distributed", lambda: torch.distributed)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    warns = pytest.warns(ps.PipestatsWarning, match="ranks don't stop together")
    with warns as said, ps.Run([ps.TerminateOnNaN()], agg) as run:
        for loss in run.steps([1.0, 1.0, float("nan"), 1.0]):
            run.log(loss=loss)
    assert (run.global_step, len(said)) == (3, 1)


def test_the_documented_program(tmp_path):
    blocks = documented("many-hosts.md")
    assert list(blocks) == ["torch.distributed", "Ray", "Dask", "Spark"]
    output = run_source(blocks["torch.distributed"], tmp_path, torchrun(2)).stdout
    assert "rank 1 straggles" in output
    assert 'rank 1: TerminateOnNaN: NaN in "loss" at train step 21' in output
