"""The job that test_distributed.py runs under torchrun. Each scenario returns what a rank saw."""

import contextlib
import datetime
import json
import math
import random
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import pipestats as ps
from pipestats.integrations.distributed import gather
from pipestats.monitors import ranks

SCENARIOS = []


def scenario(patience=300):
    """With the default, a busy machine can't make a rank late."""
    return lambda function: SCENARIOS.append((function, patience))


class StopAt(ps.BaseMonitor):
    def __init__(self, rank, step, mode="train", raises=False, everywhere=True):
        self.when, self.raises, self.run_on_all_workers = (rank, step, mode), raises, everywhere
        self.steps = 0

    def step_end(self, step, outputs):
        super().step_end(step, outputs)
        self.steps += 1
        now = (dist.get_rank(), step, self.run.mode) == self.when
        if now and self.raises:
            raise ArithmeticError("planted")
        return now


def collective():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()


def train(monitors, each_step=lambda run: None, each_epoch=lambda run: None, steps=10):
    run, error = ps.Run(monitors), None
    try:
        with run:
            for _ in run.epochs(3):
                for _ in run.steps(range(steps)):
                    collective()
                    each_step(run)
                each_epoch(run)
    except (ArithmeticError, ps.NonFiniteError) as raised:
        error = type(raised).__name__
    return {"steps": run.global_step, "reason": run.stop_reason, "error": error}


@scenario()
def no_stop(rank):
    return train([])


@scenario()
def stop(rank):
    def log(run):
        run.log(loss=math.nan if (rank, run.global_step) == (1, 13) else 1.0)

    return train([ps.TerminateOnNaN()], log)


@scenario()
def raises(rank):
    return train([StopAt(2, 4, raises=True)])


@scenario()
def chief_only(rank):
    monitor = StopAt(0, 6, everywhere=False)
    return {**train([monitor]), "calls": monitor.steps}


@scenario()
def stop_at_epoch_end(rank):
    return train([ps.TerminateOnNaN()], each_epoch=lambda run: run.log(loss=[1, math.inf, 1][rank]))


@scenario()
def stop_in_eval(rank):
    seen = []

    def evaluate(run):
        for element in run.steps(range(4), "eval"):
            collective()
            seen.append(element)

    return {**train([StopAt(1, 2, "eval")], each_epoch=evaluate), "evaluated": len(seen)}


@scenario()
def raise_in_the_chiefs_own_eval(rank):
    def evaluate(run):
        if rank == 0 and run.global_step == 5:
            list(run.steps(range(4), "eval"))

    return train([StopAt(0, 2, "eval", raises=True)], evaluate)


def joined(rank, loop, monitors):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    with ps.Run(monitors) as run:
        for _ in run.epochs(3):
            with model.join():
                for _ in loop(run, range(3 + 2 * rank)):
                    model(torch.ones(1, 2)).sum().backward()
    return {"steps": run.global_step, "reason": run.stop_reason}


def own_loop(run, elements):
    for element in elements:
        with run.step():
            yield element
        if run.should_stop:
            return


@scenario()
def uneven(rank):
    return joined(rank, ps.Run.steps, [])


@scenario()
def uneven_with_a_stop(rank):
    return joined(rank, ps.Run.steps, [StopAt(2, 13)])


@scenario(patience=2)
def uneven_in_a_loop_of_the_users(rank):
    return joined(rank, own_loop, [])


@scenario(patience=2)
def step_left_open_across_a_barrier(rank):
    with ps.Run([StopAt(1, 6)]) as run:
        for _ in run.steps(range(3)):
            collective()
            break
        if rank == 0:
            run.log(note=1)  # ends the step here, while the others' is still open
        dist.barrier()
        for _ in run.steps(range(20)):
            collective()
    return {"steps": run.global_step, "reason": run.stop_reason}


@scenario()
def stops_without_votes(rank):
    """Ranks reach the gate in any order, and two of them may want to stop."""
    shared, own, results = random.Random(0), random.Random(rank), []

    def jitter(run):
        run._ranks._vote = None
        time.sleep(own.random() * 0.003)

    for _ in range(20):
        wishes = [(shared.randrange(3), shared.randrange(2, 25)) for _ in range(2)]
        result = train([StopAt(*wishes[0], raises=True), StopAt(*wishes[1])], jitter)
        results.append({**result, "wishes": wishes})
    return results


@scenario()
def users_exception(rank):
    with contextlib.suppress(KeyError), ps.Run() as run:
        for step in run.steps(range(8)):
            if (rank, step) == (1, 3):
                raise KeyError
    dist.barrier()
    return {"steps": run.global_step, "reason": run.stop_reason}


@scenario()
def straggler(rank):
    aggregator = ps.InMemoryAggregator()

    def read(index):
        time.sleep(0.1 if rank == 1 else 0)
        return math.nan if (rank, index) == (2, 7) else 1.0

    read = ps.stage(read, "read", aggregator=aggregator, on_nonfinite="count")
    with ps.Run([], aggregator) as run:
        for _ in run.steps(ps.watch(map(read, range(15)), "train", aggregator=aggregator)):
            collective()
    report = gather(aggregator)
    pair = dist.new_group([0, 2])
    return {
        **json.loads(report.to_json()),
        "elements": report.snapshot["read"].elements,
        "pair": None if rank == 1 else gather(aggregator, group=pair).snapshot["read"].elements,
    }


@scenario(patience=2)
def run_on_the_chief_alone(rank):  # last, since the ranks' Runs no longer pair up after it
    if rank:
        return None
    with ps.Run([StopAt(0, 3)]) as run:
        list(run.steps(range(8)))
    return {"steps": run.global_step}


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    results = {}
    for function, patience in SCENARIOS:
        ranks._PATIENCE = datetime.timedelta(seconds=patience)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = function(dist.get_rank())
        said = [str(w.message) for w in caught if w.category is ps.PipestatsWarning]
        results[function.__name__] = result, said
        dist.barrier()
    Path(f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
