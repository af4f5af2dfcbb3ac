"""Pipelines of three stages in many shapes, for benchmarks/diagnosis.py."""

import asyncio
import functools
import io
import multiprocessing
import os
import queue
import random
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from loaders import photograph
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset, IterableDataset

import pipestats as ps
from pipestats.integrations.torch import instrument

STEPS = 80
TAGS = ("read", "decode", "augment")
fork = multiprocessing.get_context("fork")
FORKED = {"multiprocessing_context": fork}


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


@functools.cache
def _photograph():
    return photograph()


@dataclass(frozen=True)
class Decoding:
    """Really decodes a JPEG, so many times, and may blur it."""

    times: int
    blurs: bool = False

    def __call__(self, n):
        for _ in range(self.times):
            image = Image.open(io.BytesIO(_photograph())).convert("RGB")
            if self.blurs:
                image.filter(ImageFilter.BoxBlur(2))
        return n


@dataclass
class Stopwatch:
    """From the first loop's start to the last one's end."""

    start: float = 0.0
    end: float = 0.0

    def __enter__(self):
        self.start = self.start or time.perf_counter()

    def __exit__(self, *_):
        self.end = time.perf_counter()


@dataclass(frozen=True)
class Plan:
    works: dict[str, Work]
    step: float
    agg: object = None
    burns: bool = False  # whether the loop's step does
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def watch(self, iterable, tag="train"):
        return ps.watch(iterable, tag, aggregator=self.agg)

    def mapped(self, tag, numbers=range(STEPS)):
        return self.watch(map(self.works[tag], numbers), tag)

    def function(self, tags=TAGS):
        return InTurn([ps.stage(self.works[tag], tag, aggregator=self.agg) for tag in tags])

    def train(self, batches, body=lambda batch: None):
        with self.stopwatch:
            for batch in batches:
                body(batch)
                Work(self.step, self.burns)(0)

    async def train_async(self, batches):
        with self.stopwatch:
            async for _ in batches:
                await asyncio.sleep(self.step)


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
    p.train(p.watch(n for n in p.mapped("augment", p.mapped("decode", p.mapped("read")))))


def zipped(p):
    p.train(p.watch(zip(*map(p.mapped, TAGS), strict=True)))


def interleaved(p):
    sources = [p.mapped(tag) for tag in TAGS]
    p.train(p.watch(next(sources[n % 3]) for n in range(STEPS)))


def getitem(p):
    p.train(p.watch(DataLoader(p.watch(Samples(p.function(), STEPS), "dataset"))))


def in_thread(elements):
    box = queue.Queue(8)
    threading.Thread(target=lambda: [*map(box.put, elements), box.put(None)]).start()
    return iter(box.get, None)


def own_thread(p):
    p.train(p.watch(in_thread(map(p.function(TAGS[1:]), p.mapped("read")))))


def two_queues(p):
    received = p.watch(in_thread(p.mapped("read")), "receive")
    p.train(p.watch(in_thread(map(p.function(TAGS[1:]), received))))


def prefetched(p):
    source = p.mapped("decode", p.mapped("read"))
    p.train(p.watch(map(p.function(TAGS[2:]), ps.prefetch(source, "queue", 8, aggregator=p.agg))))


def thread_pool(p):
    with ThreadPoolExecutor(2) as pool:
        p.train(p.watch(pool.map(p.function(), range(STEPS))))


def pool_per_batch(p):
    with ThreadPoolExecutor(2) as pool:
        work = p.function()
        p.train(p.watch(list(pool.map(work, (n, n))) for n in range(STEPS)))


def process_pool(p):
    with ProcessPoolExecutor(2, fork) as pool:
        p.train(p.watch(pool.map(p.function(), range(STEPS))))


def workers(p):
    dataset = p.watch(Samples(p.function(), 2 * STEPS), "dataset")
    loader = DataLoader(dataset, 2, num_workers=2, multiprocessing_context=fork, prefetch_factor=4)
    p.train(p.watch(loader))


def crowded(p):
    """Four workers to a core, and a loop that needs one too."""
    dataset, cores = p.watch(Samples(p.function(), 4 * STEPS), "dataset"), os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's, of too many workers
            loader = DataLoader(dataset, 2, num_workers=8, multiprocessing_context=fork)
            replace(p, burns=True).train(p.watch(loader))
    finally:
        os.sched_setaffinity(0, cores)


