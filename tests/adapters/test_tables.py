"""Arrow's and pandas' readers and writers under `auto`, and the code between them."""

import contextlib
import gc
import inspect
import io
import pickle
import sqlite3
import sys
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from rich.progress import track

import pipestats as ps
from pipestats import notices
from pipestats.store import LaneWriter
from pipestats.wrap.call import Call

pd = pytest.importorskip("pandas")

TABLE = pa.table({"a": range(60), "b": [0.5] * 59 + [float("nan")]})
FRAME = TABLE.to_pandas()


def csv(**options):
    return pd.read_csv(io.StringIO(FRAME.to_csv(index=False)), **{"chunksize": 10} | options)


def parquet():
    pq.write_table(TABLE, sink := io.BytesIO())
    return pq.ParquetFile(sink)


def ipc():
    with pa.ipc.new_stream(sink := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, 10)
    return sink.getvalue()


def stata():
    FRAME.to_stata(sink := io.BytesIO())
    return io.BytesIO(sink.getvalue())


@pytest.fixture
def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        FRAME.to_sql("t", connection, index=False)
        yield connection


def counts(stats):
    return {tag: (stage.elements, stage.rows) for tag, stage in stats.snapshot().items()}


STREAM, SMALL = ipc(), pyarrow.csv.ReadOptions(block_size=100)
READERS = [
    ("read_csv", lambda _: csv()),
    ("read_json", lambda _: pd.read_json(io.StringIO('{"a":1}\n' * 60), lines=True, chunksize=10)),
    ("read_sql", lambda db: pd.read_sql("select * from t", db, chunksize=10)),
    ("read_sql_query", lambda db: pd.read_sql_query("select * from t", db, chunksize=10)),
    ("read_stata", lambda _: pd.read_stata(stata(), chunksize=10)),
    ("iter_batches", lambda _: parquet().iter_batches(10)),
    ("to_batches", lambda _: ds.dataset(TABLE).to_batches(batch_size=10)),
    ("to_batches", lambda _: ds.dataset(TABLE).scanner(batch_size=10).to_batches()),
    ("RecordBatchReader", lambda _: ds.dataset(TABLE).scanner(batch_size=10).to_reader()),
    ("open_csv", lambda _: pyarrow.csv.open_csv(io.BytesIO(FRAME.to_csv().encode()), SMALL)),
    ("open_stream", lambda _: pa.ipc.open_stream(STREAM)),
]


@pytest.mark.parametrize(("tag", "make"), READERS, ids=[tag for tag, _ in READERS])
def test_a_reader_is_one_stage_and_gives_the_same_batches(tag, make, database):
    plain, found = make(database), []
    expected = list(map(str, plain))
    with ps.auto(check=True) as stats:
        reader = make(database)
        for batch in track(reader, disable=True):
            found.append(str(batch))
    assert found == expected
    assert type(reader) is type(plain) or type(reader).__name__ == type(plain).__name__
    assert counts(stats) == {tag: (len(found), 60), "loop body": (len(found), len(found))}
    assert stats.snapshot()[tag].fields["a"].count == 60


def test_writers_count_their_rows_and_no_inner_use(database, tmp_path):
    classes = pq.ParquetWriter, pyarrow.csv.CSVWriter, pa.ipc.new_file, pa.ipc.new_stream
    with ps.auto(check=True) as stats:
        a, b, c, d = writers = [make(io.BytesIO(), TABLE.schema) for make in classes]
        for batch in parquet().iter_batches(10):
            half = batch.slice(5)
            a.write(half), b.write(half), c.write_batch(half), d.write_table(pa.table(half))
            frame = half.to_pandas()
            frame.to_csv(io.StringIO()), frame.to_parquet(io.BytesIO()), frame.to_json()
            frame.to_sql("out", database, if_exists="append")
            pq.write_table(where=io.BytesIO(), table=pa.table(half))
        a.write_table(TABLE)
        frame.to_csv(tmp_path / "last.csv")
        for writer in writers:
            writer.close()
    tags = "CSVWriter RecordBatchFileWriter RecordBatchStreamWriter write_table"
    written = dict.fromkeys(f"{tags} to_csv to_parquet to_json to_sql".split(), (6, 30))
    others = {"iter_batches": (6, 60), "loop body": (6, 6), "ParquetWriter": (7, 90)}
    assert counts(stats) == written | others
    assert stats.snapshot()["to_sql"].fields["b"].count == 30
    assert ps.report(stats).nonfinite_origin.tag == "iter_batches"


