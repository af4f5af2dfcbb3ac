"""Nothing that happens to a store may break the pipeline or bend a count."""

import os
import shutil
import subprocess
import sys
import time
import warnings

import pytest

import pipestats as ps
from benchmarks import faults
from benchmarks.faults import ELEMENT, checked, drain
from pipestats.disk import directory
from pipestats.store import LaneWriter, layout
from tests.aggregators.test_workers import in_child


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("fault", "size"),
    [
        (faults.kills, 25),
        (faults.threads_at_once, 1000),
        (faults.short_threads, 200),
        (faults.short_workers, 20),
        (faults.short_iterators, 2000),
        (faults.dying_consumers, 60),
        (faults.elements, 50_000),
        (faults.forks_while_reading, 8),
        (faults.interrupts, 400),
        (faults.reentrant_snapshots, 300),
        (faults.fuzzed_files, 300),
        (faults.fuzzed_json, 300),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.system
def test_a_small_soak(fault, size):
    agg = fault(size)
    assert len(os.listdir(agg._store.path)) <= 6


def watched(agg, count=1000):
    return ps.watch([ELEMENT] * count, "x", aggregator=agg)


def other_file(agg):
    (path,) = set(directory.files(agg._store.path)) - {agg._store.file().path}
    return path


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(24)
        file.write(b"\xff" * 5000)


def foreign(agg, make):
    make(os.path.join(agg._store.path, "00000000-foreign.stats"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda agg: shutil.rmtree(agg._store.path),
        lambda agg: os.truncate(other_file(agg), 100),
        lambda agg: os.truncate(other_file(agg), 0),
        lambda agg: overwrite(other_file(agg)),
        lambda agg: overwrite(agg._store.file().path),
        lambda agg: foreign(agg, os.mkfifo),
        lambda agg: foreign(agg, os.mkdir),
        lambda agg: foreign(agg, lambda path: os.symlink(__file__, path)),
        lambda agg: foreign(agg, lambda path: shutil.copy(__file__, path)),
    ],
    ids=["swept", "cut", "emptied", "garbled", "own garbled", "pipe", "folder", "link", "text"],
)
def test_damage_costs_one_warning_and_no_count(agg, damage):
    data = watched(agg)
    in_child(drain, data), drain(data)
    assert checked(agg) == 2000
    damage(agg)
    with pytest.warns(ps.PipestatsWarning) as caught:
        assert checked(agg) == 2000
        assert drain(data) == 1000
        in_child(drain, data)
        assert checked(agg) == checked(agg) == 4000
    assert [warning.category for warning in caught].count(ps.PipestatsWarning) == 1
    shutil.rmtree(agg._store.path)


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_counting_goes_on_after_this_process_file_is_overwritten_unread(agg, byte):
    data = iter(watched(agg, 100))
    next(data)
    with open(path := agg._store.file().path, "r+b") as file:
        file.write(byte * os.path.getsize(path))
    with pytest.warns(ps.PipestatsWarning, match="overwritten") as caught:
        assert drain(data) == 99
        before = checked(agg)
        drain(watched(agg))
        assert 80 <= before == checked(agg) - 1000
    assert len(caught) == 1


def test_a_file_that_takes_a_closed_descriptors_number_is_left_alone(script):
    done = script("""
        import os, pipestats as ps
        list(ps.watch(range(9), "a"))
        os.closerange(3, 100)
        files = [open(f"mine{n}", "wb", buffering=0) for n in range(9)]
        for tag in "abcdef":
            list(ps.watch(range(5000), tag))
        assert [file.write(b"mine") for file in files] == [4] * 9
        assert [os.path.getsize(file.name) for file in files] == [4] * 9
        assert ps.snapshot()["f"].elements == 5000
    """)
    assert done.stderr.count("PipestatsWarning") == 1


@pytest.mark.parametrize(
    "set_up",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))",
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))",
        "resource.setrlimit(resource.RLIMIT_NOFILE, (7, 7))",
    ],
    ids=["no room", "no room to grow", "no descriptors", "few descriptors"],
)
def test_without_resources_this_process_goes_on(script, set_up):
    done = script(f"""
        import resource, pipestats as ps
        {set_up}
        for tag in "abcdef":
            assert list(ps.watch(range(5000), tag, on_nonfinite="count")) == list(range(5000))
        assert [stage.elements for stage in ps.snapshot().values()] == [5000] * 6
    """)
    assert done.stderr.count("Warning") == 1


