"""A hang or an error in the code between two reads of an ETL loop."""

import contextlib
import io
import itertools
import queue
import threading

import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import pipestats as ps
from pipestats.adapters import table_files
from pipestats.exporters.state import Recent
from pipestats.monitors.watchdog import _Watch
from tests.conftest import Clock, use_clock

pd = pytest.importorskip("pandas")

# The early turns take the general path, and the late ones the hot path.
EARLY_AND_LATE = pytest.mark.parametrize("index", [0, 3, 70])


def reader():
    return pd.read_csv(io.StringIO("a\n" + "1\n" * 80), chunksize=1)


class Ticking(Clock):
    """As with a real clock, a turn begins a little after its read has ended."""

    def __call__(self):
        self.sleep(1e-6)
        return self.time


@pytest.fixture
def clock(monkeypatch):
    return use_clock(monkeypatch, Ticking())


@pytest.fixture
def stats(clock):
    with ps.auto() as stats:
        yield stats


def watched(stats, clock):
    """The result lets seconds pass under a watchdog with a limit of 10, and gives its stalls."""
    stalls = []
    watch = _Watch(stats, 10, stalls.append)

    def wait(seconds):
        for _ in range(seconds):
            clock.sleep(1)
            watch.look()
        return stalls

    return wait


@pytest.fixture
def wait(stats, clock):
    return watched(stats, clock)


@EARLY_AND_LATE
def test_the_watchdog_names_the_chunk_and_then_the_recovery(wait, clock, caplog, index):
    for _ in range(2):  # The chunk's number is that in its own pass.
        for number, _ in enumerate(reader()):
            clock.sleep(0.01)
            if number == index:
                wait(30)
        stalls = wait(1)
    assert [(stall.tag, stall.index) for stall in stalls] == [("loop body", index)] * 2
    assert "wait(30)" in stalls[0].stack
    assert caplog.text.count("recovered after about 3") == 2


@EARLY_AND_LATE
@pytest.mark.parametrize("way_out", ["break", "exception"])
def test_a_loop_that_was_left_is_no_stall(stats, wait, clock, index, way_out):
    chunks = reader()
    with contextlib.suppress(KeyError):
        for number, _ in enumerate(chunks):
            clock.sleep(0.01)
            if number == index and way_out == "break":
                break
            if number == index:
                raise KeyError
    assert not wait(100)
    report = ps.report(stats, stall_after=10)
    assert (report.stalls, report.problems, report.snapshot.in_flight) == ((), (), ())
    assert not Recent().state(stats.snapshot()).stalled_seconds


def test_starting_a_loop_again_is_no_turn_of_the_one_that_was_left(wait):
    def slowly_opened(seconds):
        wait(seconds)
        return reader()

    for seconds in (0, 30):
        for _ in slowly_opened(seconds):
            break
    assert not wait(0)


def test_only_a_turn_far_longer_than_the_earlier_ones_is_a_stall_by_default(stats, clock):
    found = []
    for seconds, _ in zip([300, 310, 290, 5000], reader(), strict=False):
        clock.sleep(seconds)
        stalled = Recent().state(stats.snapshot()).stalled_seconds
        found.append((list(stalled), [stall.index for stall in ps.report(stats).stalls]))
    assert found == [([], [])] * 3 + [(["loop body"], [3])]


def test_a_stage_inside_the_body_is_the_cause(stats, wait):
    upload = ps.stage(lambda: wait(30), "upload")
    for _, _ in zip(range(1), reader(), strict=False):
        upload()
    assert [stall.tag for stall in wait(0)] == ["upload"]


def test_a_body_whose_own_loop_moves_is_no_stall(wait):
    for _, _ in zip(range(1), reader(), strict=False):
        for _ in ps.watch(range(30), "train"):
            wait(1)
    assert not wait(0)


def test_a_body_that_waits_for_room_in_a_queue_is_no_stall(wait):
    chunks, is_last = queue.Queue(1), threading.Event()

    def produce():
        for number, chunk in enumerate(reader()):
            if number == 1:
                is_last.set()
            chunks.put(chunk)

    (thread := threading.Thread(target=produce)).start()
    is_last.wait()
    while not chunks.not_full._waiters:
        thread.join(0.001)
    stalls = wait(30)
    assert len([chunks.get() for _ in range(80)]) == 80
    thread.join()
    assert not stalls


@EARLY_AND_LATE
def test_a_crash_names_the_chunk(index):
    with pytest.raises(KeyError), ps.auto() as stats:
        for number, chunk in enumerate(reader()):
            chunk["b" if number == index else "a"]
    (problem,) = ps.report(stats).problems
    assert (problem.kind, problem.tag, problem.index) == ("error", "loop body", index)
    assert "crashed the run" in problem.message