@pytest.mark.parametrize("slow", ["read_csv", "loop body", "to_csv"])
def test_the_slow_step_is_named(slow, clock):
    def wait(step):
        clock.sleep(0.1 if step == slow else 0.001)

    class Sink(io.StringIO):
        def write(self, text):
            return wait("to_csv")

    with ps.auto() as stats:
        for chunk in csv(converters={"a": lambda a: wait("read_csv")}, chunksize=2):
            wait("loop body")
            chunk.to_csv(Sink())
    report = ps.report(stats)
    assert (report.root, report.bottleneck or report.loop_bottleneck) == ("read_csv", slow)
    assert report.verdict == ("input-bound" if slow == "read_csv" else "consumer-bound")


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("is_hot", [True, False])
def test_a_long_loop_has_the_same_figures_on_either_path(is_hot, check, clock, monkeypatch):
    general, begin = [], Call.begin
    monkeypatch.setattr(Call, "begin", lambda *a, **k: general.append(1) or begin(*a, **k))
    if not is_hot:
        monkeypatch.setattr(LaneWriter, "promote", lambda *_: None)

    class Sink(io.StringIO):
        def write(self, text):
            if number % 100 == 50:
                raise OSError
            clock.burn(0.002 if number != 333 else 0.5)

    def convert(text):
        clock.burn(0.0005)
        return float(text)

    source = io.StringIO("a\n" + "1\n" * 1000 + "nan\n" * 200)
    with ps.auto(check) as stats:
        for number, chunk in enumerate(pd.read_csv(source, converters={"a": convert}, chunksize=2)):
            clock.burn(0.004)
            with contextlib.suppress(OSError):
                chunk[:1].to_csv(Sink(), header=False)
            assert number % 97 or not stats.snapshot().in_flight
    read, body, write = (stats.snapshot()[tag] for tag in ("read_csv", "loop body", "to_csv"))
    assert counts(stats) == {"read_csv": (600, 1200), "loop body": (600, 600), "to_csv": (594, 594)}
    assert (write.errors, read.nan) == (6, 200 if check else 0)
    assert read.size_bytes.count + read.skipped == 600
    seconds = [stage.self_seconds for stage in (read, body, write)]
    # Timing lines takes its own usual cost out of a few turns, though this clock shows none.
    assert seconds == pytest.approx([0.6, 2.4, 593 * 0.002 + 0.5], abs=1e-4)
    assert (write.slowest[0].index, body.slowest[0].index) == (333, 333)
    assert len(general) < 300 if is_hot else len(general) > 1800


def test_a_write_after_a_long_loop_is_left_is_outside_its_body(clock):
    with ps.auto() as stats, pq.ParquetWriter(io.BytesIO(), TABLE.schema) as writer:
        for number, batch in enumerate(parquet().iter_batches(1)):
            clock.burn(0.01)
            writer.write_batch(batch)
            if number == 39:
                break
        clock.sleep(1000)
        writer.write_table(TABLE)
    by_caller = {lane.caller: lane.elements for lane in stats.snapshot()["ParquetWriter"].lanes}
    assert by_caller == {"loop body": 40, None: 1}
    assert stats.snapshot()["loop body"].self_seconds == pytest.approx(0.39, abs=1e-4)


def test_the_slow_line_is_found_in_a_generator_between_the_read_and_the_loop():
    if sys.gettrace():
        pytest.skip("a tracer is in use")

    def cleaned(batches):
        for batch in batches:
            time.sleep(0.01)
            yield batch

    with ps.auto() as stats:
        for _ in cleaned(parquet().iter_batches(3)):
            pass
    top = ps.report(stats).lines[0]
    assert (top.tag, top.function, top.source) == ("loop body", "cleaned", "time.sleep(0.01)")


def test_lines_from_several_ranks_are_marked_as_such():
    if sys.gettrace():
        pytest.skip("a tracer is in use")

    def job():  # pytest adds calls of `locals()` to the test, whose own lines then aren't timed.
        for _ in parquet().iter_batches(3):
            time.sleep(0.01)

    with ps.auto() as stats:
        job()
    ranks = ps.Snapshot.merged([stats.snapshot().on_host("host", rank) for rank in (0, 1)])
    one, both = (" ".join(str(ps.report(taken)).split()) for taken in (stats, ranks))
    assert 'time in "loop body":' in one
    assert 'time in "loop body", over all ranks and hosts:' in both


@pytest.mark.parametrize("turns", range(8))
def test_a_loop_that_is_left_leaves_nothing_behind(turns, clock):
    tracer = sys.gettrace()
    with ps.auto() as stats:
        reader = parquet().iter_batches(2)
        for number, _ in enumerate(reader):
            clock.sleep(0.01)
            if number == turns:
                break
        assert sys.gettrace() is tracer
        clock.sleep(1000)
        assert not stats.snapshot().in_flight
        for _ in ps.watch(range(3), "train"):
            FRAME.to_csv()
    report = ps.report(stats)
    rows = {row.tag: (row.elements, row.feeds) for row in report.stages}
    body = {"loop body": (turns, None)} if turns else {}
    assert rows == {"iter_batches": (turns + 1, None), "train": (3, None), **body}
    assert "saw nothing" not in str(report)


