"""Real workers that leak, crowd the cores or idle, and healthy ones: is each told from the other?

Pass words to run only the cases whose name holds them all, and `-v` to print every problem. It
needs Linux and two cores. The case for Hugging Face runs where that is installed.
"""

import functools
import gc
import importlib.util
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from harness import show_shares
from threadpoolctl import threadpool_limits
from torch.utils import data

import pipestats as ps
from pipestats.integrations.torch import instrument

MB = 1 << 20
CASES = {}  # by name: the kind of problem or None, and a function that runs it with an aggregator


class Calls(data.Dataset):
    def __init__(self, read, length):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read(index)
        return index


class Shards(data.IterableDataset):
    def __init__(self, *lengths):
        self.lengths = lengths

    def __iter__(self):
        info = data.get_worker_info()
        for shard in range(info.id, len(self.lengths), info.num_workers):
            yield from range(1000 * shard, 1000 * shard + self.lengths[shard])


def load(agg, dataset, batch=8, workers=2, epochs=1, how="instrument", step=int, **settings):
    if how == "watch":
        dataset = ps.watch(dataset, "read", aggregator=agg)
    settings |= {"num_workers": workers, "multiprocessing_context": "fork"}
    loader = data.DataLoader(dataset, batch, **settings)
    loader = (instrument if how == "instrument" else ps.watch)(loader, "train", aggregator=agg)
    for _ in range(epochs):
        for _ in loader:
            step()


def paced(name, kind, read, length=1600, **settings):
    """Each sample takes 5 ms, so two workers take four seconds by default."""
    dataset = Calls(lambda index: (read(index), time.sleep(0.005)), length)
    CASES[name] = kind, lambda agg: load(agg, dataset, **settings)


kept = []  # Only workers add to it, so each begins with none.


def keep(size, most=None):
    def read(index):
        if most is None or len(kept) < most:
            kept.append(b"x" * size)

    return read


def sawtooth(index):
    kept.append(b"x" * MB)
    if len(kept) > 150:
        kept.clear()


def names(agg, hold, shuffle=True, length=1_000_000):
    held = hold([f"images/train/{n:0300}.jpg" for n in range(length)])
    picks = np.random.default_rng(0).permutation(length).tolist() if shuffle else range(length)
    settings = {"sampler": picks[::4], "step": lambda: time.sleep(0.01)}
    load(agg, Calls(held.__getitem__, length), 512, **settings)


