"""Pipelines with a planted truth: does the report name the slow stage, and bound the gain?

Each is run with its planted delay, and again without it. Pass words to run only the cases whose
name holds them all, a number as the seed, and `-v` to print the reports.
"""

import asyncio
import multiprocessing
import os
import queue
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace

from harness import show_shares
from torch.utils.data import DataLoader, Dataset

import pipestats as ps

STEPS = 80
TAGS = ("read", "decode", "augment")
fork = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Work:
    """Takes `seconds` per element on average; one element in each `burst` takes it all."""

    seconds: float
    burns: bool = False
    burst: int = 1

    def due(self, n):
        return self.seconds * self.burst if n % self.burst == self.burst - 1 else 0

    def __call__(self, n):
        if self.burns:
            until = time.thread_time() + self.due(n)
            while time.thread_time() < until:
                pass
        elif self.due(n):
            time.sleep(self.due(n))
        return n

    async def wait(self, n):
        if self.due(n):
            await asyncio.sleep(self.due(n))
        return n


@dataclass(frozen=True)
class Plan:
    works: dict[str, Work]
    step: float
    agg: object = None
    burns: bool = False  # whether the loop's step does

    def watch(self, iterable, tag="train"):
        return ps.watch(iterable, tag, aggregator=self.agg)

    def mapped(self, tag, numbers=range(STEPS)):
        return self.watch(map(self.works[tag], numbers), tag)

    def function(self, tags=TAGS):
        return InTurn([ps.stage(self.works[tag], tag, aggregator=self.agg) for tag in tags])

    def train(self, batches):
        """The loop. Returns its seconds per step, from the first element on."""
        times = []
        for _ in batches:
            times.append(time.perf_counter())
            Work(self.step, self.burns)(0)
        return (times[-1] - times[0]) / (len(times) - 1)

    async def train_async(self, batches):
        times = []
        async for _ in batches:
            times.append(time.perf_counter())
            await asyncio.sleep(self.step)
        return (times[-1] - times[0]) / (len(times) - 1)


@dataclass
class InTurn:
    functions: list

    def __call__(self, n):
        for function in self.functions:
            n = function(n)
        return n


class Samples(Dataset):
    def __init__(self, function, length):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def chain(p):
    return p.train(p.watch(n for n in p.mapped("augment", p.mapped("decode", p.mapped("read")))))


def zipped(p):
    return p.train(p.watch(zip(*map(p.mapped, TAGS), strict=True)))


def interleaved(p):
    sources = [p.mapped(tag) for tag in TAGS]
    return p.train(p.watch(next(sources[n % 3]) for n in range(STEPS)))


def getitem(p):
    return p.train(p.watch(DataLoader(p.watch(Samples(p.function(), STEPS), "dataset"))))


def in_thread(elements):
    box = queue.Queue(8)
    threading.Thread(target=lambda: [*map(box.put, elements), box.put(None)]).start()
    return iter(box.get, None)


def own_thread(p):
    return p.train(p.watch(in_thread(map(p.function(TAGS[1:]), p.mapped("read")))))


def two_queues(p):
    received = p.watch(in_thread(p.mapped("read")), "receive")
    return p.train(p.watch(in_thread(map(p.function(TAGS[1:]), received))))


def prefetched(p):
    source = p.mapped("decode", p.mapped("read"))
    return p.train(
        p.watch(map(p.function(TAGS[2:]), ps.prefetch(source, "queue", 8, aggregator=p.agg)))
    )


def thread_pool(p):
    with ThreadPoolExecutor(2) as pool:
        return p.train(p.watch(pool.map(p.function(), range(STEPS))))


def pool_per_batch(p):
    with ThreadPoolExecutor(2) as pool:
        work = p.function()
        return p.train(p.watch(list(pool.map(work, (n, n))) for n in range(STEPS)))


def process_pool(p):
    with ProcessPoolExecutor(2, fork) as pool:
        return p.train(p.watch(pool.map(p.function(), range(STEPS))))


def workers(p):
    dataset = p.watch(Samples(p.function(), 2 * STEPS), "dataset")
    loader = DataLoader(dataset, 2, num_workers=2, multiprocessing_context=fork, prefetch_factor=4)
    return p.train(p.watch(loader))


