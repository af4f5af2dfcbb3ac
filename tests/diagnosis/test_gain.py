"""The gain of a fix and of other workers, and the loop's own work, mostly under a fake clock."""

import asyncio
import dataclasses
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipestats as ps
from pipestats.stats import Role
from pipestats.stats.settings import Cores, LoaderSettings
from tests.diagnosis.test_verdict import MS, lane, snapshot_of


def said(report):
    return " ".join(report.advice)


def sleeper(agg, clock, tag, seconds, result=lambda x: x):
    return ps.stage(lambda x: clock.sleep(seconds) or result(x), tag, aggregator=agg)


def shuffle(elements, size):
    buffer, rng = [], random.Random(0)
    for element in elements:
        buffer.append(element)
        if len(buffer) >= size:
            yield buffer.pop(rng.randrange(size))
    yield from buffer


@pytest.mark.parametrize("size", [30, 80, 100])
def test_filling_a_shuffle_buffer_is_no_start_up(agg, clock, size):
    read, augment = sleeper(agg, clock, "read", 0.005), sleeper(agg, clock, "augment", 0.002)
    for _ in range(3):
        samples = map(augment, shuffle(map(read, range(100)), size))
        for _ in ps.watch(samples, "train", aggregator=agg):
            clock.sleep(0.003)
    report = ps.report(agg)
    assert (report.bottleneck, report.max_speedup) == ("read", pytest.approx(2, rel=0.02))
    assert report.wait_fraction == pytest.approx(0.7, abs=0.01)
    assert "tart-up" not in str(report)


def test_a_buffer_that_is_filled_once_for_an_endless_stream_is_start_up(agg, clock):
    samples = shuffle(map(sleeper(agg, clock, "read", 0.001), itertools.count()), 500)
    for _ in itertools.islice(ps.watch(samples, "train", aggregator=agg), 100):
        clock.sleep(0.01)
    assert ps.report(agg).verdict == "consumer-bound"


@pytest.mark.parametrize(("tag", "speedup"), [("other", 3 / 2.2), ("decode", 3 / 1.2)])
def test_the_gain_is_that_of_the_whole_run(agg, clock, tag, speedup):
    for _ in range(2):
        samples = map(sleeper(agg, clock, "decode", 0.004), range(100))
        for _ in ps.watch(samples, "train", aggregator=agg):
            clock.sleep(0.001)
        list(ps.watch(map(sleeper(agg, clock, tag, 0.025), range(20)), "val", aggregator=agg))
        clock.sleep(0.5)
    list(ps.watch(range(1), "end", aggregator=agg))
    report = ps.report(agg, root="train")
    assert (report.bottleneck, report.max_speedup) == ("decode", pytest.approx(speedup, rel=0.01))
    assert "for the whole run (5.0x for this loop)" in said(report)


def test_a_loop_between_anothers_passes_is_not_its_input(agg, clock):
    val, train = sleeper(agg, clock, "val/read", 0.01), sleeper(agg, clock, "train/read", 0.02)
    for epoch in range(3):
        for _ in ps.watch(map(train, range(6 if epoch else 0)), "train", aggregator=agg):
            clock.sleep(0.02)
        list(ps.watch(map(val, range(2)), "val", aggregator=agg))
    assert ps.report(agg, root="val").bottleneck == "val/read"


@pytest.mark.parametrize("order", [1, -1])
def test_the_headline_names_the_slower_of_zipped_streams(agg, clock, order):
    paces = [("quick", 0.001), ("slow", 0.02)][::order]
    streams = [ps.watch(clock.paced(s, range(30)), tag, aggregator=agg) for tag, s in paces]
    for _ in zip(*streams, strict=True):
        clock.sleep(0.004)
    assert ps.report(agg).headline.startswith('the loop over "slow" waits for data 8')


@pytest.mark.parametrize(("read", "verdict"), [(0.001, "consumer-bound"), (0.004, "input-bound")])
def test_a_slow_sink_is_named_first_with_its_gain(agg, clock, read, verdict):
    write = sleeper(agg, clock, "write", 0.009, lambda _: None)
    for n in ps.watch(clock.paced(read, range(50)), "read", aggregator=agg):
        write(n)
        clock.sleep(0.005 - read)
    report = ps.report(agg)
    assert (report.verdict, report.loop_bottleneck) == (verdict, "write")
    assert 'Fixing "write" gains at most 2.8x' in report.advice[0]
    assert ('but "write" takes 6' in report.headline) == (verdict == "input-bound")
    assert "<- loop bottleneck" in str(report)


