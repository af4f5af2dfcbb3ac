"""Planted slowdowns and healthy runs: is each one's stage and moment named, and nothing else?

Most run on a simulated clock, with noise, so that hours pass in a moment. `--real` adds runs with
real sleeps and DataLoader workers. Pass a number for the count of seeds, and `-v` for the messages.
"""

import contextlib
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import pipestats as ps
import pipestats.monitors  # Its modules read the clock too.
from pipestats.clock import EPOCH

Shape = Callable[[float, int], float]  # from the share of the run that is done, and the step


def flat(done, step):
    return 1


def between(start, end, factor, otherwise=1):
    return lambda done, step: factor if start <= done < end else otherwise


def every(steps, factor, lasting=1):
    return lambda done, step: factor if step % steps >= steps - lasting else 1


@dataclass(frozen=True)
class Case:
    """Each shape multiplies its part's time, or the elements' size."""

    read: Shape = flat
    decode: Shape = flat
    write: Shape = flat  # a stage in the loop's body
    work: Shape = flat
    size: Shape = flat
    machine: Shape = flat
    steps: int = 1200
    epochs: int = 1
    unit: float = 0.005  # Each of the four parts usually takes about this many seconds.
    noise: float = 0.3
    startup: float = 0.0
    rest: float = 0.0  # after each epoch
    validation: int = 0  # A validation pass comes after each so many steps.
    tag: str | None = None
    at: float | None = None  # the share of the steps at which an abrupt fall begins


PLANTED = {
    "decode, for good": Case(decode=between(0.6, 1, 9), tag="decode", at=0.6),
    "read, for a while": Case(read=between(0.4, 0.5, 15), tag="read", at=0.4),
    "a sink in the body": Case(write=between(0.75, 0.79, 25), tag="write", at=0.75),
    "the loop's own work": Case(work=between(0.5, 1, 8), at=0.5),
    "to half the rate": Case(decode=between(0.5, 1, 5.4), tag="decode", at=0.5),
    "early": Case(read=between(0.2, 1, 8), tag="read", at=0.2),
    "late": Case(read=between(0.96, 1, 16), tag="read", at=0.96),
    "creeping": Case(decode=lambda done, _: 13**done, tag="decode"),
    "creeping over epochs": Case(
        read=lambda done, _: 1 + int(done * 10), epochs=10, rest=3, startup=1, tag="read"
    ),
    "the loop creeps": Case(work=lambda done, _: 1 + 10 * done, epochs=4),
    "after a warm-up": Case(
        work=between(0, 0.003, 2000), read=between(0.7, 1, 10), tag="read", at=0.7
    ),
    "after a cache has filled": Case(
        read=between(0, 0.2, 6), decode=between(0.7, 1, 12), epochs=5, tag="decode", at=0.7
    ),
    "among checkpoints": Case(
        work=every(200, 150), decode=between(0.6, 1, 12), tag="decode", at=0.6
    ),
    "among validation passes": Case(read=between(0.6, 1, 14), validation=300, tag="read", at=0.6),
    "twice": Case(read=lambda d, _: 12 if 0.3 < d < 0.31 or 0.7 < d < 0.73 else 1, steps=6000,
                  tag="read", at=0.7),
    "an hour of a night": Case(read=between(0.6, 0.64, 7), steps=5000, unit=2, tag="read", at=0.6),
    "in a short run": Case(read=between(0.7, 1, 16), steps=150, tag="read", at=0.7),
    "with heavy noise": Case(decode=between(0.5, 1, 12), noise=1, tag="decode", at=0.5),
}  # fmt: skip
HEALTHY = {
    "steady": Case(),
    "heavy tails": Case(noise=1.5),
    "a warm-up": Case(work=lambda done, step: 1 + 50 * 0.97**step),
    "compiling, and again later": Case(work=lambda _, step: 3000 if step in (1, 2, 500) else 1),
    "a cache": Case(read=between(0, 0.25, 20), epochs=4),
    "a cache that holds half": Case(read=every(300, 20, 150), epochs=4),
    "a cache that holds half, two epochs": Case(read=every(600, 20, 300), epochs=2),
    "a quick start": Case(machine=between(0, 0.03, 0.1)),
    "validation between epochs": Case(epochs=4, validation=300),
    "validation within an epoch": Case(validation=250),
    "frequent validation": Case(validation=20),
    "checkpoints": Case(work=every(100, 600)),
    "frequent checkpoints": Case(work=every(9, 40)),
    "one long pause": Case(work=lambda _, step: 20000 if step == 700 else 1),
    "one slow element": Case(decode=lambda _, step: 2000 if step == 1199 else 1),
    "epoch boundaries": Case(epochs=12, startup=2, rest=5),
    "tiny epochs": Case(epochs=300, startup=0.2, rest=0.1),
    "shards": Case(read=every(64, 300)),
    "bursts": Case(read=every(200, 12, 40)),
    "larger elements later": Case(size=between(0.5, 1, 4), machine=between(0.5, 1, 4)),
    "elements that grow": Case(size=lambda d, _: 1 + 5 * d, machine=lambda d, _: 1 + 5 * d),
    "a busy neighbour": Case(machine=between(0.4, 0.8, 1.5)),
    "a neighbour's short job": Case(machine=between(0.5, 0.57, 2)),
    "a neighbour that comes and goes": Case(machine=every(250, 2.8, 70)),
    "a short run": Case(steps=30, read=between(0.5, 1, 10)),
    "a few long steps": Case(steps=20, unit=5, noise=1),
    "getting quicker": Case(machine=lambda done, _: 4 - 3 * done),
    "a night": Case(steps=5000, unit=2, epochs=50, work=every(700, 100), rest=60),
}


