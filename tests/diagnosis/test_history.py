"""The history of a whole run, and the slowdown that is found in it."""

import multiprocessing
import os
import re
import signal

import pytest

import pipestats as ps
from benchmarks import slowdowns
from pipestats.clock import EPOCH
from pipestats.stats.history import MOST_BINS, Epochs, Event, Events, History

QUICK = {
    name for name, case in (slowdowns.PLANTED | slowdowns.HEALTHY).items() if case.steps < 2000
}


@pytest.mark.parametrize("name", sorted(QUICK))
def test_a_planted_slowdown_is_named_and_a_healthy_run_has_none(name):
    case = (slowdowns.PLANTED | slowdowns.HEALTHY)[name]
    assert slowdowns.is_right(case, name in slowdowns.PLANTED, seed=0)


def test_the_message_says_when_and_whose_time_rose():
    case = slowdowns.Case(write=slowdowns.between(0.5, 0.6, 37), noise=0, epochs=3)
    (problem,) = slowdowns.simulate(case, 0)[0].problems
    assert re.match(
        r'The rate of "train" fell from 50\.\d to 5\.00 elements/s at ', problem.message
    )
    assert "in epoch 2), and recovered after 2" in problem.message
    assert 'The time in "write", in the loop\'s body, rose from ' in problem.message
    times = re.findall(r"([\d.]+) ms", problem.message)
    assert [*map(float, times)] == pytest.approx([5, 185], rel=0.02)


@pytest.mark.parametrize("seconds", [1e-6, 0.01, 100])
def test_a_history_is_bounded_and_holds_every_element(agg, watch, stats, clock, seconds):
    for _ in range(100):
        for _ in watch(clock.paced(seconds, [b"abc"] * 101), rows=lambda _: 2):
            clock.sleep(3 * seconds)
    history, epochs = stats().section(History), stats().section(Epochs)
    assert len(history.table) <= MOST_BINS
    expected = [10100, 20200, 10100, 30300, 1e4 * seconds, 1e4 * seconds, 3e4 * seconds]
    assert history.table.sum(axis=0) == pytest.approx(expected, rel=1e-3)
    assert epochs.column("elements").tolist() == [404] * 25
    assert epochs.column("startup") == pytest.approx(4 * seconds, rel=1e-3)
    saved = ps.Snapshot.from_json(agg.snapshot().to_json())["s"]
    assert (saved.section(History), saved.section(Epochs)) == (history, epochs)


def test_histories_of_other_spans_merge_in_their_places(clock):
    parts = []
    for count, seconds in ((1000, 1.0), (500, 0.01), (300, 0.1)):
        agg = ps.InMemoryAggregator()
        list(ps.watch(clock.paced(seconds, range(count)), "s", aggregator=agg))
        parts.append(agg.snapshot().on_host("a", len(parts)))
        clock.sleep(100)
    whole = ps.Snapshot.merged(parts)["s"].section(History)
    bounds = [EPOCH + at for at in (900, 2050, 2150, 2300)]
    counts = [whole.between("elements", *bounds[n : n + 2]) for n in range(3)]
    assert counts == pytest.approx([1000, 500, 300])


def test_a_stage_that_slows_on_one_rank_is_named_although_the_others_only_wait(clock):
    parts = []
    for rank in range(8):
        agg, clock.time = ps.InMemoryAggregator(), 1000.0
        waits = [0.01] * 300 + [0.09 if rank == 5 else 0.01] * 100
        read = ps.stage(clock.sleep, "read", aggregator=agg)
        for step, _ in enumerate(ps.watch(map(read, waits), "train", aggregator=agg)):
            clock.sleep(0.09 if step >= 300 and rank != 5 else 0.01)
        parts.append(agg.snapshot().on_host("a", rank))
    assert [(p.kind, p.tag) for p in ps.report(ps.Snapshot.merged(parts)).problems] == [
        ("slowdown", "read")
    ]


def test_a_killed_worker_leaves_its_history(agg, watch, stats, clock):
    def work():
        for number in watch(clock.paced(0.01, range(1000))):
            clock.sleep(0.05 if number > 600 else 0)
            if number == 899:
                os.kill(os.getpid(), signal.SIGKILL)

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    history = stats().section(History)
    assert history.column("elements").sum() == 900
    assert history.column("gap").sum() == pytest.approx(298 * 0.05)


def test_many_events_are_joined_and_keep_their_count():
    times = [*range(500), 10_000]
    events = Events.merged([Events((Event(time, "Watchdog", "stall"),)) for time in times]).items
    assert (len(events), sum(one.times for one in events)) == (64, 501)
    assert (events[0].time, events[-1].time) == (0, 10_000)


def test_the_page_has_the_charts_the_events_and_the_epochs(agg, watch, clock):
    monitor = ps.ThroughputMonitor(every_n_steps=50, max_slowdown=2, action=lambda error: None)
    with ps.Run([monitor], agg) as run:
        for epoch in run.epochs(3):
            list(run.steps(watch(clock.paced(0.05 if epoch == 2 else 0.01, range(200)))))
    report = ps.report(agg)
    first = report.snapshot.program.section(Events).items[0]
    assert first == (pytest.approx(EPOCH + 1006.55, abs=0.01), "ThroughputMonitor", "slow", 1)
    page = report._repr_html_()
    assert all(part in page for part in ("<h2>History", 'class="ps-fall"', "<td>slow</td>"))
    assert page.split("<h2>Epochs")[1].split("<h2>")[0].count("<td>100/s</td>") == 2


def slowed(agg, watch, clock, usual, slow, steps=300):
    """Each pair is a read's seconds on a core, and its seconds without one."""

    def source():
        for cpu, starved in [usual] * 400 + [slow] * steps:
            clock.burn(cpu)
            clock.starve(starved)
            yield b"x"

    list(watch(source()))
    (problem,) = ps.report(agg).problems
    return problem.tag, problem.message


def test_a_wait_for_a_core_is_not_blamed_on_a_stage(agg, watch, clock):
    tag, message = slowed(agg, watch, clock, (0.01, 0), (0.01, 0.03))
    assert tag is None
    assert re.search(r"The cause is a wait for a free core, of (2[89]|30)\.\d ms more", message)


@pytest.mark.parametrize("steps", [60, 75, 90, 300])
def test_a_machine_that_gets_busier_still_is_the_cause_too(agg, watch, clock, steps):
    tag, message = slowed(agg, watch, clock, (0.003, 0.004), (0.003, 0.05), steps)
    assert (tag, "The cause is a wait for a free core" in message) == (None, True)


def test_more_work_on_cores_that_were_always_short_is_the_stages(agg, watch, clock):
    tag, message = slowed(agg, watch, clock, (0.003, 0.009), (0.012, 0.036))
    assert (tag, "core" in message) == ("s", False)


def test_more_work_that_makes_cores_short_is_the_stages_and_both_are_told(agg, watch, clock):
    tag, message = slowed(agg, watch, clock, (0.01, 0), (0.03, 0.06))
    assert (tag, "The wait for a free core grew too" in message) == ("s", True)


def test_a_fall_with_a_new_epoch_has_that_epoch_and_the_slow_steps_time(agg, watch, clock):
    write = ps.stage(clock.sleep, "write", aggregator=agg)
    for count, seconds in ((203, 0.005), (30, 0.06)):
        for _ in watch(range(count)):
            write(seconds)
    (problem,) = ps.report(agg).problems
    assert "in epoch 2)" in problem.message
    assert float(re.findall(r"([\d.]+) ms", problem.message)[1]) == pytest.approx(60, rel=0.05)
