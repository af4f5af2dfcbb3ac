"""Pipelines with a planted truth: does the report name the slow stage, and tell its gain?

Each is run with its planted delay, and again without it. The gain is the ratio of the two runs'
whole times. Pass words to run only the cases whose name holds them all, a number as the seed, and
`-v` to print the reports.
"""

import random
import re
import sys
from dataclasses import dataclass, replace

import shapes
from harness import show_shares
from shapes import ASYNC, SYNC, TAGS, Decoding, Plan, Stopwatch, Work

import pipestats as ps

KINDS = ("sleeping", "burning", "bursty", "close", "decoding", "waits 25%", "waits 15%", "healthy")
# In these the loop waits for the whole of a stage's time. In the others the stages run ahead.
IN_TURN = (shapes.chain, shapes.zipped, shapes.getitem, shapes.pool_per_batch, shapes.bare_zip)
IN_TURN += (shapes.async_chain, shapes.async_gather)
AHEAD = (shapes.own_thread, shapes.thread_pool, shapes.workers, shapes.async_queue)
IN_BODY = (shapes.sink, shapes.pool_in_loop)


def plan_of(shape, kind, rng):
    """The plan, and its planted tag (None where it is healthy)."""
    works = {tag: Work(rng.uniform(0.0005, 0.002)) for tag in TAGS}
    step, (planted, second) = rng.uniform(0.003, 0.008), rng.sample(TAGS, 2)
    if shape in (*IN_BODY, shapes.sampler) and rng.random() < 0.7:
        planted, second = ("read" if shape is shapes.sampler else "augment"), "decode"
    # Eight workers would hide a delay that two could not.
    scale = 4 if shape is shapes.crowded and kind != "burning" else 1
    if kind == "healthy":
        works = {tag: Work(0.0004, burst=rng.choice((1, 4))) for tag in TAGS}
        return Plan(works, rng.uniform(0.025, 0.035)), None
    if kind == "close":
        slowest, burns = scale * rng.uniform(0.009, 0.013), shape in SYNC and rng.random() < 0.3
        works |= {planted: Work(slowest, burns), second: Work(slowest / 1.3, burns)}
    elif kind == "decoding":
        works = {tag: Decoding(1) for tag in TAGS} | {planted: Decoding(rng.choice((2, 3)), True)}
    elif kind.startswith("waits"):
        wait = int(kind[-3:-1]) / 100
        works = {tag: Work(0) for tag in TAGS}
        works[planted] = Work(
            0.02 * (wait if shape in IN_TURN else 1 + (shape is shapes.thread_pool))
        )
        return Plan(works, 0.02 * (1 - wait)), planted if wait > 0.2 else None
    else:
        burst = rng.choice((3, 5)) if kind == "bursty" else 1
        works[planted] = Work(scale * rng.uniform(0.018, 0.03), kind == "burning", burst)
    return Plan(works, step), planted


def cases(seed):
    """Each case's name, shape, plan and planted tag."""
    rng = random.Random(seed)
    for shape in (*SYNC, *ASYNC):
        for kind in KINDS:
            blocks_the_loop = kind in ("burning", "decoding") and shape in ASYNC
            wait_is_not_set = kind.startswith("waits") and shape not in IN_TURN + AHEAD
            if not blocks_the_loop and not wait_is_not_set:
                yield f"{shape.__name__}, {kind}", shape, *plan_of(shape, kind, rng)


@dataclass
class Trial:
    """What happened in a case's two runs."""

    snapshot: ps.Snapshot
    planted: str | None  # as the report would call it
    in_body: bool  # whether the planted stage is in the loop's own work
    gain: float


def run(shape, plan):
    plan = replace(plan, agg=ps.InMemoryAggregator(), stopwatch=Stopwatch())
    shape(plan)
    return plan.agg.snapshot(), plan.stopwatch


def trial(shape, plan, planted):
    snapshot, slow = run(shape, plan)
    fast = run(shape, replace(plan, works=plan.works | {planted: Work(0)}))[1] if planted else slow
    return Trial(
        snapshot,
        "train/sampler" if (shape, planted) == (shapes.sampler, "read") else planted,
        shape in IN_BODY and planted == "augment",
        (slow.end - slow.start) / (fast.end - fast.start),
    )


class Score:
    def __init__(self):
        self.named, self.healthy, self.bounded, self.close = [], [], [], []

    def add(self, name, trial, verbose=False):
        report = ps.report(trial.snapshot)
        blamed = report.loop_bottleneck if trial.in_body else report.bottleneck
        line = f"{name:<32} {report.verdict:<15} {blamed or '-':<14}"
        if trial.planted is None:
            good = report.bottleneck is None and report.verdict == "consumer-bound"
            self.healthy.append(good)
        else:
            told = re.search(f'Fixing "{blamed}" gains at most ([\\d.]+)x', " ".join(report.advice))
            bound = float(told[1]) if told and trial.in_body else report.max_speedup or 1
            self.named.append(blamed == trial.planted)
            self.bounded.append(trial.gain <= 1.1 * bound)
            self.close.append(abs(bound - trial.gain) <= 0.15 * trial.gain)
            good = self.named[-1] and self.bounded[-1] and self.close[-1]
            line += f" gain {trial.gain:5.2f}, told {bound:5.2f}"
        print(line if good else f"{line}  <- missed", flush=True)
        if verbose:
            print(report, end="\n\n")

    def show(self):
        targets = (
            ("planted stage named", self.named, 0.97),
            ("healthy, and nothing blamed", self.healthy, 1),
            ("gain at most 10% over what was told", self.bounded, 1),
            ("gain told within 15%", self.close, 0.85),
        )
        show_shares(targets)


def main(words, seed=0):
    score = Score()
    for name, *case in cases(seed):
        if all(word in name for word in words if word != "-v"):
            score.add(name, trial(*case), "-v" in words)
    score.show()


if __name__ == "__main__":
    seeds = [int(word) for word in sys.argv[1:] if word.isdigit()]
    main([word for word in sys.argv[1:] if not word.isdigit()], *seeds)