def test_the_innermost_costly_span_is_the_loops_bottleneck(agg, clock):
    for _ in ps.watch(range(20), "train", aggregator=agg):
        with ps.span("step", agg):
            clock.sleep(0.002)
            with ps.span("backward", agg):
                clock.sleep(0.008)
    assert ps.report(agg).loop_bottleneck == "backward"


def test_a_small_span_is_not_the_loops_bottleneck(agg, clock):
    for _ in ps.watch(range(20), "train", aggregator=agg):
        clock.sleep(0.009)
        with ps.span("log", agg):
            clock.sleep(0.001)
    assert ps.report(agg).loop_bottleneck is None


def test_a_pool_that_the_loops_body_waits_for_is_its_bottleneck(agg):
    download = ps.stage(lambda s: time.sleep(s) or b"x", "download", aggregator=agg)
    with ThreadPoolExecutor(4) as pool:
        for n in ps.watch(range(10), "batches", aggregator=agg):
            list(pool.map(download, [0.02 + 0.03 * (n % 3)] * 4))
    report = ps.report(agg)
    assert report.loop_bottleneck == "download" and report.max_speedup > 2
    assert "A faster input" not in said(report)


@pytest.mark.parametrize(("length", "named"), [("waits", True), ("fixed", False), ("short", False)])
def test_a_pool_is_blamed_only_if_the_steps_follow_it(length, named):
    work = np.random.default_rng(0).uniform(0.006, 0.009, 100)
    steps = {"waits": work + 0.002, "fixed": np.full(100, 0.0095), "short": work * 0.9}[length]
    starts = 1 + np.append(0, np.cumsum(steps)[:-1])
    reads, calls = np.column_stack((starts, starts)), np.column_stack((starts, starts + work))
    train = lane("train", "main", 0.001, gap_ms=9.5, kind="iterator", recent=reads.tobytes())
    save = lane("save", "thread", 7.5, recent=calls.tobytes())
    save = dataclasses.replace(save, first=1.01, owner=save.owner._replace(role="other"))
    assert (ps.report(snapshot_of(train, save)).loop_bottleneck == "save") == named


