"""Duplicates and repeated draws: a quick part of benchmarks/problems.py, and what it can't see."""

import random

import pytest

torch = pytest.importorskip("torch")

import pipestats as ps  # noqa: E402
from benchmarks import problems  # noqa: E402
from benchmarks.problems import FAULTS, GENERATORS, HEALTHY, STREAM, Job, Noise  # noqa: E402
from pipestats.adapters.torch import generators, repeats  # noqa: E402
from pipestats.stats.repeats import Repeats, Sketch  # noqa: E402
from pipestats.stats.settings import LoaderSettings  # noqa: E402

FORKED = "iterable, fork x2"


@pytest.mark.parametrize(
    "name",
    [
        f"an unsharded stream: {FORKED}",
        "an unsharded stream, shuffled: iterable, fork x3",
        f"an unsharded stream, augmented: {FORKED}",
        f"an unsharded stream of sparse images: {FORKED}",
        "workers that all draw alike: iterable, fork x4",
        "unsharded ranks: map-style, no workers",
        "no set_epoch: map-style, no workers",
        "no set_epoch: iterable, no workers",
        "workers share a Generator: map-style, fork x2",
        f"workers share a random.Random: {FORKED}",
        "epochs share a torch.Generator: iterable, fork x1",
    ],
)
def test_a_fault_is_named(name):
    assert problems.run(FAULTS[name])


@pytest.mark.parametrize(
    "name",
    [
        "thirty-two values in turn",
        "a stream drawn with replacement",
        "a stream that shards after its transform",
        "a stream whose workers share a generator to shuffle",
        "a RandomState seeded for each clip",
        "a validation loader with fixed noise and a fixed order",
        "two peeks at one batch",
        "a pass for statistics without gradients, then one epoch",
        "a pass for statistics, then one epoch after set_epoch",
        "a pass for statistics, then one epoch in the same order",
        "a pass for statistics, then one epoch with the same draws",
        "workers that draw the same first shard",
        "three trials of one epoch, seeded alike",
        "ranks that draw with replacement",
        "ranks that share out records which come in pairs",
    ],
)
def test_a_healthy_pipeline_has_no_problem(name):
    assert problems.run(HEALTHY[name]).problems == ()


@pytest.mark.parametrize("kind", GENERATORS)
def test_drawing_is_told_from_seeding_and_changes_no_draw(kind):
    followed, twin = Noise(kind), Noise(kind)
    start = generators.State(followed.rng)
    assert not start.leads_to(generators.State(followed.rng), 0.001)
    for _ in range(1000):
        assert followed(0) == twin(0)
    assert start.leads_to(generators.State(followed.rng), 0.001)
    assert followed(0) == twin(0)
    followed.seed(1)
    assert not start.leads_to(generators.State(followed.rng), 3600)  # The search is bounded.


def test_a_jump_is_no_drawing():
    rng = Noise().rng
    start = generators.State(rng)
    rng.bit_generator.advance(2**64)
    assert not start.leads_to(generators.State(rng), 1)


SHARED = random.Random(0)


def test_generators_are_found_wherever_they_are_held():
    class Base:
        def __getitem__(self, index):
            return SHARED.random()

    class Holder(Base):
        lazy = property(lambda self: pytest.fail("the user's code ran"))

    def closure():
        return rng.random()

    holder, rng = Holder(), random.Random(1)
    holder.parts = [closure, problems.Compose([Noise()])]
    holder.uniform, holder.entropy = random.Random(2).random, random.SystemRandom()
    names = {one.name for one in generators.owned(holder)}
    assert names == {"Holder.SHARED", "Holder.uniform", "closure.rng", "Noise.rng"}


def test_the_samples_are_those_of_an_unmeasured_loader():
    def batches(wrap):
        torch.manual_seed(0)
        noises = problems.Compose([problems.jitter, *map(Noise, GENERATORS)])
        return torch.cat(list(wrap(STREAM.loader(problems.Stream(transform=noises)))))

    assert torch.equal(batches(Job().watch), batches(iter))


def test_fingerprints_stop_at_the_budget_and_their_time_is_counted(clock, monkeypatch):
    taken = []

    def slow(element):
        clock.sleep(0.001)
        taken.append(element)
        return len(taken)

    monkeypatch.setattr(repeats, "fingerprint", slow)
    monkeypatch.setattr("pipestats.adapters.torch.passes.rank", lambda: 0)
    report = Job().train(problems.STREAM_ALONE.loader(problems.Stream(int, size=2000)))
    assert 512 <= len(taken) <= 520
    assert sum(lane.measuring_ns for lane in report.snapshot["train/fetch"].lanes) >= 0.999e6 * len(
        taken
    )


@pytest.mark.parametrize(("shards", "remedy"), [(None, "get_worker_info"), (2, "several shards")])
def test_workers_that_have_their_own_shards_are_not_told_to_split(shards, remedy):
    sketches = [Sketch(None, n, 0, "samples", tuple(range(50)), (1,) * 50) for n in (0, 1)]
    sections = {"train": LoaderSettings(2, shards=shards), "train/fetch": Repeats(tuple(sketches))}
    stages = {tag: ps.StageStats(sections={one.name: one}) for tag, one in sections.items()}
    [problem] = ps.report(ps.Snapshot(stages)).problems
    assert remedy in problem.message
