"""Each rank is an aggregator here. tests/frameworks/test_uneven.py has real ones."""

import contextlib
import itertools

import pytest
from rich.console import Console

import pipestats as ps
from pipestats.cli import screen
from pipestats.cli.recent import Recent
from pipestats.monitors.watchdog import _Watch
from pipestats.stats.description import Description


class Ranks(ps.StatsAggregator):
    def __init__(self, clock):
        self.clock, self.all = clock, [ps.InMemoryAggregator() for _ in range(3)]

    def record(self, measurement):
        raise NotImplementedError

    def loop(self, rank, source, stop=None, tag="train"):
        """With `stop`, the rank stays in that step."""
        source = range(source) if isinstance(source, int) else source
        for _ in itertools.islice(ps.watch(source, tag, aggregator=self.all[rank]), stop):
            self.clock.sleep(1e-4)

    def snapshot(self):
        parts = [one.snapshot().on_host("host", rank) for rank, one in enumerate(self.all)]
        return ps.Snapshot.merged(parts)

    def uneven(self):
        saved = ps.Snapshot.from_json(self.snapshot().to_json())
        return [one for one in ps.report(saved).problems if one.kind == "uneven"]


@pytest.fixture
def ranks(clock):
    return Ranks(clock)


@pytest.mark.parametrize("length", [10, 3000])
def test_ranks_that_finish_with_different_counts(ranks, clock, length):
    for _ in range(2):
        for rank, extra in enumerate([1, 0, 1]):
            ranks.loop(rank, length + extra)
    clock.sleep(100)
    (problem,) = ranks.uneven()
    assert (problem.tag, problem.count, problem.index) == ("train", 2, None)
    assert f"has {length + 1:,} batches in a pass on rank 0, but {length:,} on rank 1." in str(
        problem
    )


@pytest.mark.parametrize("hangs", [False, True])
def test_a_stream_that_an_adapter_found_is_uneven_only_if_a_rank_hangs(ranks, clock, hangs):
    ranks.loop(0, 80, stop=21 if hangs else None)
    ranks.loop(1, 20)
    ranks.all[0]._store.add(Description("the reader at job.py:3"), "train")
    clock.sleep(100)
    assert len(ranks.uneven()) == hangs


def hang(ranks, epochs=1):
    """Under DDP, rank 0 falls one more batch into the past with each epoch."""
    for rank in (0, 1):
        ranks.loop(rank, 10, stop=1)  # a look at one batch
    for _ in range(epochs):
        ranks.loop(1, 10)
    for _ in range(epochs - 1):
        ranks.loop(0, 11)
    ranks.loop(0, 11, stop=12 - epochs)


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_hang_is_named_once_the_step_has_lasted(ranks, clock, epochs):
    hang(ranks, epochs)
    assert "hangs" not in ranks.uneven()[0].message
    clock.sleep(5)
    assert "rank 0 has taken none for 5" in ranks.uneven()[0].message


def test_the_watchdog_says_so_once_and_top_does_too(ranks, clock, caplog):
    stalls = []
    watch = _Watch(ranks, 10, stalls.append)
    hang(ranks)
    for second in range(1, 40):
        clock.sleep(1)
        watch.look()
        assert second >= 10 or not stalls
    assert [(one.tag, one.worker, one.index) for one in stalls] == [("train", "rank 0/main", 10)]
    assert "at least 11 batches" in str(stalls[0]) and "rank 1 will not join" in str(stalls[0])
    console = Console(width=300, record=True)
    console.print(screen.draw("job", Recent(ranks.snapshot()).frame(), 300))
    assert "UNEVEN" in (shown := console.export_text()) and "probably hangs" in shown


def apart(ranks):
    ranks.loop(0, 10)
    ranks.loop(0, 10, stop=3)
    ranks.loop(1, 10)
    ranks.loop(2, 10, stop=7)


def mid_epoch(ranks):
    ranks.loop(0, 100, stop=50)
    ranks.loop(1, 100, stop=3)


def later_epochs_are_longer(ranks):
    for length, stop in ((10, None), (20, None), (30, 25)):
        ranks.loop(0, length, stop)
    ranks.loop(1, 10)


def validation_on_one_rank(ranks):
    for rank in (0, 1):
        ranks.loop(rank, 10)
    ranks.loop(0, 30, tag="val")


def validation_under_the_same_tag(ranks):
    for rank, length in ((0, 10), (1, 10), (0, 3), (1, 10)):
        ranks.loop(rank, length)


def uneven_validation(ranks):
    for rank in (0, 1):
        ranks.loop(rank, 10)
        ranks.loop(rank, 3 + rank, tag="val")


def tags_are_shifted(ranks):
    ranks.loop(0, 30, tag="loader")
    ranks.loop(0, 10, tag="loader2")
    ranks.loop(1, 10, tag="loader")


def a_look_on_one_rank(ranks):
    ranks.loop(0, 10, stop=1)
    for rank in (0, 1, 1):
        ranks.loop(rank, 10)


def crash(ranks):
    ranks.loop(0, 10)
    stream = ps.watch((1 // (5 - n) for n in range(10)), "train", aggregator=ranks.all[1])
    with contextlib.suppress(ZeroDivisionError):
        list(stream)
    assert next(stream, None) is None  # A generator that has raised seems to have ended.


def early_stop(ranks):
    ranks.loop(0, 10)
    ranks.loop(1, 10, stop=4)


def a_set_number_of_steps(ranks):
    ranks.loop(0, 11)
    ranks.loop(0, 11, stop=9)
    for _ in range(2):
        ranks.loop(1, 10)


def inference(ranks):
    for rank in (0, 1):
        with ps.Run([], aggregator=ranks.all[rank]) as run:
            for _ in run.steps(ps.watch(range(9 + rank), "x", aggregator=ranks.all[rank]), "infer"):
                ranks.clock.sleep(1e-4)


# fmt: off
HEALTHY = [
    apart, mid_epoch, later_epochs_are_longer, validation_on_one_rank, uneven_validation,
    validation_under_the_same_tag, tags_are_shifted, a_look_on_one_rank, crash, early_stop,
    a_set_number_of_steps, inference,
]
# fmt: on


@pytest.mark.parametrize("healthy", HEALTHY)
def test_no_false_alarm(ranks, clock, healthy):
    stalls = []
    watch = _Watch(ranks, 10, stalls.append)
    healthy(ranks)
    clock.sleep(100)
    watch.look()
    assert (ranks.uneven(), stalls) == ([], [])


def test_hosts_without_ranks_are_separate_programs(ranks):
    ranks.loop(0, 11)
    ranks.loop(1, 10)
    parts = [one.snapshot().on_host(f"host {n}") for n, one in enumerate(ranks.all)]
    assert ps.report(ps.Snapshot.merged(parts)).problems == ()