def loader_run(workers, make_ms, cpu, step_ms, step_cpu=0.0, cores=8, **settings):
    """100 batches from `workers` workers, of which as many as there are shards have work."""
    reading, starved = min(workers, settings.pop("reading", workers)), settings.pop("starved", 0)
    period, sets = max(make_ms / reading, step_ms), settings.pop("sets", 1)

    def thread(cpu_ms):
        return {"thread_ns": int(period * MS), "thread_cpu_ns": int(cpu_ms * MS)}

    wait, each = period - step_ms + 0.001, make_ms / reading
    main = thread(step_ms * step_cpu + 0.001) | {"cpu": 0.001 / wait}
    lanes = [lane("train", "main", wait, gap_ms=step_ms, kind="loader", **main)]
    for n in range(reading):
        busy = thread(each * cpu) | {"cpu": cpu, "consumer": "train", "gap_ms": period - each}
        busy["thread_starved_ns"] = int(period * starved * MS)
        for turn in range(sets):
            whole = lane("train/fetch", f"worker {turn * reading + n}", each, **busy)
            counts = {name: count // sets for name, count in whole.counts.items()}
            lanes.append(dataclasses.replace(whole, counts=counts))
    snapshot = snapshot_of(*lanes)
    root = lanes[0]
    if startup := settings.pop("startup_ms", 0):  # It is paid in each of ten epochs.
        names = "busy_ns", "covered_ns", "self_ns", "startup_ns", "startup_self_ns"
        more = {name: getattr(root, name) + 10 * startup * MS for name in names}
        root = dataclasses.replace(root, passes=10, startup_elements=10, **more)
    given = {"loader_settings": LoaderSettings(workers, **settings)}
    train = dataclasses.replace(snapshot["train"], sections=given, lanes=(root,))
    stages = {**snapshot, "train": train}
    program = ps.StageStats(sections={"cores": Cores(cores)})
    return ps.report(dataclasses.replace(snapshot, _stages=stages, program=program))


@pytest.mark.parametrize(
    ("run", "workers", "speedup"),
    [
        ({"cpu": 0}, 2, 1),
        ({"cpu": 0}, 0, 30 / 70),
        ({"cpu": 0}, 4, 2),
        ({"cpu": 0, "sets": 4}, 4, 2),  # The workers of four epochs have taken turns.
        ({"cpu": 0}, 8, 3020 / 1060),  # One batch is made, and then the steps are the limit.
        ({"cpu": 1, "cores": 2}, 6, 1),
        ({"cpu": 1, "cores": 4}, 6, 2),
        ({"cpu": 1, "cores": 4, "step_cpu": 1}, 6, 30 / 17.5),
        ({"cpu": 0, "iterable": True, "shards": 3}, 6, 1.5),
    ],
)
def test_the_speed_with_other_workers(run, workers, speedup):
    report = loader_run(2, 60, step_ms=10, **run)
    assert report.speedup_with(workers=workers) == pytest.approx(speedup, rel=0.06)


@pytest.mark.parametrize(("apart", "where"), [(3, "2 workers"), (0, "4 workers")])
def test_workers_that_take_turns_count_once(apart, where):
    """Two sets of workers make 50 batches each, one after the other or side by side."""
    lanes = [lane("train", "main", 29, gap_ms=1, kind="loader")]
    for turn, n in itertools.product(range(2), range(2)):
        starts = 1 + apart * turn + 0.06 * np.arange(25)
        for tag, own, begins in (("read", 10, starts), ("augment", 5, starts + 0.04)):
            recent = np.column_stack((begins, begins + own / 250)).tobytes()
            one = lane(tag, f"worker {n}", own, consumer="train", recent=recent)
            owner = one.owner._replace(process=f"{turn} {n}")
            lanes.append(dataclasses.replace(one, owner=owner))
    report = ps.report(snapshot_of(*lanes))
    assert [row.where for row in report.stages] == ["main", where, where]
    if apart:
        assert (report.bottleneck, report.max_speedup) == ("read", pytest.approx(3, rel=0.02))


@pytest.mark.parametrize(("make_ms", "advises_none"), [(1, True), (40, False)])
def test_persistent_workers_are_not_advised_together_with_no_workers(make_ms, advises_none):
    advice = said(loader_run(2, make_ms, 0, 60, startup_ms=300))
    assert "try persistent_workers=True" in advice
    assert ("num_workers=0" in advice) == ("if you keep the workers" in advice) == advises_none


def test_the_advice_gives_the_fewest_workers_that_reach_the_gain():
    assert "try num_workers=6: about 2.8x" in said(loader_run(2, 60, 1, 10))


@pytest.mark.parametrize(
    ("threads", "cores", "is_sure"), [(1, 6, True), (4, 16, True), (4, 6, False)]
)
def test_no_gain_is_promised_from_workers_that_crowd_out_the_steps_threads(threads, cores, is_sure):
    snapshot = loader_run(2, 60, 1, 10, cores=cores, step_cpu=1).snapshot
    (root,) = snapshot["train"].lanes
    counts = {**root.counts, "process_cpu_ns": threads * root.thread_cpu_ns}
    train = dataclasses.replace(
        snapshot["train"], lanes=(dataclasses.replace(root, counts=counts),)
    )
    advice = said(ps.report(dataclasses.replace(snapshot, _stages={**snapshot, "train": train})))
    assert "try num_workers=" in advice
    assert ("as fast" in advice, "may be slower" in advice) == (is_sure, not is_sure)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"cpu": 1, "cores": 2}, "keeps its 2 cores busy"),
        ({"cpu": 1, "cores": 1, "workers": 1}, "keeps its 1 core busy"),
        (
            {"cpu": 0.1, "cores": 128, "starved": 0.22, "workers": 4},
            "leave the job 0.4 of its 128 cores",
        ),
        ({"cpu": 0, "iterable": True, "shards": 2}, "only 2 shards"),
        ({"cpu": 0, "iterable": True, "workers": 4, "reading": 2}, "only 2 shards"),
        ({"cpu": 0, "iterable": True}, "If the stream can be split"),
    ],
)
def test_no_workers_are_advised_that_could_not_help(run, reason):
    advice = said(loader_run(**{"workers": 2, "make_ms": 60, "step_ms": 10, **run}))
    assert reason in advice and "num_workers" not in advice and "add workers" not in advice


def test_workers_that_mostly_sleep_are_not_short_of_cores_for_waking_late():
    assert "won't help" not in said(loader_run(2, 60, 0.03, 10, cores=2, starved=0.3))
    assert "won't help" not in said(loader_run(8, 240, 0.02, 10, cores=2, starved=0.2))