def test_a_crash_after_the_loop_names_no_chunk():
    with pytest.raises(KeyError), ps.auto() as stats:
        for chunk in (chunks := reader()):  # noqa: B007
            break
        chunk["b"], chunks.close()
    (problem,) = ps.report(stats).problems
    assert (problem.tag, problem.index) == (None, None)


def test_a_writer_keeps_its_own_error(tmp_path):
    with pytest.raises(OSError, match="non-existent"), ps.auto() as stats:
        for number, chunk in enumerate(reader()):
            chunk.to_csv(tmp_path / ("missing" if number == 3 else "") / "out.csv")
    assert [(problem.tag, problem.index) for problem in ps.report(stats).problems] == [
        ("to_csv", 3)
    ]


READERS = {
    "csv.gz": lambda path: pd.read_csv(path, chunksize=2),
    "jsonl": lambda path: pd.read_json(path, lines=True, chunksize=2),
    "parquet": lambda path: pq.ParquetFile(path).iter_batches(2),
    "part.parquet": lambda path: next(ds.dataset(path).get_fragments()).to_batches(batch_size=2),
}


def write_days(folder, suffix):
    """Three files of ten rows. The second has an outlier in its fourth chunk."""
    paths = [folder / f"day{day}.{suffix}" for day in range(3)]
    for day, path in enumerate(paths):
        odd = 9.5 if suffix == "jsonl" else float("inf")  # JSON has no Inf.
        frame = pd.DataFrame({"a": [odd if (day, row) == (1, 6) else 0.5 for row in range(10)]})
        if suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            frame.to_csv(path, index=False) if suffix == "csv.gz" else frame.to_parquet(path)
    return paths


@pytest.mark.parametrize("suffix", READERS)
def test_a_bad_value_and_a_crash_name_their_file(tmp_path, suffix):
    paths = write_days(tmp_path, suffix)
    with pytest.raises(ValueError, match="large"), ps.auto(check=True) as stats:
        for path in paths:
            for chunk in READERS[suffix](path):
                if max(chunk["a"].tolist()) > 1:
                    raise ValueError("too large")
    kinds = ["error"] if suffix == "jsonl" else ["error", "nonfinite"]
    found = [(problem.kind, problem.key, problem.index) for problem in ps.report(stats).problems]
    assert sorted(found) == [(kind, str(paths[1]), 3) for kind in kinds]


def test_a_stall_names_the_file_of_its_own_reader(wait, tmp_path):
    paths = write_days(tmp_path, "csv.gz")
    for source in [*paths[:2], io.StringIO("a\n1\n")]:
        for _ in pd.read_csv(source, chunksize=10):
            wait(15)
    assert [stall.key for stall in wait(0)] == [*map(str, paths[:2]), None]


def test_a_while_loop_works_on_its_readers_chunks(wait):
    chunks, number = reader(), 0
    while number < 5:
        chunks.get_chunk()
        wait(15 * (number == 3))
        number += 1
    assert [stall.index for stall in wait(0)] == [3]


def test_readers_side_by_side_name_no_file(tmp_path):
    paths = write_days(tmp_path, "parquet")
    with pytest.raises(ValueError, match="large"), ps.auto() as stats:
        for left, _ in zip(*map(READERS["parquet"], paths[1:]), strict=True):
            if max(left["a"].tolist()) > 1:
                raise ValueError("too large")
    assert [(problem.key, problem.index) for problem in ps.report(stats).problems] == [(None, 3)]


def peek():
    return next(reader())


def search():
    return any(number == 2 for number, _ in enumerate(reader()))


def head():
    return list(itertools.islice(reader(), 3))


@pytest.mark.parametrize("look", [peek, search, head])
def test_what_follows_a_look_into_a_file_is_no_work_on_its_chunk(clock, look):
    with pytest.raises(KeyError), ps.auto() as inner:
        for number in range(2):
            look()
            assert not watched(inner, clock)(30)
            {0: None}[number]
    assert [(one.tag, one.index) for one in ps.report(inner).problems] == [(None, None)]


def test_a_loop_over_one_chunks_values_and_an_else_are_no_work_on_a_chunk(wait):
    for _ in peek()["a"]:
        wait(30)
    for _ in itertools.islice(reader(), 3):
        pass
    else:
        wait(30)
    assert not wait(0)


def test_a_crashs_clean_up_is_no_time_of_the_body(clock):
    with pytest.raises(KeyError), ps.auto() as stats:
        try:
            for number, chunk in enumerate(reader()):
                clock.sleep(0.01)
                chunk["b" if number == 5 else "a"]
        finally:
            clock.sleep(100)
    body = stats.snapshot()["loop body"]
    assert (body.errors, body.self_seconds) == (1, pytest.approx(0.05, abs=0.02))


def test_an_address_is_named_without_its_password():
    assert table_files.name_of("s3://me:secret@bucket/2024/a.parquet?token=b/c") == "a.parquet"