def test_readers_side_by_side_and_in_turn_share_one_loop():
    with ps.auto() as stats:
        for _ in range(2):
            for _ in zip(csv(), parquet().iter_batches(10), strict=True):
                pass
        list(csv())
    both = dict.fromkeys(("read_csv", "iter_batches"), (12, 120))
    turns = {"loop body": (12, 12), "loop body#2": (6, 6)}
    assert counts(stats) == both | turns | {"read_csv#2": (6, 60)}


def test_a_brief_loop_stops_being_timed_but_its_reader_does_not(clock):
    with ps.auto() as stats:
        for _ in pa.table({"a": range(500)}).to_reader(1):
            pass
    assert counts(stats)["RecordBatchReader"] == (500, 500)
    assert counts(stats)["loop body"][0] < 250
    assert "only its first turns count" in str(ps.report(stats))


def test_a_fault_that_is_read_and_written_is_one_problem():
    table = pa.table({"a": [1.5] * 3000 + [None] * 3000})
    with ps.auto(check=True) as stats, pq.ParquetWriter(io.BytesIO(), table.schema) as writer:
        for batch in table.to_reader(500):
            writer.write_batch(batch)
    found = [(one.kind, one.tag, one.index) for one in ps.report(stats).problems]
    assert found == [("nulls", "RecordBatchReader", 6)]


def test_writes_in_a_pool_are_stages():
    with ps.auto() as stats, ThreadPoolExecutor(1) as pool:
        for chunk in csv():
            pool.submit(lambda frame: frame.to_csv(), chunk).result()
    assert counts(stats)["to_csv"] == (6, 60)


def test_whole_tables_and_results_that_are_saved_make_no_stage():
    with ps.auto() as stats:
        for _ in range(3):
            csv(chunksize=None).to_parquet(io.BytesIO())
            parquet().read()
        with pq.ParquetWriter(io.BytesIO(), TABLE.schema) as writer:
            writer.write_table(TABLE)
    assert not stats.snapshot()


def test_a_reader_that_the_program_watches_is_not_measured_twice():
    with ps.auto() as stats:
        list(ps.watch(csv(), "frames"))
        list(ps.watch(TABLE.to_reader(10), "batches"))
    assert counts(stats) == {"frames": (6, 60), "batches": (6, 60)}


def test_a_reader_inside_a_stage_is_part_of_it():
    def rows():
        for chunk in csv():
            yield from chunk["a"]

    with ps.auto() as stats:
        list(ps.watch(rows(), "rows"))
    assert counts(stats) == {"rows": (60, 60), "rows/read_csv": (6, 60)}


def test_native_code_takes_the_readers(tmp_path):
    with ps.auto() as stats:
        reader = pa.ipc.open_stream(STREAM)
        first = reader.read_next_batch()
        assert len(first) + len(pa.table(reader)) == 60
        ds.write_dataset(parquet().iter_batches(10), tmp_path, schema=TABLE.schema, format="csv")
    assert ds.dataset(tmp_path, format="csv").count_rows() == 60
    assert counts(stats)["iter_batches"] == (6, 60)


def test_warnings_errors_pickles_and_lifetimes_are_as_without_it():
    def functions():
        return pq.write_table, pd.read_sql, pd.DataFrame.to_csv, pd.DataFrame.to_parquet

    def methods():
        return ds.Dataset.to_batches, pyarrow.csv.CSVWriter.write

    before, pickled = functions() + methods(), pickle.dumps(functions())
    with ps.auto() as stats:
        assert pickle.dumps(functions()) == pickled
        assert inspect.signature(pq.write_table) == inspect.signature(before[0])
        with pytest.warns(pd.errors.ParserWarning) as caught:
            list(pd.read_csv(io.StringIO("a\n1,2\n"), chunksize=1, index_col=False))
        assert caught[0].filename == __file__
        with pytest.raises(ValueError, match="convert"):
            list(pd.read_csv(io.StringIO("a\n1\nx\n"), chunksize=1, dtype=float))
        batches = parquet().iter_batches(10)
        batch = weakref.ref(next(batches))
        assert batch() is None
    assert functions() + methods() == before
    assert stats.snapshot()["read_csv#2"].errors == 1