def crowded(p):
    """Four workers to a core, and a loop that needs one too."""
    dataset, cores = p.watch(Samples(p.function(), 4 * STEPS), "dataset"), os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's, of too many workers
            loader = DataLoader(dataset, 2, num_workers=8, multiprocessing_context=fork)
            return replace(p, burns=True).train(p.watch(loader))
    finally:
        os.sched_setaffinity(0, cores)


def _awaited(p):
    return [ps.stage(p.works[tag].wait, tag, aggregator=p.agg) for tag in TAGS]


def async_chain(p):
    async def batches(read, decode, augment):
        for n in range(STEPS):
            yield await augment(await decode(await read(n)))

    return asyncio.run(p.train_async(p.watch(batches(*_awaited(p)))))


def async_gather(p):
    async def batches(stages):
        for n in range(STEPS):
            yield await asyncio.gather(*(stage(n) for stage in stages))

    return asyncio.run(p.train_async(p.watch(batches(_awaited(p)))))


def async_queue(p):
    async def produce(box, read, decode, augment):
        for n in range(STEPS):
            await box.put(await augment(await decode(await read(n))))

    async def batches(box):
        for _ in range(STEPS):
            yield await box.get()

    async def main():
        box = asyncio.Queue(8)
        loop = p.train_async(p.watch(batches(box)))
        return (await asyncio.gather(produce(box, *_awaited(p)), loop))[1]

    return asyncio.run(main())


SYNC = (chain, zipped, interleaved, getitem, own_thread, two_queues, prefetched, thread_pool)
SYNC += (pool_per_batch, process_pool, workers)
ASYNC = (async_chain, async_gather, async_queue)


def cases(seed):
    """Each case's name, shape, plan and planted tag (None where it is healthy)."""
    rng = random.Random(seed)
    for shape in (*SYNC, *ASYNC, crowded):
        for kind in ("sleeping", "burning", "bursty", "healthy"):
            if kind == "burning" and shape in ASYNC:
                continue
            if kind in ("sleeping", "bursty") and shape is crowded:
                continue  # workers that sleep take no core
            works = {tag: Work(rng.uniform(0.0005, 0.002)) for tag in TAGS}
            step, planted = rng.uniform(0.003, 0.008), rng.choice(TAGS)
            if kind == "healthy":
                works = {tag: Work(0.0004, burst=rng.choice((1, 4))) for tag in TAGS}
                step, planted = rng.uniform(0.025, 0.035), None
            else:
                burst = rng.choice((3, 5)) if kind == "bursty" else 1
                works[planted] = Work(rng.uniform(0.018, 0.03), kind == "burning", burst)
            yield f"{shape.__name__}, {kind}", shape, Plan(works, step), planted


def main(words, seed=0):
    named, healthy, bounded, close = [], [], [], []
    for name, shape, plan, planted in cases(seed):
        if not all(word in name for word in words if word != "-v"):
            continue
        agg = ps.InMemoryAggregator()
        period = shape(replace(plan, agg=agg))
        report = ps.report(agg)
        line = f"{name:<26} {report.verdict:<15} {report.bottleneck or '-':<8}"
        if planted is None:
            healthy.append(good := report.bottleneck is None and report.verdict == "consumer-bound")
        else:
            fixed = Plan({**plan.works, planted: Work(0)}, plan.step, ps.InMemoryAggregator())
            gain, bound = period / shape(fixed), report.max_speedup or 1
            named.append(report.bottleneck == planted)
            bounded.append(gain <= 1.1 * bound)
            close.append(abs(gain - bound) <= 0.25 * bound)
            good = named[-1] and bounded[-1] and close[-1]
            line += f" gain {gain:5.2f}, bound {bound:5.2f}"
        print(line if good else f"{line}  <- missed", flush=True)
        if "-v" in words:
            print(report, end="\n\n")
    targets = (
        ("planted stage named", named, 0.95),
        ("healthy, and nothing blamed", healthy, 1),
        ("gain at most 10% over the bound", bounded, 1),
        ("gain within 25% of the bound", close, 0.8),
    )
    show_shares(targets)


if __name__ == "__main__":
    seeds = [int(word) for word in sys.argv[1:] if word.isdigit()]
    main([word for word in sys.argv[1:] if not word.isdigit()], *seeds)