def test_no_advice_promises_more_than_no_input_would_gain(monkeypatch):
    monkeypatch.setattr("pipestats.diagnosis.speed.workers.Loader.best", lambda _: (0, 2.4))
    assert "num_workers=0" not in said(loader_run(2, 10, 0, 10))
    assert "num_workers=0" in said(loader_run(2, 60, 0, 10))


def test_a_samplers_time_is_not_taken_for_the_hand_over():
    snapshot = loader_run(2, 4, 0, 10).snapshot
    train = dataclasses.replace(snapshot["train"].lanes[0], busy_ns=2000 * MS, covered_ns=2000 * MS)
    sampler = lane("train/sampler", "main", 20, kind="sampler", caller="train")
    stages = dict(snapshot_of(train, sampler, *snapshot["train/fetch"].lanes))
    stages["train"] = dataclasses.replace(stages["train"], sections=snapshot["train"].sections)
    report = ps.report(dataclasses.replace(snapshot, _stages=stages))
    assert report.speedup_with(workers=0) == pytest.approx(30 / 34, rel=0.02)


def test_a_long_start_up_does_not_move_the_blame_to_the_queue():
    start = {"passes": 1, "startup_ns": 11_000 * MS, "startup_self_ns": 11_000 * MS}
    train = lane("train", "main", 120, kind="loader", gap_ms=0.1, **start)
    slow = lane("slow", "worker 0", 8, gap_ms=2, consumer="train")
    assert ps.report(snapshot_of(train, slow)).bottleneck == "slow"


def test_what_one_run_cannot_tell_is_not_predicted(agg, clock):
    assert loader_run(2, 60, 0, 10, iterable=True).speedup_with(workers=4) is None
    assert loader_run(2, 60, 0, 10, varied=True).speedup_with(workers=4) is None
    assert loader_run(2, 60, 0, 10, cores=0).speedup_with(workers=4) is None
    list(ps.watch(clock.paced(0.01, range(20)), "plain", aggregator=agg))
    assert ps.report(agg).speedup_with(workers=4) is None


@pytest.mark.parametrize(
    ("workers", "error"), [(-1, ValueError), (2.5, TypeError), ("2", TypeError)]
)
def test_workers_are_a_count(agg, workers, error):
    with pytest.raises(error, match="workers must be"):
        ps.report(agg).speedup_with(workers=workers)


def instrumented(agg, clock, fetch, sample):
    data = pytest.importorskip("torch.utils.data")
    from pipestats.integrations.torch import instrument

    class Samples(data.Dataset):
        def __getitem__(self, index):
            return clock.sleep(fetch) or index

    class Batches:
        def __iter__(self):
            return ([clock.burn(sample) or n, n] for n in range(400))

    for _ in instrument(data.DataLoader(Samples(), batch_sampler=Batches()), "t", aggregator=agg):
        clock.sleep(0.05)
    return ps.report(agg)


def test_a_run_without_workers_predicts_them(agg, clock):
    report = instrumented(agg, clock, fetch=0.1, sample=0)
    assert report.speedup_with(workers=2) == pytest.approx(2.5, rel=0.02)
    assert "try num_workers=4: about 4.8x" in said(report)
    saved = ps.report(ps.Snapshot.from_json(report.snapshot.to_json()))
    assert saved.speedup_with(workers=2) == report.speedup_with(workers=2)


def test_workers_cannot_help_a_slow_sampler(agg, clock):
    report = instrumented(agg, clock, fetch=0.001, sample=0.2)
    assert report.bottleneck == "t/sampler"
    assert report.speedup_with(workers=4) == pytest.approx(1, abs=0.02)
    assert "workers won't help" in said(report) and "wrap" not in said(report)


@pytest.mark.parametrize(("during", "named"), [(True, "validate"), (False, "step")])
def test_a_validation_is_the_loops_own_work_only_within_a_pass(agg, watch, clock, during, named):
    def validate():
        list(watch(clock.paced(0.02, range(10)), "validate"))

    for _ in range(2):
        for step in watch(clock.paced(0.001, range(100)), "train"):
            with ps.span("step", aggregator=agg):
                clock.sleep(0.004)
            if during and step % 25 == 10:
                validate()
        validate()
    report = ps.report(agg)
    assert (report.root, report.loop_bottleneck) == ("train", named)
    assert not during or 'Fixing "validate" gains at most 2.1x' in said(report)