def test_an_unknown_version_is_left_alone_with_a_note(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with warnings.catch_warnings(record=True) as caught, ps.auto() as stats:
        list(csv())
    assert "version of pyarrow, so ParquetFile.iter_batches isn't" in str(caught[0].message)
    assert counts(stats)["read_csv"] == (6, 60)
    monkeypatch.delattr(pd, "read_sql_table")
    with pytest.warns(ps.PipestatsWarning, match="version of pandas"), ps.auto() as stats:
        list(csv())
    saved = ps.Snapshot.from_json(stats.snapshot().to_json())
    notes = [one for one in ps.report(saved).advice if "this version" in one]
    assert [one.split()[6] for one in notes] == ["pyarrow,", "pandas,"]


def test_no_batch_is_kept_by_the_frame_that_read_it():
    def read(reader):
        batch = reader.read_next_batch()
        return weakref.ref(batch)

    gc.disable()
    try:
        with ps.auto():
            reader, kept = pa.ipc.open_stream(STREAM), []
            for _ in range(6):
                kept.append(read(reader)())
    finally:
        gc.enable()
    assert kept == [None] * 6


@pytest.mark.parametrize("leaves", [False, True])
def test_a_loop_within_a_loop_leaves_the_outer_body_its_time(leaves, clock):
    with ps.auto() as stats:
        for _ in parquet().iter_batches(1):
            for number, _ in enumerate(csv(chunksize=20)):
                clock.sleep(0.001)
                if leaves and number == 1:
                    break
            clock.sleep(0.1)
    outer, inner = (stats.snapshot()[tag] for tag in ("loop body", "loop body#2"))
    assert (outer.elements, inner.elements) == (60, 60 if leaves else 180)
    assert outer.self_seconds == pytest.approx(6.06 if leaves else 6, abs=0.01)
    assert ps.report(stats).loop_bottleneck == "loop body"


def test_two_loops_that_are_left_together_leave_nothing_behind(clock):
    def search():
        for _ in parquet().iter_batches(10):
            for _ in csv():
                return

    with ps.auto() as stats:
        search()
        list(ps.watch(range(3), "train"))
    assert [lane.caller for lane in stats.snapshot()["train"].lanes] == [None]


def test_a_warning_with_a_fixed_stacklevel_points_at_the_users_line():
    class Sink(io.BytesIO):
        def write(self, data):
            warnings.warn("from within", UserWarning, stacklevel=2)
            return super().write(data)

    def places():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in parquet().iter_batches(60):
                pyarrow.csv.write_csv(batch, Sink())
        return {(one.filename, one.lineno) for one in caught}

    plain = places()
    with ps.auto() as stats:
        assert places() == plain
    assert [file for file, _ in plain] == [__file__]
    assert stats.snapshot()["write_csv"].rows == 60


def test_a_generator_takes_a_thrown_stop_as_its_own_would(database):
    with ps.auto():
        next(chunks := pd.read_sql("select * from t", database, chunksize=10))
        with pytest.raises(RuntimeError, match="StopIteration"):
            chunks.throw(StopIteration)


@pytest.mark.parametrize(
    ("columns", "fields"),
    [("b as c, a as d, 'text' as a", []), ("a, b as c, a as e, a as f, a as g", ["b", "c"])],
    ids=["another table", "a renamed column"],
)
def test_the_tables_that_one_line_reads_are_compared_if_they_are_alike(database, columns, fields):
    with ps.auto(check=True) as stats:
        for names in "a, b, a as e, a as f, a as g", columns:
            for chunk in pd.read_sql(f"select {names} from t where b", database, chunksize=10):
                chunk.to_csv(io.StringIO())
    report = ps.report(stats)
    assert sorted(problem.field for problem in report.problems) == fields
    assert ("so they aren't compared" in " ".join(report.advice)) == (not fields)


@pytest.mark.parametrize(("stop", "after"), [(None, 1), (None, 60), (27, 60)])
def test_a_long_time_after_the_last_element_is_mentioned(stop, after, clock):
    with ps.auto() as stats:
        for number, _ in enumerate(csv(converters={"a": lambda _: clock.sleep(0.01)}, chunksize=1)):
            if number == stop:
                break
        clock.sleep(after)
    advice = " ".join(ps.report(stats).advice)
    assert ("since the last element, in which no stage has run" in advice) == (after == 60)
    assert ('"read_csv" has stood at element 27 since then' in advice) == (stop == 27)


@pytest.mark.parametrize(("between", "said"), [(0, ""), (3, " in this loop (4% of the whole run)")])
def test_start_up_is_set_against_the_whole_run_too(between, said, clock):
    def slow_start(a):
        clock.sleep(0.1 if a == "0" else 0.001)

    with ps.auto() as stats:
        for _ in range(4):
            list(csv(converters={"a": slow_start}))
            clock.sleep(between)
    # Of a pass's 159 ms, the first chunk takes 99 ms more than any other.
    assert f'takes 62% of the time{said}, mostly in "read_csv".' in " ".join(
        ps.report(stats).advice
    )
    assert ("(over 100x for this loop)" in " ".join(ps.report(stats).advice)) == bool(between)
