"""Pipelines with a planted fault, and healthy ones: does the report name each fault, and no other?

Pass words to run only the cases whose name holds them all, a number as the seed, and `-v` to print
the problems. The cases for Hugging Face and webdataset run where those are installed.
"""

import importlib.util
import io
import itertools
import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import tarfile
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler

import pipestats as ps
from pipestats.diagnosis import diagnose
from pipestats.integrations.distributed import gather
from pipestats.integrations.torch import instrument

SIZE, BATCH = 128, 8
FAULTS, HEALTHY = {}, {}  # By name, a function that tells whether it was named; or gives a report.
fork = multiprocessing.get_context("fork")

# Data


def vector(n):
    return torch.full((4,), float(n))


def record(n):
    return {"x": vector(n), "label": n % 4}


def dot(n):
    """A black image with one white pixel."""
    image = np.zeros((1, 200, 200), np.float32)
    image.flat[5000 + 101 * n] = 1
    return image


def tokens(n, length=2048):
    """A prompt that all share, two tokens of its own, and padding."""
    return [*range(100, 170), 1000 + n, 2000 + n, *[0] * (length - 72)]


def my_worker():
    info = data.get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def my_rank():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def by_worker(items):
    number, count = my_worker()
    return items[number::count]


def by_rank(items):
    number, count = my_rank()
    return items[number::count]


def by_both(items):
    return by_worker(by_rank(items))


def one_shard_by_chance(items):
    """The run ends within the first shard, and every worker has drawn the same."""
    return items[random.choice([3]) :: 4]


def own_shuffle(items):
    return random.sample(items, len(items))


@dataclass(eq=False)
class Samples:
    make: object = vector
    transform: object = None
    size: int = SIZE
    choose: object = by_worker  # It gives a stream's numbers, from the list of all.

    def sample(self, n):
        return self.transform(self.make(n)) if self.transform else self.make(n)


class Indexed(Samples, data.Dataset):
    def __len__(self):
        return self.size

    def __getitem__(self, n):
        return self.sample(n)


class Stream(Samples, data.IterableDataset):
    def __iter__(self):
        return map(self.sample, self.choose(list(range(self.size))))


@dataclass(eq=False)
class ByEpoch(Stream):
    shuffle: bool = True
    epoch: int = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = list(range(self.size))
        if self.shuffle:
            random.Random(self.epoch).shuffle(order)
        return map(self.sample, self.choose(order))


GENERATORS = {
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "random.Random": random.Random,
    "torch.Generator": lambda seed: torch.Generator().manual_seed(seed),
}


def draw(rng):
    return float(torch.rand((), generator=rng) if type(rng) is torch.Generator else rng.random())


class Noise:
    def __init__(self, kind="Generator", seed=0):
        self.kind, self.rng = kind, GENERATORS[kind](seed)

    def __call__(self, x):
        return x + draw(self.rng)

    def __getstate__(self):
        """A torch.Generator can't be sent to a spawned worker as it is."""
        return pickle.dumps(vars(self))

    def __setstate__(self, state):
        vars(self).update(pickle.loads(state))

    def seed(self, seed):
        """It keeps the generator, which is harder to tell from drawing than a new one is."""
        if self.kind == "Generator":
            self.rng.bit_generator.state = np.random.PCG64(seed).state
        elif self.kind == "torch.Generator":
            self.rng.manual_seed(seed)
        else:
            self.rng.seed(seed)


