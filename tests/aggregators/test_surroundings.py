"""The store under other file systems, platforms and ways of starting a process."""

import errno
import fcntl
import itertools
import os
import pickle
import subprocess
import sys
from unittest import mock

import pytest

import pipestats as ps
from benchmarks import faults
from benchmarks.faults import checked, drain, fork
from pipestats.disk import directory, system
from pipestats.store import file, layout, parse, reader
from tests.aggregators.test_faults import watched
from tests.aggregators.test_workers import hang_after, in_child
from tests.conftest import eventually


def used(agg):
    return sum(map(os.path.getsize, directory.files(agg._store.path)))


def limit_disk(monkeypatch, agg, size):
    monkeypatch.setattr(system, "free_bytes", lambda path: size - used(agg))


def drain_stages(agg, count):
    for tag in range(count):
        drain(ps.watch([b"x"] * 600, f"s{tag}", aggregator=agg))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_on_a_small_disk_rings_are_smaller_and_counts_exact(agg, monkeypatch):
    limit_disk(monkeypatch, agg, 2**20)
    drain_stages(agg, 1)
    for _ in range(2):  # The second child takes over the first one's rings.
        in_child(drain_stages, agg, 20)
    assert [stage.elements for stage in agg.snapshot().values()] == [1800] + [1200] * 19
    assert used(agg) <= 2**18


def test_an_ended_workers_file_is_parsed_again_only_once_it_changes(agg, monkeypatch):
    in_child(drain_stages, agg, 2)
    assert agg.snapshot()["s1"].elements == 600
    with monkeypatch.context() as patch:
        patch.setattr(parse.Parser, "parse", None)
        assert agg.snapshot()["s1"].elements == 600
    assert list(agg._store.snapshot(tags=["s0"])) == ["s0"]
    assert agg.snapshot()["s1"].elements == 600
    in_child(drain_stages, agg, 2)
    assert len(directory.files(agg._store.path)) == 1
    assert agg.snapshot()["s1"].elements == 1200


def test_a_new_worker_takes_over_a_file_that_is_being_parsed(agg, monkeypatch):
    in_child(drain_stages, agg, 1)
    original = parse.Parser.parse

    def start_a_worker_meanwhile(*arguments):
        monkeypatch.undo()
        in_child(drain_stages, agg, 1)
        return original(*arguments)

    monkeypatch.setattr(parse.Parser, "parse", start_a_worker_meanwhile)
    assert agg.snapshot()["s0"].elements == 600
    assert len(directory.files(agg._store.path)) == 1
    assert agg.snapshot()["s0"].elements == 1200


def test_a_file_is_the_same_from_the_disk_and_from_memory(agg):
    """A sink's thread may find this process's file in the directory before the store has it."""
    drain_stages(agg, 1)
    complaints = []
    files = reader.Reader(lambda *complaint: complaints.append(complaint))
    (from_disk,) = files.read(agg._store.path)
    (from_memory,) = files.read(agg._store.path, agg._store.file())
    assert not complaints and from_memory.data == from_disk.data


@pytest.mark.parametrize(
    ("spares", "copying_pauses", "pauses", "files"),
    [(0, 3, 3, 1), (0, 10**6, 50, 2), (1, 10**6, 0, 2)],
    ids=["a quick reader", "a suspended reader", "another file is free"],
)
def test_a_new_worker_waits_briefly_for_a_file_that_is_being_copied(
    agg, spares, copying_pauses, pauses, files
):
    def work(expected_pauses, reader=None):
        paused = []

        def pause(seconds):
            paused.append(seconds)
            if len(paused) == copying_pauses:
                system.unlock(reader)

        with mock.patch("pipestats.store.file.sleep", pause):
            drain_stages(agg, 1)
        assert len(paused) == expected_pauses and sum(paused) < 0.101

    def work_beside_others():
        work(0)
        for _ in range(spares):
            in_child(work, 0)  # A living worker's file is never waited for.

    in_child(work_beside_others)
    with system.opened(min(directory.files(agg._store.path))) as (reader, alive):
        assert not alive
        in_child(work, pauses, reader)
    assert len(directory.files(agg._store.path)) == files
    assert agg.snapshot()["s0"].elements == 600 * (2 + spares)


def test_half_of_the_disk_is_left_even_if_the_store_needs_it(agg, monkeypatch):
    limit_disk(monkeypatch, agg, 2**17)
    with pytest.warns(ps.PipestatsWarning, match="kept for the program's files"):
        drain_stages(agg, 30)
    assert [stage.elements for stage in agg.snapshot().values()] == [600] * 30
    assert used(agg) == 2**16


def test_a_crowd_of_threads_gets_tiny_rings(monkeypatch, clock):
    """On a real clock the file's size would also depend on how widely the latencies spread."""
    monkeypatch.setattr(file, "_MOST_RINGS", {layout.SMALL_RING: 2, layout.LARGE_RING: 1})
    agg = faults.crowded_threads(40, 70, stages=2)
    assert used(agg) < 80 * 4096 + 2**19
    before = agg.snapshot()
    assert len(before["s1"].lanes) == 40
    assert before["s1"].latency_seconds.check().count == 2800
    assert min(len(lane.timeline) for lane in before.lanes) == layout.TINY_RING
    ps.stage(bytes, "s1", aggregator=agg)()
    assert (agg.snapshot() - before)["s1"].elements == 1


@pytest.mark.parametrize("count", [300, 70_000])
def test_totals_keep_every_bucket(agg, count):
    sizes = [0, 2**40, *range(100)] + [7] * count
    drain(ps.watch(sizes, "x", aggregator=agg, size=lambda size: size))
    stage = agg.snapshot()["x"]
    assert stage.size_bytes.counts == ps.Histogram.of(sizes).counts
    assert len(stage.lanes[0].timeline) == 256


