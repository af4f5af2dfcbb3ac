"""Does `speedup_with(workers=n)` hold? Each loader runs with 0 to 8 workers.

Every run predicts each of the others, and the truth is the ratio of their whole times. Pass words
to run only the loaders whose name holds them all, and `-v` to print each prediction.
"""

import os
import re
import sys
import time
import warnings
from dataclasses import dataclass, field

import loaders
import torch
from harness import show_shares
from shapes import FORKED, InTurn, Sampler, Samples, Work
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import pipestats as ps
from pipestats.integrations.torch import instrument

WORKERS = (0, 1, 2, 3, 4, 6, 8)


def waiting(ms):
    return Work(ms / 1000)


def burning(ms):
    return Work(ms / 1000, burns=True)


class Training:
    """A real step, on torch's own threads."""

    def __init__(self):
        self.model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))

    def __call__(self, _):
        self.model(torch.ones(512, 512)).sum().backward()


class Shards(IterableDataset):
    shards = 2

    def __iter__(self):
        info = get_worker_info()
        own = range(self.shards)[slice(info.id, None, info.num_workers) if info else slice(None)]
        return (waiting(5)(200 * shard + n) for shard in own for n in range(200))


@dataclass
class Case:
    dataset: object
    step: object
    epochs: int = 1
    cores: int = 2
    options: dict = field(default_factory=lambda: {"batch_size": 4})


def samples(*works, length=400):
    return Samples(InTurn(works), length)


def photographs():
    dataset = loaders.images(0)
    dataset.length = 960
    return dataset


CASES = {
    "waits for I/O": lambda: Case(samples(waiting(8)), waiting(4)),
    "waits, with a slow step": lambda: Case(samples(waiting(6)), waiting(12)),
    "waits, with a step that computes": lambda: Case(samples(waiting(6)), burning(6)),
    "computes": lambda: Case(samples(burning(5)), waiting(4)),
    "computes, as does the step": lambda: Case(samples(burning(4)), burning(10)),
    "computes, on one core": lambda: Case(samples(burning(3)), waiting(6), cores=1),
    "waits and computes": lambda: Case(samples(waiting(5), burning(2)), burning(2)),
    "uneven samples": lambda: Case(samples(Work(0.006, burst=7)), waiting(5)),
    "short epochs": lambda: Case(samples(waiting(6), length=80), waiting(4), epochs=5),
    "persistent workers": lambda: Case(
        samples(waiting(6), length=80),
        waiting(4),
        epochs=5,
        options={"batch_size": 4, "persistent_workers": True},
    ),
    "a slow sampler": lambda: Case(
        samples(waiting(5)), waiting(4), options={"batch_sampler": Sampler(burning(12))}
    ),
    "two shards": lambda: Case(Shards(), waiting(3)),
    "tiny tensors": lambda: Case(
        TensorDataset(torch.rand(9600, 64)), burning(3), options={"batch_size": 32}
    ),
    "JPEG": lambda: Case(photographs(), waiting(10), options={"batch_size": 16}),
    "JPEG, with a real step": lambda: Case(photographs(), Training(), options={"batch_size": 16}),
}


def run(case, workers):
    """The snapshot, and the run's seconds."""
    options = case.options | (FORKED if workers else {"persistent_workers": False})
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[: case.cores])
    try:
        agg = ps.InMemoryAggregator()
        loader = DataLoader(case.dataset, num_workers=workers, **options)
        loader = instrument(loader, "train", aggregator=agg)
        start = time.perf_counter()
        for _ in range(case.epochs):
            for _ in loader:
                case.step(0)
        seconds = time.perf_counter() - start
        return agg.snapshot(), seconds
    finally:
        os.sched_setaffinity(0, cores)


class Score:
    def __init__(self):
        self.loaders, self.predictions, self.helpful = [], [], []

    def add(self, name, runs, verbose=False):
        """`runs` has a snapshot and its seconds for each number of workers."""
        errors = []
        for today, (snapshot, seconds) in runs.items():
            report = ps.report(snapshot)
            pairs = {n: (report.speedup_with(workers=n), seconds / runs[n][1]) for n in runs}
            del pairs[today]
            errors += [abs((told or 0) / true - 1) for told, true in pairs.values()]
            advised = re.search(r"num_workers=(\d+)", " ".join(report.advice))
            if advised:
                self.helpful.append(runs[min(runs, key=_distance(int(advised[1])))][1] < seconds)
            if verbose:
                figures = (f"{n}: {told or 0:.2f}/{true:.2f}" for n, (told, true) in pairs.items())
                print(f"  from {today}, told/true:", *figures, advised[0] if advised else "")
        close = [error <= 0.15 for error in errors]
        self.predictions += close
        self.loaders.append(sum(close) >= 0.9 * len(close))
        line = f"{name:<34} {sum(close)} of {len(close)} within 15%; at worst {max(errors):.0%} off"
        print(line if self.loaders[-1] else f"{line}  <- missed", flush=True)

    def show(self):
        targets = (
            ("predictions within 15%", self.predictions, 0.8),
            ("loaders with nine in ten of theirs within 15%", self.loaders, 0.8),
            ("advised numbers of workers that were faster", self.helpful, 1),
        )
        show_shares(targets)


def _distance(workers):
    return lambda n: abs(n - workers)


def main(words):
    warnings.simplefilter("ignore")  # torch warns of more workers than cores.
    score = Score()
    for name, make in CASES.items():
        if all(word in name for word in words if word != "-v"):
            score.add(name, {n: run(make(), n) for n in WORKERS}, "-v" in words)
    score.show()


if __name__ == "__main__":
    main(sys.argv[1:])