def test_a_lone_loop_has_one_gain_whatever_measuring_took(agg, watch, clock):
    for _ in watch(clock.paced(0.01, range(10)), size=lambda _: clock.burn(0.001) or 1):
        clock.sleep(0.001)
    assert "gains at most" in said(ps.report(agg)) and "this loop)" not in said(ps.report(agg))


@pytest.mark.parametrize("checked", ["read", "parse"])
def test_the_gain_is_that_of_the_program_without_costly_checks(agg, watch, clock, checked):
    def options(tag):
        return {"fields": True, "key": lambda _: clock.burn(0.005)} if tag == checked else {}

    rows = watch(clock.paced(0.009, range(200)), "read", **options("read"))
    for _ in watch(iter(rows), "parse", **options("parse")):
        clock.burn(0.001)
    assert ps.report(agg).max_speedup == pytest.approx(10, rel=0.1)


def test_the_headline_does_not_leave_a_slow_write_that_returns_a_count_to_the_read(agg, clock):
    write = sleeper(agg, clock, "write", 0.01, len)
    for row in ps.watch(clock.paced(0.001, ["row"] * 50), "read", aggregator=agg):
        write(row)
    assert ps.report(agg).headline.endswith('mostly in "write", which runs between its elements')


def test_an_async_loops_body_is_not_taken_for_a_producer(agg, watch, clock):
    async def source():
        for number in range(40):
            clock.sleep(0.005)
            yield number

    async def main():
        async for _ in watch(source()):
            with ps.span("body", aggregator=agg):
                clock.sleep(0.01)
            clock.sleep(1e-6)

    asyncio.run(main())
    report = ps.report(agg)
    assert (report.bottleneck, "meanwhile" in said(report)) == ("s", False)


@pytest.mark.parametrize(("process_cpu", "slow"), [(1.0, "parse"), (0.3, "read"), (3.0, "read")])
def test_threads_that_queue_for_the_gil_are_blamed_by_their_cpu_time(process_cpu, slow):
    """Each thread's `read` lets go of the GIL, and then waits for the seven other threads."""
    span = int(8000 * MS)
    usage = {"thread_ns": span, "thread_cpu_ns": 1, "process_cpu_ns": int(process_cpu * span)}
    lanes = [lane("train", "main", 79, gap_ms=1, kind="iterator", **usage)]
    for n in range(8):
        owner = lanes[0].owner._replace(thread=f"reader {n}", role=Role.OTHER)
        parse = lane("parse", "main", 10, busy_ms=80, cpu=0.9, consumer="train", **usage)
        read = lane("read", "main", 70, cpu=0.01, caller="parse")
        lanes += [dataclasses.replace(one, owner=owner) for one in (parse, read)]
    report = ps.report(snapshot_of(*lanes))
    assert report.bottleneck == slow
    assert ("under the GIL" in said(report)) == (slow == "parse")


@pytest.mark.parametrize(("second_start", "rate"), [(1, 200), (20, 100)])
def test_the_rates_of_loops_add_up_only_if_they_ran_together(second_start, rate):
    one = lane("train", "main", 5, gap_ms=5, kind="iterator")
    other = dataclasses.replace(
        one, owner=one.owner._replace(process="other"), first=second_start, last=second_start + 8
    )
    report = ps.report(snapshot_of(one, other))
    assert report.stages[0].elements_per_second == pytest.approx(rate)


@pytest.mark.parametrize(("slow", "is_named"), [(1, False), (50, True)])
def test_a_workers_first_batch_is_no_slow_element(agg, watch, clock, slow, is_named):
    for _ in watch((clock.sleep(0.5 if n == slow else 0.01) for n in range(100)), "train"):
        pass
    agg._store.add(LoaderSettings(workers=2), "train")
    assert ("Look at that element" in said(ps.report(agg))) == is_named


@pytest.mark.parametrize(("seconds", "is_judged"), [(1e-6, False), (0.05, True)])
def test_a_stall_after_a_brief_start_gives_no_advice_on_speed(
    agg, watch, clock, seconds, is_judged
):
    def reports():
        yield from clock.paced(seconds, [None] * 20)
        clock.sleep(100)
        yield ps.report(agg)

    *_, report = watch(reports(), "train")
    assert report.verdict == "stalled"
    assert ("Until then" in said(report)) == ("prefetch" in said(report)) == is_judged