def test_on_nfs_a_live_worker_is_alive_and_a_dead_ones_file_is_reused(agg, monkeypatch):
    def flock(number, operation, real=fcntl.flock):
        writable = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        if operation & fcntl.LOCK_EX and not writable:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real(number, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    child = fork.Process(target=hang_after, args=(0, agg), daemon=True)
    child.start()
    try:
        (call,) = eventually(lambda: agg.snapshot().in_flight)
        assert not call.dead
    finally:
        child.kill(), child.join()
    in_child(lambda: drain(watched(agg)))
    assert (checked(agg), len(directory.files(agg._store.path))) == (1000, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="a worker's stack needs /proc")
def test_a_worker_has_a_stack_without_memfd_create(agg, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    child = fork.Process(target=hang_after, args=(0, agg), daemon=True)
    child.start()
    try:
        (call,) = eventually(lambda: agg.snapshot().in_flight)
        eventually(lambda: "hang_after" in (agg._store.stack_dump(call) or ""))
    finally:
        child.kill(), child.join()


LIKE_WINDOWS = """
    import atexit, glob, os, sys, types
    atexit.register(lambda: print(ps.snapshot()["x"].elements))
    import pipestats as ps
    from pipestats.disk import system

    def unless_open(function):
        def refusing(path, *rest):
            is_open = path in map(os.path.realpath, glob.glob("/proc/self/fd/*"))
            if is_open and rest in ((), (path,)):
                raise PermissionError(13, "another process is using the file")
            function(path, *rest)
        return refusing

    system.sys = types.SimpleNamespace(platform="win32")
    os.unlink, os.rename = unless_open(os.unlink), unless_open(os.rename)
    data = iter(ps.watch(range(900), "x"))
    for _ in range(600):
        next(data)
    if sys.argv[1:]:
        held = open(ps.default_aggregator()._store.file().path, "rb")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the imitation needs /proc")
def test_a_store_is_removed_where_open_files_cannot_be(script, tmp_path):
    script(LIKE_WINDOWS, "with a reader that holds the file")
    assert list((tmp_path / "tmp").iterdir())
    done = script(LIKE_WINDOWS)
    assert (done.stdout, done.stderr) == ("600\n", "")
    assert not list((tmp_path / "tmp").iterdir())


def test_a_coarse_cpu_clock_gives_no_cpu_share(script):
    script("""
        import time
        time.thread_time = lambda fine=time.thread_time: fine() // 0.015625 * 0.015625
        import pipestats as ps

        list(ps.watch((sum(range(9999)) for _ in range(50)), "x"))
        assert not ps.snapshot()["x"].lanes[0].samples
    """)


IMPORTED_AGAIN = """
    import multiprocessing, os, pipestats as ps

    first, second = [ps.InMemoryAggregator() for _ in range(2)]
    step = ps.stage(abs, "step", aggregator=[second, ps.default_aggregator()])
    for n in range(50):
        step(n)

    def work(n):
        private = ps.InMemoryAggregator()
        ps.stage(abs, "private", aggregator=private)(step(n))
        return private.snapshot()["private"].elements

    if __name__ == "__main__":
        os.environ["TMPDIR"] = os.path.abspath("scratch")
        os.makedirs("scratch")
        for method in ("fork", "spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.map(work, range(10)) == [1] * 10
                pool.close(), pool.join()
        print(len(first.snapshot()), *(ps.snapshot(a)["step"].elements for a in (second, None)))
"""


def test_workers_find_a_modules_aggregators_after_tmpdir_changed(script, tmp_path):
    done = script(IMPORTED_AGAIN)
    assert (done.stdout, done.stderr) == ("0 80 80\n", "")
    assert not list(tmp_path.glob("*/pipestats-*"))


def test_an_aggregator_that_only_a_workers_import_makes_is_reported(script, tmp_path):
    done = script("""
        import multiprocessing, pipestats as ps

        def work():
            list(ps.watch([1], "x", aggregator=stats))

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start(), child.join()
        stats = ps.InMemoryAggregator()
    """)
    assert done.stderr.count("Make the aggregator before the worker") == 1
    assert not list(tmp_path.glob("*/pipestats-*"))


LOADER = """
import pickle, pipestats as ps
list(pickle.load(open("data.pickle", "rb")))
print([stage.elements for _ in range(2) for stage in ps.snapshot().values()])
"""


def test_a_wrapper_from_a_killed_program_counts_in_the_one_that_loads_it(script):
    saver = """
        import os, pathlib, pickle, pipestats as ps
        pathlib.Path("data.pickle").write_bytes(pickle.dumps(ps.watch(range(7), "x")))
        os.kill(os.getpid(), 9)
    """
    script(saver, check=False)
    done = script(LOADER)
    assert (done.stdout, done.stderr.count("after its program ended")) == ("[7, 7]\n", 1)


def test_a_program_is_told_that_a_wrapper_counts_in_its_running_saver(agg, tmp_path):
    (tmp_path / "data.pickle").write_bytes(pickle.dumps(watched(agg)))
    done = subprocess.run(
        [sys.executable, "-c", LOADER], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr.count("program that pickled them")) == ("[]\n", 1)
    assert checked(agg) == 1000


def test_a_small_block_makes_a_large_file_grow_by_half_at_most(agg):
    own, sizes = agg._store.file(), set()
    for number in range(500):
        own.block(("cell", number), 8192)
        sizes.add(used(agg))
    large = sorted(size for size in sizes if size >= 2**18)
    assert 3 < len(large) < 12  # Each step takes a descriptor.
    assert all(after <= 1.5 * before for before, after in itertools.pairwise(large))
