import multiprocessing
import os
import signal
import threading

import pytest

import pipestats as ps
from benchmarks.faults import drain, fork
from pipestats.disk import system
from pipestats.store import threads
from tests.conftest import eventually

METHODS = ["fork", "spawn", "forkserver"]


def hang_after(count, agg):
    def elements():
        yield from [b"abc"] * count
        threading.Event().wait()

    drain(ps.watch(elements(), "x", aggregator=agg))


def in_child(function, *arguments):
    child = fork.Process(target=function, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("method", METHODS)
def test_workers_count_in_the_parent(agg, method):
    data = ps.watch([b"abc"] * 1000, "x", aggregator=agg)
    drain(data)  # a forked child must not count these again
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map(drain, [data] * 6, chunksize=1) == [1000] * 6
        assert 1 <= agg.snapshot().live_workers <= 2
    snapshot = agg.snapshot()
    assert (snapshot["x"].elements, snapshot["x"].size_bytes.sum) == (7000, 21000)
    assert snapshot.live_workers == 0


@pytest.mark.parametrize("method", METHODS)
def test_the_default_aggregator_needs_no_set_up_and_leaves_no_file(script, tmp_path, method):
    script(f"""
        import multiprocessing, pipestats as ps

        @ps.stage("at import")
        def double(x):
            return 2 * x

        def work(n):
            return sum(map(double, ps.watch(range(n), "in worker")))

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                pool.map(work, [10, 20, 30])
            assert [stage.elements for stage in ps.snapshot().values()] == [60, 60]
    """)
    assert not list((tmp_path / "tmp").glob("pipestats-*"))


@pytest.mark.parametrize("ask", ["assert ps.snapshot()['x'].elements == 5", "pass"])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_may_be_first_to_use_the_default(script, tmp_path, method, ask):
    script(f"""
        import multiprocessing, pipestats as ps

        def work():
            list(ps.watch(range(5), "x"))

        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=work)
            child.start(), child.join()
            {ask}
    """)
    assert not list((tmp_path / "tmp").glob("pipestats-*"))


def test_an_unrelated_program_and_a_late_exit_hook_see_the_right_counts(script):
    done = script("""
        import atexit, multiprocessing, subprocess, sys
        atexit.register(lambda: print(ps.snapshot()["x"].elements))
        import pipestats as ps

        data = ps.watch(range(5), "x")
        child = multiprocessing.get_context("fork").Process(target=list, args=(data,))
        child.start(), child.join()
        subprocess.run([sys.executable, "-c", "import pipestats as p; list(p.watch([1], 'x'))"])
    """)
    assert (done.stdout, done.stderr) == ("5\n", "")


def test_a_killed_workers_counts_stay_and_its_death_is_kept(agg):
    child = fork.Process(target=hang_after, args=(700, agg), daemon=True)
    child.start()
    eventually(lambda: any(call.index == 700 for call in agg.snapshot().in_flight))
    os.kill(child.pid, signal.SIGKILL)
    eventually(lambda: agg.snapshot().in_flight[0].dead)  # a zombie, as yet
    child.join()
    in_child(drain, ps.watch([b"abc"] * 300, "x", aggregator=agg))  # takes the file over
    snapshot = agg.snapshot()
    assert (snapshot["x"].elements, snapshot["x"].size_bytes.sum) == (1000, 3000)
    assert [(call.tag, call.index, call.dead) for call in snapshot.in_flight] == [("x", 700, True)]


@pytest.mark.parametrize("before", [0, 1000], ids=["general path", "hot path"])
def test_a_child_forked_inside_a_stage_leaves_its_parents_lane_alone(script, before):
    script(f"""
        import os, pipestats as ps

        def elements():
            yield from [b"a"] * {before}
            global child
            child = os.fork()
            if child:
                os.waitpid(child, 0)
            yield from [b"a"] * 5

        list(ps.watch(elements(), "x"))
        if not child:
            os._exit(0)
        snapshot = ps.snapshot()
        (parent,) = [lane for lane in snapshot["x"].lanes if lane.worker == "main"]
        assert parent.elements == {before} + 5 and not snapshot.in_flight
    """)


def test_workers_warn_once_between_them(script):
    done = script("""
        import multiprocessing, pipestats as ps

        data = ps.watch([object()], "x")
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(target=list, args=(data,))
            child.start(), child.join()
        assert ps.snapshot()["x"].unsized == 3
    """)
    assert done.stderr.count("counts as unsized") == 1


def test_a_dropped_aggregator_takes_its_files_along():
    agg = ps.InMemoryAggregator()
    drain(ps.watch(range(1000), "x", aggregator=agg))
    path = agg._store.path
    assert os.stat(path).st_mode & 0o777 == 0o700
    del agg
    assert not os.path.exists(path)


def test_workers_agree_on_which_groups_to_keep(agg):
    for numbers in (range(150), range(149, -1, -1), range(150)):
        in_child(drain, ps.watch(numbers, "x", aggregator=agg, by=str))
    groups = agg.snapshot()["x"].groups
    assert groups.pop("other").elements == 150
    assert {name: group.elements for name, group in groups.items()} == {
        str(n): 3 for n in range(100)
    }


def test_finding_the_store_needs_no_openssl_whose_locks_a_fork_may_inherit(script):
    script("""
        import sys
        import numpy
        sys.modules["_hashlib"] = sys.modules["hashlib"] = sys.modules["hmac"] = None
        import pipestats as ps

        list(ps.watch([1], "x"))
        assert ps.snapshot()["x"].elements == 1
    """)


@pytest.mark.parametrize("earlier", ["batch", "other"])
def test_threads_that_follow_each_other_are_one_worker_after_a_crowd(agg, monkeypatch, earlier):
    monkeypatch.setattr(threads, "_free", [threads.ThreadState(earlier) for _ in range(40)])
    work = ps.stage(bytes, "work", aggregator=agg)
    for _ in range(5):
        thread = threading.Thread(target=work, name="batch")
        thread.start()
        thread.join()
    assert [lane.elements for lane in agg.snapshot().lanes] == [5]


def test_a_dead_workers_file_is_copied_again_only_after_another_has_had_it(agg, monkeypatch):
    data, copies, read = ps.watch([b"abc"] * 10, "x", aggregator=agg), [], system.read_start

    def spy(descriptor, size):
        copies.append(size > 1000)
        return read(descriptor, size)

    monkeypatch.setattr(system, "read_start", spy)
    for total in (10, 20, 30):
        in_child(drain, data)
        copies.clear()
        assert [agg.snapshot()["x"].elements for _ in range(3)] == [total] * 3
        assert sum(copies) == 1
