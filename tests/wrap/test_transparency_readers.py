"""Arrow's and pandas' readers."""

import io

import pyarrow as pa
import pytest

import pipestats as ps

TABLE = pa.table({"a": range(10)})
READS = {
    "loop": lambda reader: pa.Table.from_batches(list(reader)),
    "read_all": lambda reader: reader.read_all(),
    "C stream": lambda reader: pa.RecordBatchReader.from_stream(reader).read_all(),
    "table": pa.table,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_arrow_reader_is_measured_however_it_is_read(read, watch, stats):
    source = TABLE.to_reader(max_chunksize=4)
    reader = watch(source)
    assert ps.unwrap(reader) is source
    assert read(reader) == TABLE
    assert (stats().elements, stats().rows, stats().errors) == (3, 10, 0)


def test_an_arrow_readers_error_keeps_its_type(watch, stats):
    def batches():
        yield from TABLE.to_batches()
        raise KeyError("shard")

    with pytest.raises(KeyError, match="shard"):
        watch(pa.RecordBatchReader.from_batches(TABLE.schema, batches())).read_all()
    assert (stats().elements, stats().errors) == (1, 1)


def test_pandas_chunked_reader(watch, stats):
    pd = pytest.importorskip("pandas")
    text = io.StringIO("a\n" + "1\n" * 10)
    with watch(pd.read_csv(text, chunksize=4)) as reader:
        assert len(reader.get_chunk(size=3)) == 3
        assert list(pd.concat(reader).index) == list(range(3, 10))
    assert (stats().elements, stats().rows) == (3, 10)


def test_pandas_finds_the_callers_variables(watch, stats):
    pd = pytest.importorskip("pandas")
    frame, limit = watch(pd.DataFrame({"a": [1, 2, 3]})), 1
    assert len(frame.query("a > @limit")) == len(frame[frame["a"] > limit]) == 2
    assert frame[["a"]].shape == (3, 1)
    assert stats().elements == 0
