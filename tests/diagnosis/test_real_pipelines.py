"""A few real queues, with margins wide enough for a busy machine."""

import asyncio
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipestats as ps


def stages(agg):
    slow = ps.stage(lambda x: time.sleep(0.03) or x, "slow", aggregator=agg)
    quick = ps.stage(lambda x: x, "quick", aggregator=agg)
    return lambda x: quick(slow(x))


def through_a_queue(agg, work):
    box = queue.Queue(2)
    thread = threading.Thread(
        target=lambda: [*(box.put(work(x)) for x in range(15)), box.put(None)]
    )
    thread.start()
    list(ps.watch(iter(box.get, None), "train", aggregator=agg))
    thread.join()


def through_a_pool(agg, work):
    with ThreadPoolExecutor(2) as pool:
        list(ps.watch(pool.map(work, range(24)), "train", aggregator=agg))


def through_prefetch(agg, work):
    list(ps.prefetch(map(work, range(15)), "train", aggregator=agg))


@pytest.mark.parametrize("pipeline", [through_a_queue, through_a_pool, through_prefetch])
def test_the_stage_behind_a_queue_is_found(agg, pipeline):
    pipeline(agg, stages(agg))
    report = ps.report(agg)
    assert (report.root, report.verdict, report.bottleneck) == ("train", "input-bound", "slow")
    assert {row.tag: row.feeds for row in report.stages} == {
        "train": None,
        "slow": "train",
        "quick": "train",
    }


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel doesn't tell")
def test_workers_on_one_core_are_seen_to_wait_for_it(script):
    done = script("""
        import multiprocessing, os, time
        import pipestats as ps

        @ps.stage("burn")
        def burn(n):
            until = time.thread_time() + 0.01
            while time.thread_time() < until:
                pass
            return n

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with multiprocessing.get_context("fork").Pool(4) as pool:
            list(ps.watch(pool.imap(burn, range(48)), "train"))
        print(*ps.report().advice)
    """)
    assert "waits for a free core" in done.stdout


def test_the_slowest_of_gathered_calls_is_found(agg):
    many = ps.stage(asyncio.sleep, "many", aggregator=agg)
    slow = ps.stage(asyncio.sleep, "slow", aggregator=agg)

    async def batches():
        for _ in range(6):
            yield await asyncio.gather(slow(0.06), *(many(0.005) for _ in range(30)))

    async def main():
        async for _ in ps.watch(batches(), "train", aggregator=agg):
            pass

    asyncio.run(main())
    assert ps.report(agg).bottleneck == "slow"


def test_a_dataloaders_workers_give_the_bottleneck_and_the_origin(agg):
    data = pytest.importorskip("torch.utils.data")
    decode = ps.stage(
        lambda i: {"w": [0.0, float("nan" if i == 13 else 1)]},
        "decode",
        aggregator=agg,
        on_nonfinite="count",
    )
    augment = ps.stage(
        lambda x: time.sleep(0.06) or x, "augment", aggregator=agg, on_nonfinite="count"
    )

    class Images(data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return {"path": f"{index}.png", **augment(decode(index))}

    dataset = ps.watch(Images(), "read", aggregator=agg, key=lambda item: item["path"])
    loader = data.DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork")
    list(ps.watch(loader, "train", aggregator=agg))
    report = ps.report(agg)
    origin = report.nonfinite_origin
    assert report.bottleneck == "augment"
    assert (origin.tag, origin.index, origin.key, origin.path, origin.worker) == (
        "decode",
        13,
        "13.png",
        "w[1]",
        "worker 1",
    )


def test_an_unrelated_busy_thread_is_not_blamed(agg):
    done, poll = threading.Event(), ps.stage(time.sleep, "poll", aggregator=agg)

    def keep_polling():
        while not done.is_set():
            poll(0.003)

    thread = threading.Thread(target=keep_polling)
    thread.start()
    delays = [0.01 + 0.00037 * (n * 7 % 40) for n in range(40)]  # never in step with the poller
    list(ps.watch(map(time.sleep, delays), "read", aggregator=agg))
    done.set(), thread.join()
    assert ps.report(agg).bottleneck == "read"


def test_a_new_pool_for_each_batch(agg):
    work = stages(agg)

    def batches():
        for _ in range(12):
            with ThreadPoolExecutor(2) as pool:
                batch = list(pool.map(work, range(2)))
            yield batch

    list(ps.watch(batches(), "train", aggregator=agg))
    assert ps.report(agg).bottleneck == "slow"


@pytest.mark.parametrize("wrap", [ps.prefetch, lambda x, *a, **k: ps.watch(map(list, x), *a, **k)])
def test_workers_are_found_behind_a_loader_that_is_not_watched(agg, wrap):
    data = pytest.importorskip("torch.utils.data")
    work = stages(agg)

    class Samples(data.Dataset):
        def __getitem__(self, index):
            return work(index)

    dataset = ps.watch(Samples(), "read", aggregator=agg)
    # The pass is long, because starting and ending the workers may take a second on a busy machine.
    loader = data.DataLoader(
        dataset, 2, sampler=range(160), num_workers=2, multiprocessing_context="fork"
    )
    list(wrap(loader, "train", aggregator=agg))
    assert ps.report(agg).bottleneck == "slow"


def test_a_pool_inside_a_bulk_read_feeds_it(agg):
    work = stages(agg)

    class Samples(list):
        def __getitems__(self, indices):
            return list(pool.map(work, indices))

    dataset = ps.watch(Samples(), "read", aggregator=agg)
    with ThreadPoolExecutor(4) as pool:
        list(ps.watch(map(dataset.__getitems__, [[0, 1, 2, 3]] * 12), "train", aggregator=agg))
    report = ps.report(agg)
    assert report.bottleneck == "slow"
    assert report.max_speedup > 3


def test_the_slower_of_two_producers_for_one_queue_is_found(agg):
    box = queue.Queue(2)

    def fill(tag, seconds):
        for element in ps.watch(map(time.sleep, [seconds] * 12), tag, aggregator=agg):
            box.put(element)

    with ThreadPoolExecutor(2) as pool:
        pool.map(fill, ("slow", "quick"), (0.08, 0.001))
        list(ps.watch((box.get() for _ in range(24)), "train", aggregator=agg))
    assert ps.report(agg).bottleneck == "slow"


def test_a_pool_that_writes_what_the_loop_read_does_not_feed_it(agg):
    class Samples(list):
        def __getitem__(self, index):
            time.sleep(0.02)

    dataset = ps.watch(Samples(), "read", aggregator=agg)
    save = ps.stage(lambda: time.sleep(0.024) or 1, "save", aggregator=agg)
    with ThreadPoolExecutor(2) as pool:
        for _ in ps.watch(map(dataset.__getitem__, range(20)), "train", aggregator=agg):
            pool.submit(save)
    assert ps.report(agg).bottleneck == "read"


@pytest.mark.parametrize("name", ["producer", "worker 1", "main"])
def test_a_threads_name_decides_nothing(agg, name):
    handed = queue.Queue(2)
    make = ps.stage(lambda n: time.sleep(0.01) or n, "make", aggregator=agg)

    def produce():
        for n in range(30):
            handed.put(make(n))
            time.sleep(0.003)  # So the thread is not always at work, as a loader's would be.
        handed.put(None)

    thread = threading.Thread(target=produce, name=name)
    thread.start()
    list(ps.watch(iter(handed.get, None), "train", aggregator=agg))
    thread.join()
    report = ps.report(agg)
    assert (report.root, report.bottleneck) == ("train", "make")
    assert report.snapshot["make"].lanes[0].owner.role == "other"