@pytest.mark.parametrize("mount", ["size=96k", "ro"])
def test_on_a_really_full_or_read_only_disk(tmp_path, mount):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    program = "import pipestats as p; [list(p.watch(range(9000), t)) for t in 'abc'];"
    program += "print(p.snapshot()['c'].elements)"
    shell = f'mount -t tmpfs -o {mount} none "$TMPDIR" && exec "$0" -c "$1"'
    done = subprocess.run(
        [*private, "sh", "-c", shell, sys.executable, program],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr.count("Warning")) == (0, "9000\n", 1)


def test_a_directory_that_others_can_write_is_not_used(agg):
    os.mkdir(agg._store.path)
    os.chmod(agg._store.path, 0o777)
    with pytest.warns(ps.PipestatsWarning, match="not a private directory"):
        assert drain(watched(agg)) == checked(agg) == 1000
    assert not os.listdir(agg._store.path)
    os.rmdir(agg._store.path)


def test_what_a_killed_program_left_is_swept_after_a_week(script, tmp_path):
    def stores():
        return sorted((tmp_path / "tmp").glob("pipestats-*"))

    use = "import os, pipestats as ps; list(ps.watch([1], 'x'))"
    for _ in range(2):
        script(use + "; os.kill(os.getpid(), 9)", check=False)
    old, recent = stores()
    for path in (*old.iterdir(), old):
        assert path.stat().st_mode & 0o077 == 0
        os.utime(path, (0, time.time() - directory.KEEP_SECONDS - 60))
    script(use)
    assert stores() == [recent]


def test_an_interrupt_at_any_line_leaves_nothing_in_flight(agg):
    # With `rows=`, the compiled hot path runs lines of Python too.
    same = ps.stage(lambda x: x, "same", aggregator=agg, rows=lambda _: 1)
    data = ps.watch(map(same, iter(lambda: ELEMENT, None)), "x", aggregator=agg, rows=lambda _: 1)
    package = os.path.dirname(ps.__file__)

    def interrupt_at(line):
        lines = iter(range(line, -1, -1))

        def trace(frame, event, argument):
            if event == "line" and next(lines, 1) == 0:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(package) else None

        sys.settrace(trace)
        try:
            next(data)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    for warm_up in (1, 3000):  # the general path, then the hot one
        for line in range(1000):
            for _ in range(warm_up if line == 0 else 0):
                next(data)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                interrupted = interrupt_at(line)
            assert not agg.snapshot().in_flight
            if not interrupted:
                break
        assert line > 20
    before = checked(agg)
    assert next(data) is ELEMENT
    assert (checked(agg), agg.snapshot().feeds) == (before + 1, {("same", "x")})


def test_an_interrupt_in_the_first_read_by_index_breaks_no_later_one(agg, monkeypatch):
    def interrupt(dataset):
        monkeypatch.undo()
        raise KeyboardInterrupt

    data = ps.watch([ELEMENT], "x", aggregator=agg)
    monkeypatch.setattr("pipestats.wrap.items.key_finder", interrupt)
    with pytest.raises(KeyboardInterrupt):
        data[0]
    assert data[0] is ELEMENT and checked(agg) == 1


def test_an_interrupt_while_a_lane_takes_a_larger_ring_loses_no_count(agg, monkeypatch, clock):
    saved_totals = LaneWriter._saved_totals

    def interrupt(lane, capacity):
        if capacity == layout.LARGE_RING:
            monkeypatch.setattr(LaneWriter, "_saved_totals", saved_totals)
            raise KeyboardInterrupt
        return saved_totals(lane, capacity)

    step = ps.stage(lambda: ELEMENT, "x", aggregator=agg)
    monkeypatch.setattr(LaneWriter, "_saved_totals", interrupt)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(1000):
            step()
    before = checked(agg)
    for _ in range(10):
        step()
    assert checked(agg) == before + 10