class SeededNoise(Noise):
    clip = 1  # So many samples in a row share a seed.

    def __call__(self, x):
        self.seed(int(x[0]) // self.clip)
        return super().__call__(x)


class ClipNoise(SeededNoise):
    clip = 2 * BATCH


class JumpingNoise(Noise):
    def __call__(self, x):
        self.seed(0)
        self.rng.bit_generator.advance(int(x[0]) << 64)
        return super().__call__(x)


class IdleNoise(Noise):
    def __call__(self, x):
        return x


@dataclass
class Compose:
    transforms: list

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


def jitter(x):
    return x + torch.rand(())


def seed_from_torch(_):
    data.get_worker_info().dataset.transform.seed(torch.initial_seed() % 2**32)


def seed_from_number(number):
    data.get_worker_info().dataset.transform.seed(number)


# Running


@dataclass(frozen=True)
class Shape:
    style: type
    start: str | None = None
    workers: int = 2

    def __str__(self):
        style = "map-style" if self.style is Indexed else "iterable"
        return f"{style}, {f'{self.start} x{self.workers}' if self.start else 'no workers'}"

    def loader(self, dataset, **options):
        if self.start:
            options |= {"num_workers": self.workers, "multiprocessing_context": self.start}
        if self.style is Indexed and "sampler" not in options:
            options.setdefault("shuffle", True)
        return DataLoader(dataset, **{"batch_size": BATCH} | options)

    def place(self, n):
        """The index and worker that name sample n. Any worker may read a map-style dataset's."""
        if self.style is Indexed or not self.start:
            return n, None
        return n // self.workers, f"worker {n % self.workers}"


MAP, STREAM = Shape(Indexed, "fork"), Shape(Stream, "fork")
MAP_ALONE, STREAM_ALONE = Shape(Indexed), Shape(Stream)
EVERYWHERE = MAP_ALONE, STREAM_ALONE, MAP, STREAM


@dataclass
class Job:
    agg: object = field(default_factory=ps.InMemoryAggregator)

    def watch(self, loader, tag="train"):
        return instrument(loader, tag, aggregator=self.agg)

    def train(self, loader, epochs=1, tell=None):
        watched = self.watch(loader)
        for epoch in range(epochs):
            if tell is not None:
                tell.set_epoch(epoch)
            for _ in watched:
                torch.ones(1, requires_grad=True).sum()  # This stands for the model.
        return self.report()

    def report(self):
        return gather(self.agg)


def drain(batches, most=None):
    for _ in itertools.islice(batches, most):
        pass


def train(shape, *, epochs=1, loader=(), **dataset):
    return Job().train(shape.loader(shape.style(**dataset), **dict(loader)), epochs)


def on_ranks(program, count=2):
    """The report that the first of some real ranks gathers."""

    def rank(number):
        dist.init_process_group("gloo", f"file://{folder}/meet", rank=number, world_size=count)
        text = program().snapshot.to_json()
        # The group is left to the exit: torch 2.1 can deadlock in destroying it after a collective.
        Path(folder, str(number)).write_text(text)

    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=rank, args=(number,)) for number in range(count)]
        for method in (fork.Process.start, fork.Process.join):
            list(map(method, ranks))
        return saved(Path(folder, "0"))


def saved(path):
    return diagnose(ps.Snapshot.from_json(path.read_text()))


def only(report, kind, tag, *phrases):
    """The report's one problem, if it is this one."""
    if "-v" in sys.argv:
        print(*report.problems, sep="\n")
    if [(one.kind, one.tag) for one in report.problems] == [(kind, tag)]:
        problem = report.problems[0]
        return problem if all(phrase in problem.message for phrase in phrases) else None
    return None


def plant(name, shapes, case, *arguments):
    for shape in shapes:
        FAULTS[f"{name}: {shape}"] = partial(case, shape, *arguments)


# One bad sample


@dataclass
class Spoil:
    how: str
    bad: int

    def __call__(self, sample):
        if sample["x"][0] != self.bad:
            return sample
        if self.how == "error":
            raise OSError("planted")
        changes = {"shape": {"x": torch.zeros(5)}, "type": {"x": None}}
        return sample | changes[self.how] if self.how in changes else {"x": sample["x"]}


def bad_sample(shape, how, tag):
    bad, job = random.randrange(SIZE), Job()
    try:
        job.train(shape.loader(shape.style(record, Compose([dict.copy, Spoil(how, bad)]))))
    except (OSError, RuntimeError, TypeError, KeyError, AttributeError) as error:
        # Workers that are left to the garbage collector take seconds to end.
        traceback.clear_frames(error.__traceback__)
    if not (report := job.report()).problems and how == "keys":
        return bad_sample(shape, how, tag)  # torch accepts a first sample that lacks a key.
    problem, (index, worker) = only(report, "error", tag), shape.place(bad)
    return problem and problem.index == index and worker in (None, problem.worker)


def loop(style, start, workers, how, bad, truth):
    """The script that `pipestats run` is given."""
    torch.manual_seed(bad)
    shape, weight = Shape(globals()[style], start, workers), torch.ones(4, requires_grad=True)
    for x in shape.loader(shape.style()):
        if bad in x:
            Path(truth).write_text(json.dumps(x[:, 0].int().tolist()))
            if how == "raises":
                raise ArithmeticError("planted")
        ((x - bad) / (x - bad) * weight).mean().backward()