@contextlib.contextmanager
def simulated_clock():
    moment = [1000.0]
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("pipestats.") and getattr(module, "now", None) is time.perf_counter:
                stack.enter_context(mock.patch.object(module, "now", lambda: moment[0]))
        yield moment


def simulate(case, seed):
    """The report, and the times between which the planted moment lies."""
    noise, agg, step, moments = random.Random(seed), ps.InMemoryAggregator(), 0, []

    def spend(shape):
        at = step / case.steps, step
        clock[0] += case.unit * shape(*at) * case.machine(*at) * noise.lognormvariate(0, case.noise)

    def source(count):
        clock[0] += case.startup
        for _ in range(count):
            spend(case.read)
            yield bytes(int(100 * case.size(step / case.steps, step)))

    with simulated_clock() as clock:
        decode = ps.stage(lambda x: spend(case.decode) or x, "decode", aggregator=agg)
        write = ps.stage(lambda x: spend(case.write), "write", aggregator=agg)
        for _ in range(case.epochs):
            read = ps.watch(source(case.steps // case.epochs), "read", aggregator=agg)
            for element in ps.watch(map(decode, read), "train", aggregator=agg):
                moments.append(clock[0] + EPOCH)
                spend(case.work)
                write(element)
                step += 1
                if case.validation and not step % case.validation:
                    for _ in ps.watch(range(case.validation // 2), "validate", aggregator=agg):
                        spend(flat)
            clock[0] += case.rest
        report = ps.report(agg)
    slack = max((moments[-1] - moments[0]) / 25, 0.5)
    planted = moments[int((case.at or 0) * case.steps)]
    return report, (planted - slack, planted + slack) if case.at else None


def with_workers(case, seed):
    """The case's `decode` in two DataLoader workers, and its `work` in the loop, in real time."""
    from torch.utils.data import DataLoader

    agg, size = ps.InMemoryAggregator(), case.steps // case.epochs
    decode = ps.stage(time.sleep, "decode", aggregator=agg)

    class Samples:
        def __len__(self):
            return size

        def __getitem__(self, index):
            decode(2 * case.unit * case.decode((first + index) / case.steps, first + index))
            return index

    loader = ps.watch(DataLoader(Samples(), num_workers=2), "train", aggregator=agg)
    for first in range(0, case.steps, size):
        for step, _ in enumerate(loader, first):
            time.sleep(case.unit * case.work(step / case.steps, step))
    return ps.report(agg), None


def slowdowns(report):
    return [problem for problem in report.problems if problem.kind == "slowdown"]


def is_right(case, is_planted, seed, run=simulate):
    report, bounds = run(case, seed)
    found = slowdowns(report)
    if "-v" in sys.argv:
        print(*found)
    if not is_planted or not found:
        return is_planted == bool(found)
    in_time = not bounds or bounds[0] <= found[0].time <= bounds[1]
    is_gradual = "gradually" in found[0].message
    return found[0].tag == case.tag and in_time and is_gradual == (case.at is None)


def main():
    from harness import show_shares

    seeds = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 10)
    results = {True: [], False: []}
    runs = [(name, case, simulate, seeds) for name, case in (PLANTED | HEALTHY).items()]
    real = "decode, for good", "creeping", "the loop's own work", "steady", "epoch boundaries"
    for name in real if "--real" in sys.argv else ():
        runs.append((name, replace((PLANTED | HEALTHY)[name], steps=720), with_workers, 1))
    for name, case, run, count in runs:
        right = [is_right(case, name in PLANTED, seed, run) for seed in range(count)]
        results[name in PLANTED] += right
        print(f"{name:<40} {run.__name__:<14} {sum(right)} of {count}", flush=True)
    named = "the stage, the moment and the manner are named", results[True], 0.95
    show_shares([named, ("no slowdown is shown in a healthy run", results[False], 1.0)])


if __name__ == "__main__":
    main()
