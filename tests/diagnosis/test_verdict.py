"""Verdicts on pipelines under a fake clock, and on constructed snapshots of workers."""

import itertools
import json
import math
import threading

import numpy as np
import pyarrow as pa
import pytest

import pipestats as ps
from pipestats.stats import Lane, Role, RunStats, Worker

MS = 10**6


def chain(agg, clock, read, parse, step, count=50):
    source = ps.watch(clock.paced(read, range(count)), "read", aggregator=agg)
    work = ps.stage(lambda x: clock.burn(parse) or x, "parse", aggregator=agg)
    for _ in ps.watch(map(work, source), "train", aggregator=agg):
        clock.sleep(step)


def test_an_input_bound_chain(agg, clock):
    chain(agg, clock, read=0.001, parse=0.006, step=0.003)
    report = ps.report(agg)
    assert (report.root, report.verdict, report.bottleneck) == ("train", "input-bound", "parse")
    assert (report.wait_fraction, report.max_speedup) == pytest.approx((0.7, 2.5), rel=0.02)
    assert str(report).splitlines() == [
        'INPUT-BOUND: the loop over "train" waits for data 70% of the time',
        'Fixing "parse" gains at most 2.5x; then the loop\'s own work is the limit.',
        '"parse" is CPU-bound in main (100% CPU): move it to worker processes, or make it',
        "  cheaper.",
        "",
        "stage    where  in  out    rate  self/elem   cpu  share",
        "train    main   50   50  99.4/s        0 s           0%",
        "  read   main        50  99.4/s    1.00 ms    0%    14%",
        "  parse  main        50  99.4/s    6.00 ms  100%    86%  <- bottleneck",
    ]
    assert json.loads(report.to_json())["bottleneck"] == "parse"
    assert ps.report(ps.Snapshot.from_json(report.snapshot.to_json())) == report


def test_a_loops_body_has_the_loops_rate(agg, clock):
    for _ in ps.watch(clock.paced(0.001, range(10)), "read", aggregator=agg):
        with ps.span("step", aggregator=agg):
            clock.sleep(0.001)
        clock.sleep(0.008)
    read, step = ps.report(agg).stages
    assert read.elements_per_second == step.elements_per_second


def test_a_loop_that_hardly_waits_blames_nothing(agg, clock):
    chain(agg, clock, read=0.0001, parse=0.0002, step=0.0097)
    report = ps.report(agg)
    assert (report.verdict, report.bottleneck) == ("consumer-bound", None)
    assert report.wait_fraction == pytest.approx(0.03, abs=0.001)
    assert all(row.share is None for row in report.stages)


def test_a_window_has_its_own_verdict(agg, clock):
    chain(agg, clock, read=0.001, parse=0.05, step=0.001)
    early = agg.snapshot()
    chain(agg, clock, read=0.01, parse=0.001, step=0.001)
    assert ps.report(agg).bottleneck == "parse"
    assert ps.report(agg.snapshot() - early).bottleneck == "read"
    assert "mostly waits" in str(ps.report(agg.snapshot() - early))


def test_start_up_and_the_time_between_epochs_are_no_steps(agg, clock):
    class Loader:
        def __iter__(self):
            clock.sleep(1.5)
            return clock.paced(0.001, range(100))

    loader = ps.watch(Loader(), "train", aggregator=agg)
    for _ in range(3):
        for _ in loader:
            clock.sleep(0.049)
        clock.sleep(1000)
    report = ps.report(agg)
    assert (report.verdict, report.wait_fraction) == (
        "consumer-bound",
        pytest.approx(0.02, abs=0.001),
    )
    assert "start-up 1.50 s each epoch" in str(report).replace("\n ", "")
    assert "Start-up is paid each epoch" in str(report)