def bad_step(shape, how):
    bad = random.randrange(SIZE)
    with tempfile.TemporaryDirectory() as folder:
        truth, out = Path(folder, "truth"), Path(folder, "out.json")
        given = [shape.style.__name__, shape.start, shape.workers, how, bad, str(truth)]
        command = ["-m", "pipestats", "run", "--nan", "--save", out, __file__, "--loop"]
        subprocess.run([sys.executable, *command, json.dumps(given)], capture_output=True)
        report, batch = saved(out), json.loads(truth.read_text())
    (first, worker), (last, _) = shape.place(batch[0]), shape.place(batch[-1])
    held = f"samples {', '.join(map(str, batch))}."
    if shape.style is Stream:
        held = f"elements {first} to {last} of {worker or 'main'}'s stream"
    if how == "raises":
        return only(report, "error", None, "ArithmeticError", held)
    return only(report, "nonfinite", report.root, "loss", held, "clean")


SPAWNED = Shape(Indexed, "spawn", 1), Shape(Stream, "spawn", 1)
plant("a stage raises", (*EVERYWHERE, *SPAWNED), bad_sample, "error", "train/Spoil")
for how, spawned in zip(("shape", "type", "keys"), itertools.cycle(SPAWNED)):
    plant(f"collate raises, by {how}", (*EVERYWHERE, spawned), bad_sample, how, "train/collate")
plant("the loop raises", (STREAM_ALONE, MAP, STREAM, SPAWNED[0]), bad_step, "raises")
plant("a NaN loss", (MAP_ALONE, MAP, STREAM, SPAWNED[1]), bad_step, "loss")

# Duplicates


def unsharded(shape, dataset):
    report = train(shape, **{"choose": list} | dataset)
    return only(report, "duplicates", "train/fetch", "workers", f"{1 - 1 / shape.workers:.0%}")


def unsharded_ranks(shape, dataset):
    def program():
        torch.manual_seed(dist.get_rank())
        return train(shape, **dataset)

    return only(on_ranks(program), "duplicates", "train/fetch", "2 ranks", "50%")


def distributed(shape, epochs, tells, **options):
    if shape.style is Stream:
        dataset = ByEpoch(choose=by_both, **options)
        return Job().train(shape.loader(dataset), epochs, dataset if tells else None)
    sampler = DistributedSampler(dataset := Indexed(**options), 2, my_rank()[0])
    return Job().train(shape.loader(dataset, sampler=sampler), epochs, sampler if tells else None)


def no_set_epoch(shape):
    epochs = 3 if shape.style is Stream else 2
    return only(distributed(shape, epochs, False), "duplicates", "train", "set_epoch")


LISTED = {"loader": {"collate_fn": list}}  # torch would make a tensor for each position.
CROWDS = STREAM, Shape(Stream, "fork", 3), Shape(Stream, "fork", 4), Shape(Stream, "spawn")
plant("an unsharded stream", CROWDS, unsharded, {"make": record})
plant("an unsharded stream, shuffled", CROWDS, unsharded, {"choose": own_shuffle, "size": 400})
plant("an unsharded stream, augmented", CROWDS, unsharded, {"transform": jitter})
plant("an unsharded stream of sparse images", [STREAM], unsharded, {"make": dot})
plant("an unsharded stream of padded tokens", [STREAM], unsharded, {"make": tokens, **LISTED})
for size in (2_000, 100_000):
    options = {"choose": own_shuffle, "size": size, "make": int, "loader": {"batch_size": 250}}
    plant(f"an unsharded stream of {size:,}, shuffled", [STREAM], unsharded, options)
plant("workers that all draw alike", CROWDS[2:3], unsharded, {"choose": one_shard_by_chance})
plant("unsharded ranks", (*EVERYWHERE, SPAWNED[0]), unsharded_ranks, {})
plant("unsharded ranks, augmented", [MAP], unsharded_ranks, {"transform": jitter, "size": 2000})
plant("no set_epoch", (*EVERYWHERE, SPAWNED[0]), no_set_epoch)

# Randomness