def epochs(p):
    """Short epochs, each of which starts its workers anew."""
    loader = DataLoader(Samples(p.function(), STEPS // 2), 2, num_workers=2, **FORKED)
    loader = instrument(loader, "train", aggregator=p.agg)
    for _ in range(4):
        p.train(loader)


def with_validation(p):
    """A second loader, with no workers, runs before training and after each epoch."""
    train = DataLoader(Samples(p.function(), STEPS), 2, num_workers=2, **FORKED)
    train = instrument(train, "train", aggregator=p.agg)
    val = instrument(DataLoader(Samples(Work(0.004), 16), 4), "val", aggregator=p.agg)
    with p.stopwatch:
        list(val)
        for _ in range(2):
            p.train(train)
            list(val)


def sampler(p):
    """The first stage's work is the sampler's, in the main process."""
    batches = Sampler(p.works["read"])
    dataset = Samples(p.function(TAGS[1:]), 2 * STEPS)
    loader = DataLoader(dataset, batch_sampler=batches, num_workers=2, **FORKED)
    p.train(instrument(loader, "train", aggregator=p.agg))


@dataclass
class Sampler:
    work: Work

    def __iter__(self):
        return ([self.work(n), STEPS + n] for n in range(STEPS))


def shuffle(elements, size):
    buffer, rng = [], random.Random(0)
    for element in elements:
        buffer.append(element)
        if len(buffer) >= size:
            yield buffer.pop(rng.randrange(size))
    yield from buffer


def shuffled(p, share=0.3):
    read, rest = p.function(TAGS[:2]), p.function(TAGS[2:])
    for _ in range(2):
        buffered = shuffle(map(read, range(STEPS // 2)), int(share * STEPS / 2))
        p.train(p.watch(map(rest, buffered)))


def mostly_shuffled(p):
    shuffled(p, 0.8)


@dataclass
class Shuffled(IterableDataset):
    read: InTurn
    rest: InTurn

    def __iter__(self):
        return map(self.rest, shuffle(map(self.read, range(STEPS // 2)), STEPS // 4))


def shuffled_in_workers(p):
    stream = Shuffled(p.function(TAGS[:2]), p.function(TAGS[2:]))
    loader = instrument(DataLoader(stream, 2, num_workers=2, **FORKED), "train", aggregator=p.agg)
    for _ in range(2):
        p.train(loader)


def bare_zip(p):
    p.train(zip(*map(p.mapped, TAGS), strict=True))


def sink(p):
    """The last stage is in the loop's body, and returns nothing."""

    @ps.stage("augment", aggregator=p.agg)
    def write(n):
        p.works["augment"](n)

    p.train(p.watch(map(p.function(TAGS[:2]), range(STEPS))), write)


def pool_in_loop(p):
    """The last stage runs in a pool that the loop's body waits for."""
    last = p.function(TAGS[2:])
    with ThreadPoolExecutor(2) as pool:
        batches = p.watch(map(p.function(TAGS[:2]), range(STEPS)))
        p.train(batches, lambda n: list(pool.map(last, (n, n))))


def _awaited(p):
    return [ps.stage(p.works[tag].wait, tag, aggregator=p.agg) for tag in TAGS]


def async_chain(p):
    async def batches(read, decode, augment):
        for n in range(STEPS):
            yield await augment(await decode(await read(n)))

    asyncio.run(p.train_async(p.watch(batches(*_awaited(p)))))


def async_gather(p):
    async def batches(stages):
        for n in range(STEPS):
            yield await asyncio.gather(*(stage(n) for stage in stages))

    asyncio.run(p.train_async(p.watch(batches(_awaited(p)))))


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
        await asyncio.gather(produce(box, *_awaited(p)), loop)

    asyncio.run(main())


SYNC = (chain, zipped, interleaved, getitem, own_thread, two_queues, prefetched, thread_pool)
SYNC += (pool_per_batch, process_pool, workers, crowded, epochs, with_validation, sampler, shuffled)
SYNC += (mostly_shuffled, shuffled_in_workers, bare_zip, sink, pool_in_loop)
ASYNC = (async_chain, async_gather, async_queue)