def mapped(agg):
    with tempfile.NamedTemporaryFile() as file:
        array = np.memmap(file.name, np.uint8, "w+", shape=(1600, MB // 4))
        array[:] = 1
        array = np.memmap(file.name, np.uint8, "r", shape=array.shape)
        load(agg, Calls(lambda n: (array[n].max(), time.sleep(0.005)), 1600))


def parent_writes(agg, workers):
    rows = iter(np.ones((100, 2 * MB), np.uint8))
    dataset = Calls(lambda _: time.sleep(0.004 * workers), 800)
    load(agg, dataset, workers=workers, step=lambda: next(rows).fill(2))


class ForSeconds(data.IterableDataset):
    """Crowded pools may be slower a hundredfold, so a length wouldn't do."""

    def __init__(self, read, seconds=4):
        self.read, self.seconds = read, seconds

    def __iter__(self):
        end = time.monotonic() + self.seconds
        while time.monotonic() < end:
            self.read()
            yield time.monotonic()


def multiply(agg, threads, idle=False, **settings):
    matrix = np.ones((300, 300))
    product = (functools.cache if idle else lambda f: f)(lambda: matrix @ matrix)
    with threadpool_limits(threads):
        load(agg, ForSeconds(lambda: (product(), np.sin(matrix))), 2, **settings)


def openmp(agg, threads):
    dataset = ForSeconds(lambda: torch.ones(500_000).exp_().sin_(), 8)
    load(agg, dataset, worker_init_fn=lambda _: torch.set_num_threads(threads))


def python_pool(agg):
    pool, values = functools.cache(lambda: ThreadPoolExecutor(4)), np.ones(100_000)
    load(agg, Calls(lambda _: list(pool().map(np.sin, [values] * 4)), 1200))


def hugging_face(agg, shards):
    import datasets

    stream = datasets.Dataset.from_dict({"x": range(200)}).to_iterable_dataset(shards)
    load(agg, stream, workers=3, how="loader")


def case(name, kind, function, *arguments, **settings):
    CASES[name] = kind, lambda agg: function(agg, *arguments, **settings)


paced("memory: a leak", "memory", keep(MB // 4))
paced("memory: a leak in a watched dataset", "memory", keep(MB // 4), how="watch")
paced("memory: a leak in one worker", "memory", keep(MB // 4), 800, workers=1)
paced("memory: a leak over epochs", "memory", keep(MB // 4), 400, epochs=4, persistent_workers=True)
case("memory: a list of names, in order", "memory", names, list, shuffle=False)
case("memory: a list of names, shuffled", "memory", names, list)
case("memory: an array of names", None, names, lambda names: np.array(names, "S"))
paced("memory: warm-up", None, keep(4 * MB, 50))
paced("memory: a cache that is full halfway", None, keep(MB // 2, 400))
paced("memory: a cache that is full at 70%", None, keep(MB // 2, 560))
paced("memory: growth that levels off", None, lambda n: keep(int(2 * MB * 0.99 ** len(kept)))(n))
paced("memory: a late import", None, lambda n: n in (900, 908) and keep(200 * MB)(n))
paced("memory: garbage that is collected", None, sawtooth)
paced("memory: a full collection", None, lambda n: n in (900, 908) and gc.collect(), how="watch")
case("memory: a short run", None, load, ForSeconds(lambda: (keep(MB)(0), time.sleep(0.01)), 2))
paced("memory: a few megabytes", None, keep(10_000))
case("memory: a mapped file", None, mapped)
case("memory: the parent writes, one worker", None, parent_writes, 1)
case("memory: the parent writes, two workers", None, parent_writes, 2)
case("threads: BLAS", "threads", multiply, 4)
case("threads: BLAS, one thread for each core", "threads", multiply, 2, workers=3)
case("threads: BLAS in a watched dataset", "threads", multiply, 4, how="watch")
case("threads: OpenMP", "threads", openmp, 4)
case("threads: OpenMP on one thread", None, openmp, 1)
case("threads: BLAS on one thread", None, multiply, 1, workers=4)
case("threads: one worker's pool fits", None, multiply, 2, workers=1)
case("threads: idle pools", None, multiply, 4, idle=True)
case("threads: a pool of Python threads", None, python_pool)
case("idle: one shard", "idle-workers", load, Shards(200), workers=3)
case("idle: two shards, watched", "idle-workers", load, Shards(99, 99), workers=3, how="watch")
case("idle: persistent", "idle-workers", load, Shards(99), epochs=2, persistent_workers=True)
case("idle: uneven shards", None, load, Shards(200, 1, 30), workers=3, drop_last=True)
case("idle: a tiny stream", None, load, Shards(10), workers=3, epochs=5)
case("idle: fewer batches than workers", None, load, range(10), workers=4, epochs=5)
if importlib.util.find_spec("datasets"):
    case("idle: Hugging Face, two shards", "idle-workers", hugging_face, 2)
    case("idle: Hugging Face, three shards", None, hugging_face, 3)


def main(words):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    warnings.filterwarnings("ignore", "This DataLoader will create")
    named, quiet = [], []
    for name, (kind, run) in CASES.items():
        if all(word in name for word in words if word != "-v"):
            run(agg := ps.InMemoryAggregator())
            found = ps.report(agg).problems
            kinds = [problem.kind for problem in found]
            (named if kind else quiet).append(good := kinds == ([kind] if kind else []))
            print(
                f"{name:<50} {', '.join(kinds) or '-'}{'' if good else '  <- missed'}", flush=True
            )
            for problem in found if "-v" in words or not good else ():
                print(f"    {problem}")
    show_shares([("planted fault named", named, 0.95), ("healthy, and nothing blamed", quiet, 1)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1:])