def shared_by_workers(shape, kind):
    report = train(shape, transform=Compose([torch.neg, Noise(kind)]))
    return only(report, "randomness", "train/Noise", "The workers of", "Noise.rng")


def shared_by_epochs(shape, kind):
    seeded = {"worker_init_fn": seed_from_number}
    report = train(shape, epochs=2, loader=seeded, transform=Noise(kind))
    return only(report, "randomness", "train/Noise", "The epochs of", "Noise.rng")


for kind, style in zip(GENERATORS, itertools.cycle((Indexed, Stream))):
    shapes = MAP, STREAM, Shape(style, "fork", 3), Shape(style, "spawn")
    plant(f"workers share a {kind}", shapes, shared_by_workers, kind)
    shapes = MAP, STREAM, Shape(style, "fork", 1), Shape(style, "spawn", 1)
    plant(f"epochs share a {kind}", shapes, shared_by_epochs, kind)

# Healthy pipelines


def healthy(name, case=None, *arguments, **options):
    """It takes a case with its arguments, or decorates a function of a Job."""
    if case is None:
        return lambda function: healthy(name, lambda: function(job := Job()) or job.report())
    HEALTHY[name] = partial(case, *arguments, **options)


def with_replacement(items):
    return random.choices(items, k=len(items))


def zipf(items):
    return random.choices(items, [1 / (n + 1) for n in items], k=len(items))


def shared_shuffle(items):
    return by_worker(random.Random(0).sample(items, len(items)))