@pytest.mark.parametrize(("opening", "said"), [(0.0, ""), (0.06, "takes 50% of the time")])
def test_a_short_passs_first_element_is_no_start_up_to_remove(agg, clock, opening, said):
    def chunks():
        clock.sleep(opening)
        yield from clock.paced(0.01, range(3))

    for _ in range(20):
        for _ in ps.watch(chunks(), "read", aggregator=agg):
            clock.sleep(0.01)
    advice = [line for line in ps.report(agg).advice if line.startswith("Start-up")]
    assert [said in line for line in advice] == [True] * bool(said)


def test_an_eager_source_is_blamed(agg, clock):
    class Eager:
        def __iter__(self):
            clock.sleep(9)
            return iter(range(100))

    for _ in ps.watch(Eager(), "load", aggregator=agg):
        clock.sleep(0.01)
    report = ps.report(agg)
    assert (report.verdict, report.bottleneck) == ("input-bound", "load")
    assert report.max_speedup == pytest.approx(10, rel=0.01)


def test_a_bare_zip_is_input_but_a_nested_eval_is_not(agg, clock):
    images = ps.watch(clock.paced(0.001, range(40)), "images", aggregator=agg)
    labels = ps.watch(clock.paced(0.008, range(40)), "labels", aggregator=agg)
    for number, _ in zip(images, labels, strict=True):
        clock.sleep(0.001)
        if number == 20:
            list(ps.watch(clock.paced(0.001, range(30)), "val", aggregator=agg))
    report = ps.report(agg)
    assert report.bottleneck == "labels"
    assert report.wait_fraction == pytest.approx(0.351 / 0.421, abs=0.02)


def test_a_span_around_the_loop_is_not_its_root(agg, clock):
    with ps.span("epoch", agg):
        for _ in ps.watch(clock.paced(0.001, range(20)), "train", aggregator=agg):
            with ps.span("forward", agg):
                clock.sleep(0.02)
    report = ps.report(agg)
    assert (report.root, report.verdict) == ("train", "consumer-bound")
    assert '"forward" takes 100%' in str(report)


def test_a_filters_kept_and_dropped_counts(agg):
    numbers = ps.watch(range(101), "range", aggregator=agg)
    keep = ps.stage(lambda n: n % 3 == 0, "test", aggregator=agg)
    list(ps.watch(filter(keep, numbers), "filter", aggregator=agg))
    row = ps.report(agg).stages[0]
    assert (row.tag, row.elements, row.elements_in - row.elements) == ("filter", 34, 67)


def test_without_evidence_the_verdict_is_unknown(agg):
    assert ps.report(agg).verdict == "unknown"
    next(iter(ps.watch(range(5), "x", aggregator=agg)))
    ps.watch(range(5), "unused", aggregator=agg)
    report = ps.report(agg)
    assert (report.verdict, report.bottleneck, report.wait_fraction) == ("unknown", None, None)
    assert '"unused" saw nothing' in str(report)


def lane(tag, worker, own_ms, *, busy_ms=None, gap_ms=0, kind="call", cpu=0.0, **others):
    """100 elements in steady state."""
    own, busy = int(100 * own_ms * MS), int(100 * (busy_ms or own_ms) * MS)
    times = {"busy_ns": busy, "covered_ns": busy, "self_ns": own, "gap_ns": int(100 * gap_ms * MS)}
    sampled = {"samples": 100, "sampled_ns": own, "cpu_ns": int(cpu * own)}
    return Lane(
        tag,
        Worker(process=worker, thread="main", role=Role.MAIN if worker == "main" else Role.LOADER),
        worker,
        kind,
        first=1,
        last=9,
        elements=100,
        **times,
        **sampled,
        **others,
    )