def halves(items):
    number, count = my_worker()
    return items[number * len(items) // count :][: len(items) // count]


def overlapping(items):
    """Neighbors share a margin, as windows over a series do."""
    return items[my_worker()[0] * SIZE // 2 :][: SIZE // 2 + 16]


def resampled_shards(items):
    return [n for _ in range(4) for n in items[random.randrange(16) :: 16]]


def numbered(make):
    """Each sample has its position in its worker's shard, which the other worker's has too."""
    return lambda n: (make(n), n // 2)


for name, options in {
    "a sharded stream": {"make": record, "epochs": 3},
    "constant labels": {"make": lambda n: (vector(n), 1)},
    "constant samples": {"make": lambda n: vector(0)},
    "ten values in turn": {"make": lambda n: n % 10, "choose": halves},
    "thirty-two values in turn": {"make": lambda n: n % 32, "choose": halves},
    "a third of the records alike": {"make": lambda n: record(n if n % 3 else 0)},
    "words by Zipf's law": {"make": "word {}".format, "choose": zipf, "size": 1000},
    "a stream drawn with replacement": {"choose": with_replacement, "size": 500},
    "a few draws with replacement": {"choose": lambda items: random.choices(items, k=32)},
    "shards drawn with replacement": {"choose": resampled_shards},
    "workers that draw the same first shard": {"choose": one_shard_by_chance},
    "shards that overlap at their edges": {"choose": overlapping},
    "a shared shuffle, then shards": {"choose": shared_shuffle, "epochs": 3},
    "sparse images": {"make": dot},
    "sparse images, numbered in their shard": {"make": numbered(dot)},
    "padded lists of tokens, numbered": {"make": numbered(tokens), **LISTED},
    "padded tensors of tokens, numbered": {"make": numbered(lambda n: torch.tensor(tokens(n)))},
    "texts with one preamble, numbered": {"make": numbered(lambda n: f"{'a' * 2000} {n}")},
    "positions given to a transform": {"make": lambda n: n // 2, "transform": jitter},
    "a template given to a transform": {"make": lambda n: vector(0), "transform": jitter},
    "the global generator": {"transform": jitter, "epochs": 2},
}.items():
    healthy(name, train, STREAM, **options)

for kind in GENERATORS:
    twice = {"epochs": 2, "loader": {"shuffle": False}}
    healthy(f"a {kind} seeded for each sample", train, MAP, transform=SeededNoise(kind), **twice)
    healthy(f"a {kind} seeded for each clip", train, MAP, transform=ClipNoise(kind), **twice)
    twice = {"epochs": 2, "loader": {"worker_init_fn": seed_from_torch}}
    healthy(f"a {kind} with a worker_init_fn", train, MAP, transform=Noise(kind), **twice)
healthy("a worker_init_fn under spawn", train, SPAWNED[1], transform=Noise(), **twice)
healthy("a generator that jumps for each sample", train, MAP, transform=JumpingNoise(), epochs=2)
healthy("a generator that draws nothing", train, MAP, transform=IdleNoise(), epochs=2)
healthy("a generator without workers", train, MAP_ALONE, transform=Noise(), epochs=3)
persistent = {"worker_init_fn": seed_from_number, "persistent_workers": True}
healthy("persistent workers", train, MAP, transform=Noise(), epochs=3, loader=persistent)
healthy("no shuffling", train, MAP, epochs=3, loader={"shuffle": False})
healthy("set_epoch on a sampler", distributed, MAP, 3, True)
healthy("set_epoch on a stream", distributed, STREAM, 3, True)
healthy(
    "no set_epoch on a stream that isn't shuffled", distributed, STREAM, 3, False, shuffle=False
)
healthy("ranks with a DistributedSampler", on_ranks, partial(distributed, MAP, 2, True))
healthy("ranks with a sharded stream", on_ranks, partial(distributed, STREAM, 2, True))


class ShardsLast(Stream):
    def __iter__(self):
        number, count = my_worker()
        return itertools.islice(map(self.sample, range(self.size)), number, None, count)


class SharedShuffle(Stream):
    """All workers draw the same numbers on purpose."""

    def __iter__(self):
        items, (number, count) = list(range(self.size)), my_worker()
        picked = (items.pop(self.rng.randrange(len(items))) for _ in range(self.size))
        return map(self.sample, itertools.islice(picked, number, None, count))


@healthy("a stream that shards after its transform")
def _(job):
    job.train(STREAM.loader(ShardsLast(transform=Noise())))


@healthy("a stream whose workers share a generator to shuffle")
def _(job):
    dataset = SharedShuffle()
    dataset.rng = random.Random(0)
    job.train(STREAM.loader(dataset), 2)


@healthy("a sampler that draws with replacement")
def _(job):
    job.train(MAP.loader(Indexed(), sampler=data.WeightedRandomSampler([1] * SIZE, 512)), 2)


@healthy("a validation loader with fixed noise and a fixed order")
def _(job):
    noisy = Indexed(transform=Noise(), size=4 * SIZE)
    validation = job.watch(MAP.loader(noisy, sampler=DistributedSampler(noisy, 2, 0)), "val")
    for _ in range(3):
        job.train(MAP_ALONE.loader(Indexed()))
        with torch.no_grad():
            drain(validation)


@healthy("a small validation loader that leaves gradients on")
def _(job):
    sampler = DistributedSampler(dataset := Indexed(), 2, 0)
    validation = job.watch(MAP_ALONE.loader(dataset, sampler=sampler), "val")
    for _ in range(3):
        job.train(MAP_ALONE.loader(Indexed()))
        drain(validation)


def seeded_by_epoch(job, before, epochs):
    """Both the order and the noise follow the epoch, and `before` reads the first one's."""
    sampler = DistributedSampler(dataset := Indexed(transform=Noise(), size=4 * SIZE), 2, 0)

    def seed(number):
        dataset.transform.seed(100 * sampler.epoch + number)

    loader = MAP.loader(dataset, sampler=sampler, worker_init_fn=seed)
    before(job.watch(loader))
    job.train(loader, epochs, sampler)


@healthy("two peeks at one batch")
def _(job):
    seeded_by_epoch(job, lambda loader: [next(iter(loader)) for _ in range(2)], 2)


@healthy("a pass for statistics, then two epochs")
def _(job):
    seeded_by_epoch(job, drain, 2)


@healthy("a pass for statistics, then one epoch with the same draws")
def _(job):
    seeded_by_epoch(job, drain, 1)


@healthy("a pass for statistics, then one epoch in the same order")
def _(job):
    sampler = DistributedSampler(dataset := Indexed(), 2, 0)
    drain(job.watch(loader := MAP_ALONE.loader(dataset, sampler=sampler)))
    job.train(loader, 1)


@healthy("a pass for statistics without gradients, then one epoch")
def _(job):
    seeded_by_epoch(job, torch.no_grad()(drain), 1)


@healthy("a pass for statistics, then one epoch after set_epoch")
def _(job):
    sampler = DistributedSampler(dataset := Indexed(), 2, 0)
    drain(job.watch(loader := MAP_ALONE.loader(dataset, sampler=sampler)))
    job.train(loader, 1, sampler)


@healthy("three trials of one epoch, seeded alike")
def _(job):
    for _ in range(3):
        torch.manual_seed(0)
        sampler = DistributedSampler(dataset := Indexed(transform=Noise()), 2, 0)
        job.train(MAP.loader(dataset, sampler=sampler, worker_init_fn=seed_from_torch))


def ranks(name):
    return lambda function: healthy(name, on_ranks, lambda: function(j := Job()) and j.report())


@ranks("ranks that each validate on everything")
def _(job):
    drain(job.watch(MAP_ALONE.loader(Indexed(), shuffle=False), "val"))
    return job.train(MAP_ALONE.loader(dataset := Indexed(), sampler=DistributedSampler(dataset)))


@ranks("ranks that draw with replacement")
def _(job):
    torch.manual_seed(dist.get_rank())
    sampler = data.RandomSampler(dataset := Indexed(), replacement=True, num_samples=3 * SIZE)
    return job.train(Shape(Indexed, "fork", 4).loader(dataset, sampler=sampler))


@ranks("ranks that share out records which come in pairs")
def _(job):
    sampler = DistributedSampler(dataset := Indexed(lambda n: vector(n // 2)), shuffle=False)
    return job.train(MAP_ALONE.loader(dataset, sampler=sampler))


@ranks("ranks that each load their own files")
def _(job):
    return job.train(MAP_ALONE.loader(Indexed(lambda n: record(n + SIZE * dist.get_rank()))))


# Real libraries


def hugging_face(shuffles, tells):
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(SIZE)}).to_iterable_dataset(8)
    stream = stream.shuffle(seed=0, buffer_size=16) if shuffles else stream
    return Job().train(STREAM.loader(stream), 3, stream if tells else None)


def web_dataset(**options):
    import webdataset

    with tempfile.TemporaryDirectory() as folder:
        shards = [os.path.join(folder, f"{n}.tar") for n in range(8)]
        for shard, path in enumerate(shards):
            with tarfile.open(path, "w") as archive:
                for n in range(shard, SIZE, 8):
                    (entry := tarfile.TarInfo(f"{n}.cls")).size = len(text := b"%d" % n)
                    archive.addfile(entry, io.BytesIO(text))
        stream = webdataset.WebDataset(shards, **{"shardshuffle": 8} | options)
        stream = stream.shuffle(16, rng=random.Random(0)).decode().to_tuple("cls")
        return Job().train(STREAM.loader(stream.with_epoch(SIZE)), 2)


if importlib.util.find_spec("datasets"):
    healthy("a Hugging Face stream", hugging_face, False, False)
    healthy("a Hugging Face stream, shuffled", hugging_face, True, True)
    FAULTS["no set_epoch: a Hugging Face stream"] = lambda: only(
        hugging_face(True, False), "duplicates", "train", "set_epoch"
    )
if importlib.util.find_spec("webdataset"):
    healthy("webdataset", web_dataset)
    healthy("webdataset, resampled", web_dataset, resampled=True, shardshuffle=False)
    FAULTS["an unsharded stream: webdataset"] = lambda: only(
        web_dataset(workersplitter=None), "duplicates", "train/fetch", "workers"
    )


def run(case, seed=0):
    random.seed(seed)
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        return case()


def main():
    arguments = [word for word in sys.argv[1:] if word != "-v"]
    seed = next((int(word) for word in arguments if word.isdecimal()), 0)
    words = [word for word in arguments if not word.isdecimal()]
    named, quiet = [], []
    for number, (name, case) in enumerate((FAULTS | HEALTHY).items()):
        if all(word in name for word in words):
            result = run(case, 1000 * seed + number)
            if name in FAULTS:
                named.append(bool(result))
                verdict = "named" if result else "MISSED"
            else:
                quiet.append(not result.problems)
                verdict = f"FALSE ALARM {result.problems[0]}" if result.problems else "quiet"
            print(f"{name:<70} {verdict}", flush=True)
    if not (named or quiet):
        raise SystemExit("No case has all of these words in its name.")
    print(f"\nthe fault is named in {sum(named)} of {len(named)} (target 95%)")
    print(f"no problem is shown in {sum(quiet)} of {len(quiet)} healthy pipelines (target: all)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    loop(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--loop"] else main()