def snapshot_of(*lanes):
    stages = {}
    for one in lanes:
        latency = ps.Histogram.of([one.busy_ns // 100] * 100, 10**9)
        stages[one.tag] = stages.get(one.tag, ps.StageStats()) + ps.StageStats(
            latency_seconds=latency, lanes=(one,)
        )
    return ps.Snapshot(stages, 1, 9, run=RunStats("train"))


def worker(name, decode, augment, idle):
    return (
        lane(
            "read",
            name,
            0.01,
            busy_ms=decode + augment + 0.01,
            gap_ms=idle,
            kind="item",
            consumer="train",
        ),
        lane("decode", name, decode, caller="read"),
        lane("augment", name, augment, caller="read", cpu=0.98),
    )


def test_the_largest_self_time_behind_saturated_workers_is_blamed():
    train = lane("train", "main", 8, gap_ms=2, kind="loader")
    report = ps.report(
        snapshot_of(train, *worker("worker 0", 3, 7, 0), *worker("worker 1", 3, 7, 0))
    )
    assert (report.bottleneck, report.straggler) == ("augment", None)
    assert report.max_speedup == pytest.approx(
        10 / 3, rel=0.02
    )  # not the 5x that the wait suggests
    assert 'then "decode" is the limit' in str(report)
    assert "CPU-bound in 2 workers" in str(report)


@pytest.mark.parametrize("kept", [32, 100])
def test_a_worker_in_step_with_the_loop_is_blamed_however_short_its_timeline(kept):
    times = 1 + 0.02 * np.arange(100)[:, None] + [0, 0.005]
    train = lane("train", "main", 5, gap_ms=15, kind="loader", recent=times.tobytes())
    recent = times[-kept:].tobytes()
    decode = lane("decode", "worker 0", 5, gap_ms=15, consumer="train", recent=recent)
    shares = {row.tag: row.share for row in ps.report(snapshot_of(train, decode)).stages}
    assert shares["decode"] == pytest.approx(1)


def test_idle_workers_behind_a_waiting_loop_point_to_unwrapped_code():
    train = lane("train", "main", 8, gap_ms=2, kind="loader")
    report = ps.report(snapshot_of(train, *worker("worker 0", 0.5, 1.5, 8)))
    assert report.bottleneck == "train"
    assert "collate_fn" in str(report)


def test_a_collate_fn_that_is_a_stage_is_not_said_to_be_unwrapped():
    train = lane("train", "main", 8, gap_ms=2, kind="loader")
    collate = lane("train/collate", "worker 0", 2, gap_ms=8, consumer="train")
    advice = " ".join(ps.report(snapshot_of(train, collate)).advice)
    assert "The rest is the hand-over" in advice and "collate_fn" not in advice


def test_a_loader_that_computes_beside_its_workers_is_unpacking_their_batches():
    train = lane("train", "main", 8, gap_ms=2, kind="loader", cpu=0.9)
    report = ps.report(snapshot_of(train, *worker("worker 0", 0.5, 1.5, 8)))
    assert report.bottleneck == "train"
    assert "taking batches over" in report.advice[1]
    assert "collate_fn" not in str(report)


def test_a_stage_that_waits_for_a_core_is_not_told_to_add_workers(agg, clock):
    work = ps.stage(lambda x: clock.burn(0.002) or clock.starve(0.006), "decode", aggregator=agg)
    for _ in ps.watch(map(work, range(50)), "train", aggregator=agg):
        clock.sleep(0.001)
    advice = " ".join(ps.report(agg).advice)
    assert "waits for a free core 75% of its time" in advice
    assert "add workers" not in advice


def crowd(wait_ms, step_ms, starved):
    """Eight busy workers. Each thread computes a fifth of the time that it doesn't wait."""

    def thread(whole_ms, ready_ms):
        times = whole_ms, ready_ms / 5, ready_ms * starved
        names = "thread_ns", "thread_cpu_ns", "thread_starved_ns"
        return {name: int(100 * ms * MS) for name, ms in zip(names, times, strict=True)}

    period = wait_ms + step_ms
    train = lane("train", "main", wait_ms, gap_ms=step_ms, kind="loader", **thread(period, step_ms))
    workers = (
        lane("decode", f"worker {n}", period, cpu=0.2, consumer="train", **thread(period, period))
        for n in range(8)
    )
    return ps.report(snapshot_of(train, *workers))


@pytest.mark.parametrize(("starved", "speedup"), [(0, 1.5), (0.8, 7.5)])
def test_the_gain_allows_for_the_cores_that_a_fix_frees(starved, speedup):
    report = crowd(10, 20, starved)
    assert report.bottleneck == "decode"
    assert report.max_speedup == pytest.approx(speedup, rel=0.02)


@pytest.mark.parametrize(("starved", "speedup"), [(0, 1.1), (0.8, 5.5)])
def test_a_loop_that_workers_starve_is_told_so(starved, speedup):
    report = crowd(2, 20, starved)
    assert (report.verdict, report.bottleneck) == ("consumer-bound", None)
    assert report.max_speedup == pytest.approx(speedup, rel=0.02)
    assert ('cores that "decode" takes' in " ".join(report.advice)) == bool(starved)


def test_a_straggling_worker_is_named():
    train = lane("train", "main", 8, gap_ms=2, kind="loader")
    report = ps.report(
        snapshot_of(train, *worker("worker 0", 1, 2, 7), *worker("worker 1", 8, 2, 0))
    )
    assert (report.bottleneck, report.straggler) == ("decode", "worker 1")


def test_a_straggling_host_is_named():
    hosts = [
        snapshot_of(lane("train", "main", wait, gap_ms=10 - wait, kind="loader")).on_host(
            f"rank {rank}"
        )
        for rank, wait in enumerate([0.2, 7, 0.3])
    ]
    report = ps.report(ps.Snapshot.merged(hosts))
    assert (report.verdict, report.straggler) == ("input-bound", "rank 1")


@pytest.mark.parametrize(("ranks", "rest"), [(2, "rank 0 10%"), (10, "2 more, rank 0 10%")])
def test_no_rank_is_lost(ranks, rest):
    lanes = [[lane("train", "main", 1 + n, gap_ms=9 - n, kind="loader")] for n in range(ranks)]
    lanes[0].append(lane("save", "main", 1))
    whole = ps.Snapshot.merged([snapshot_of(*one).on_host("a", n) for n, one in enumerate(lanes)])
    report = ps.report(whole)
    (waits,) = [one for one in report.advice if f"follow rank {ranks - 1}," in one]
    assert waits.endswith(f"{rest} ({whole['train'].elements // ranks} elements).")
    assert (report.stages[-1].where, report.stages[-1].elements) == (
        "rank 0/main",
        whole["save"].elements,
    )


def test_workers_alone_ask_for_the_loader_to_be_wrapped():
    report = ps.report(snapshot_of(lane("read", "worker 0", 5, kind="iterator")))
    assert report.verdict == "unknown"
    assert "Wrap the loader" in str(report)


def scanned(agg, iterable, tag):
    return ps.watch(iterable, tag, aggregator=agg, on_nonfinite="count")


def test_the_origin_is_first_in_the_pipeline_not_in_time(agg):
    source = scanned(agg, [1.0, 1.0, math.nan], "source")
    list(scanned(agg, (x * math.nan for x in source), "later"))
    origin = ps.report(agg).nonfinite_origin
    assert (origin.tag, origin.index) == ("source", 2)


def test_the_origin_among_functions_applied_in_turn(agg):
    options = {"aggregator": agg, "on_nonfinite": "count"}
    second = ps.stage(lambda x: math.nan, "second", **options)
    first = ps.stage(float, "first", **options)
    [second(first(x)) for x in ("1", "nan")]
    assert ps.report(agg).nonfinite_origin.tag == "first"


def test_nulls_that_became_nan_are_explained(agg):
    batches = scanned(agg, [pa.array([1, None, None])], "arrow")
    list(scanned(agg, (np.asarray(b.to_numpy(zero_copy_only=False)) for b in batches), "numpy"))
    assert '"arrow" before it held 2 nulls' in str(ps.report(agg))


def test_the_trace_has_a_track_for_each_worker_with_nested_slices(agg, clock):
    chain(agg, clock, read=0.001, parse=0.002, step=0.001, count=1000)
    thread = threading.Thread(
        target=list, args=(ps.watch([1], "aside", aggregator=agg),), name="helper"
    )
    thread.start(), thread.join()
    events = json.loads(ps.report(agg).to_trace())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert sorted(tracks.values()) == ["helper", "main"]
    slices = {tag: [e for e in events if e["name"] == tag] for tag in ("train", "parse")}
    assert len(slices["train"]) == len(slices["parse"]) == 256
    for outer, inner in zip(slices["train"], slices["parse"], strict=True):
        assert (outer["dur"], inner["dur"], inner["ts"] - outer["ts"]) == pytest.approx(
            (3000, 2000, 1000), abs=1
        )


@pytest.mark.parametrize("with_run", [False, True])
def test_a_bare_map_is_input_but_a_step_function_is_not(agg, clock, with_run):
    decode = ps.stage(lambda x: clock.sleep(0.007) or x, "decode", aggregator=agg)
    # A Run sees that it comes after the fetch; otherwise only returning no data tells.
    step = ps.stage(
        lambda _: clock.sleep(0.002) or (0.5 if with_run else None), "step", aggregator=agg
    )
    batches = map(decode, ps.watch(clock.paced(0.001, range(100)), "read", aggregator=agg))
    with ps.Run([], agg) as run:
        for batch in run.steps(batches) if with_run else batches:
            step(batch)
    report = ps.report(agg)
    assert report.bottleneck == "decode"
    assert (report.wait_fraction, report.max_speedup) == pytest.approx((0.8, 10 / 3), rel=0.03)


def test_opening_an_inner_stream_is_steady_work(agg, clock):
    def rows():
        clock.sleep(0.08)
        yield from range(2)

    for _ in ps.watch(range(40), "files", aggregator=agg):
        for _ in ps.watch(rows(), "rows", aggregator=agg):
            clock.sleep(0.005)
    report = ps.report(agg)
    assert (report.bottleneck, report.max_speedup) == ("rows", pytest.approx(9, rel=0.03))


def test_a_producer_thread_is_not_taken_for_the_loop(agg, clock):
    source = ps.watch(clock.paced(0.01, range(20)), "read", aggregator=agg)
    thread = threading.Thread(target=list, args=(source,))
    thread.start(), thread.join()
    assert ps.report(agg).verdict == "unknown"
    assert ps.report(agg, root="read").verdict == "input-bound"


def test_a_saturated_thread_is_blamed_before_a_stage_whose_fix_gains_nothing():
    report = ps.report(
        snapshot_of(
            lane("train", "main", 0.01, busy_ms=12.01, gap_ms=6, kind="iterator"),
            lane("queue", "main", 5, kind="prefetch", caller="train"),
            lane("augment", "main", 7, caller="train"),
            lane("decode", "thread", 18, kind="iterator", consumer="queue", cpu=1),
        )
    )
    assert (report.bottleneck, report.max_speedup) == ("decode", pytest.approx(18 / 13, rel=0.01))


@pytest.mark.parametrize("style", ["steps", "step"])
def test_what_a_run_does_between_epochs_or_in_an_eval_is_no_step(agg, clock, style):
    endless = ps.watch(clock.paced(0.008, itertools.count()), "train", aggregator=agg)
    model = ps.stage(lambda: clock.sleep(0.001) or 1.0, "model", aggregator=agg)

    def steps(iterable, mode="train"):
        for element in iterable:
            with run.step(mode):
                yield element

    with ps.Run([], agg) as run:
        loop = run.steps if style == "steps" else steps
        for _ in run.epochs(3):
            for n in loop(itertools.islice(endless, 40)):
                model()
                for _ in loop(range(0 if n % 15 else 3), "eval"):
                    clock.sleep(5)
                model()
            clock.sleep(100)
    report = ps.report(agg)
    assert (report.verdict, report.bottleneck) == ("input-bound", "train")
    assert report.wait_fraction == pytest.approx(0.8, abs=0.001)


def test_a_window_leaves_out_a_rest_before_it(agg, clock):
    endless = ps.watch(clock.paced(0.008, itertools.count()), "train", aggregator=agg)
    for _ in range(2):
        clock.sleep(100)
        before = agg.snapshot()
        for _ in itertools.islice(endless, 50):
            clock.sleep(0.002)
    assert ps.report(snapshot=agg.snapshot() - before).wait_fraction == pytest.approx(0.8, abs=0.01)


def test_a_loader_that_is_started_for_each_element(agg, clock):
    class Loader:
        def __iter__(self):
            return clock.paced(0.006, range(9))

    loader = ps.watch(Loader(), "train", aggregator=agg)
    for _ in range(100):
        next(iter(loader))
        clock.sleep(0.002)
    report = ps.report(agg)
    assert (report.verdict, report.bottleneck) == ("input-bound", "train")
    assert (report.wait_fraction, report.max_speedup) == pytest.approx((0.75, 4), rel=0.02)
    assert "make the iterator once" in " ".join(report.advice)


@pytest.mark.parametrize("batch", [1, 4])
def test_the_origin_may_be_a_stage_that_skips_the_first_samples(agg, clock, batch):
    def stage(tag, function):
        return ps.stage(
            lambda x: clock.sleep(0.001) or function(x), tag, aggregator=agg, on_nonfinite="count"
        )

    jitter = stage("jitter", lambda x: math.nan if x == 21 else x)
    scale = stage("scale", float)
    samples = (
        scale(jitter(n) if n in (1, 4, 5, 8, 11, 12, 16, 21, 22, 24) else n) for n in range(32)
    )
    list(ps.watch(zip(*[samples] * batch, strict=True), "train", aggregator=agg))
    assert ps.report(agg).nonfinite_origin.tag == "jitter"


def test_workers_that_ran_ahead_show_no_rate_beyond_their_own():
    train = lane("train", "main", 4, gap_ms=1, kind="loader")
    report = ps.report(snapshot_of(train, *worker("worker 0", 3, 7, 0)))
    rates = {row.tag: row.elements_per_second for row in report.stages}
    assert (rates["train"], rates["augment"]) == pytest.approx((200, 100), rel=0.01)


def test_a_stage_that_handles_the_element_before_is_not_the_origin(agg, clock):
    options = {"aggregator": agg, "on_nonfinite": "count"}
    parse = ps.stage(
        lambda n: clock.sleep(0.001) or (math.nan if n == 9 else n), "parse", **options
    )
    write = ps.stage(lambda x: clock.sleep(0.001) or x, "write", **options)
    previous = None
    for n in ps.watch(clock.paced(0.001, range(20)), "read", aggregator=agg):
        if previous is not None:
            write(previous)
        previous = parse(n)
    assert ps.report(agg).nonfinite_origin.tag == "parse"


def test_an_epoch_may_end_by_a_break(agg, clock):
    endless = ps.watch(clock.paced(0.008, itertools.count()), "train", aggregator=agg)
    with ps.Run([], agg) as run:
        for _ in run.epochs(3):
            for n in run.steps(endless):
                clock.sleep(0.002)
                if n % 40 == 39:
                    break
            clock.sleep(100)
    assert ps.report(agg).wait_fraction == pytest.approx(0.8, abs=0.001)


@pytest.mark.parametrize(("wait", "share"), [(8, "30.0%"), (0.1, "1.0%")])
def test_the_workers_measuring_counts_as_far_as_the_loop_waits_for_it(wait, share):
    train = lane("train", "main", wait, gap_ms=10 - wait, kind="loader")
    workers = (
        lane("decode", f"worker {n}", 7, gap_ms=3, consumer="train", measuring_ns=300 * MS)
        for n in range(2)
    )
    advice = " ".join(ps.report(snapshot_of(train, *workers)).advice)
    assert f"Measuring cost about 600 ms, and {share} of the loop's time." in advice
    assert ('It cost most in "decode"' in advice) == (wait == 8)
