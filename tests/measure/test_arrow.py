import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

from pipestats.measure import count_nonfinite, table_rows
from tests.measure.helpers import CLEAN, INF, NAN, peak_mib, refusal, scan, size

WORDS = [f"{n:020}" for n in range(10_000)]


def with_nulls(array, valid):
    """Nulls over the values that are there, as Arrow's kernels leave them."""
    bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    own = array.buffers()[1 : array.type.num_buffers]
    children = [array.values] if array.type.num_fields else None
    return pa.Array.from_buffers(array.type, len(array), [bitmap, *own], children=children)


def sparse_union():
    members = [pa.array([NAN, NAN, 1.0, INF]), pa.array(["a", "bb", None, "d"])]
    return pa.UnionArray.from_sparse(pa.array([0, 1, 1, 0], pa.int8()), members)


def dense_union():
    members = [pa.array([NAN, INF]), pa.array(["bb", None])]
    codes, offsets = pa.array([0, 1, 1, 0], pa.int8()), pa.array([0, 0, 1, 1], pa.int32())
    return pa.UnionArray.from_dense(codes, offsets, members)


def run_ends():
    return pa.RunEndEncodedArray.from_arrays([3, 5, 9, 12], pa.array([INF, None, NAN, 1.0]))


def tensors():
    storage = pa.array([[0, 0], [0, NAN]], pa.list_(pa.float32(), 2))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2]), storage)


@pytest.mark.parametrize(
    ("whole", "expected"),
    [
        (pa.array(range(10_000)), 80),
        (pa.array(WORDS), 240),
        (pa.array(WORDS, pa.large_string()), 280),
        (pa.array(WORDS, pa.string_view()), 240),
        (pa.array(WORDS).dictionary_encode(), 240),
        (pa.array([[0] * 20] * 10_000, pa.list_view(pa.uint8())), 240),
        (pa.array([[0] * 20] * 10_000, pa.list_(pa.uint8())), 240),
        (pa.array([[0] * 20] * 10_000, pa.list_(pa.uint8(), 20)), 200),
        (pa.array([{"a": 1, "b": word} for word in WORDS]), 320),
        (pa.array([[("k", 1.0)]] * 10_000, pa.map_(pa.string(), pa.float64())), 170),
        (pa.array([True] * 10_000), 2),
        (pa.nulls(10_000), 0),
        (pa.array([b"abc"] * 10_000, pa.binary(3)), 30),
        (pa.array([decimal.Decimal(1)] * 10_000), 160),
        (pa.array([datetime.date(2024, 1, 1)] * 10_000), 40),
        (pa.array([(1, 2, 3)] * 10_000, pa.month_day_nano_interval()), 160),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_a_slice_weighs_its_own_rows(whole, expected):
    x = whole.slice(5003, 10)
    assert size(x) == size(pa.chunked_array([x[:3], x[3:3], x[3:]])) == expected
    assert (
        size(pa.record_batch({"a": x})) == size(pa.table({"a": whole}).slice(5003, 10)) == expected
    )
    assert size(x[:0]) == 0


def test_a_shared_dictionary_counts_once():
    x = pa.array(WORDS).dictionary_encode().slice(0, 10)
    assert size(pa.chunked_array([x, x, x])) == 200 + 3 * 40
    other = pa.array(WORDS[:10]).dictionary_encode()
    assert size(pa.chunked_array([x, other])) == 2 * 240


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (with_nulls(pa.array(["abc", "de"]), [False, True]), 8 + 2),
        (with_nulls(pa.array([[1, 2], [3]]), [False, True]), 8 + 8),
        (run_ends().slice(4, 3), 2 * (8 + 8)),
        (sparse_union().slice(1), 3 + 8 + 8 + 2),
        (dense_union().slice(1), 3 + 8 + 8 + 2),
        (tensors(), 16),
        (pa.scalar(1.5), 8),
        (pa.scalar("é"), 2),
        (pa.scalar([1, 2]), 16),
        (pa.scalar(None, pa.int64()), 0),
        (pa.array(WORDS).dictionary_encode()[3], 24),
        (pa.py_buffer(b"abc"), 3),
        (pa.Tensor.from_numpy(np.zeros((2, 3))), 48),
        (pa.chunked_array([], pa.string()), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_payload(x, expected):
    assert size(x) == expected


def test_schemas_that_differ_are_told_apart():
    for _ in range(2):
        for width in range(1, 40):
            assert size(pa.table({"a": pa.array([bytes(width)], pa.binary(width))})) == width


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (pa.array([1.0, None]), (0, 0, 1, None)),
        (pa.array([None, None], pa.float64()), (0, 0, 2, None)),
        (pa.array([1, None]), (0, 0, 1, None)),
        (pa.array(np.array([1, NAN], "f2")), (1, 0, 0, "[1]")),
        (with_nulls(pa.array([NAN, 1.0, INF]), [False, True, True]), (0, 1, 1, "[2]")),
        (pa.array([[NAN], [], None, [1.0, INF]]).slice(1), (0, 1, 1, "[2][1]")),
        (with_nulls(pa.array([[NAN], [1.0, INF]]), [False, True]), (0, 1, 1, "[1][1]")),
        (pa.array([{"a": NAN, "b": 1.0}, {"a": 1.0, "b": INF}]).slice(1), (0, 1, 0, "[0].b")),
        (
            pa.StructArray.from_arrays([[NAN], [INF]], ["a", "b"], mask=pa.array([True])),
            (0, 0, 1, None),
        ),
        (
            pa.array([[("a", NAN)], [("b", INF)]], pa.map_(pa.string(), pa.float64())).slice(1),
            (0, 1, 0, "[0][0].value"),
        ),
        (pa.DictionaryArray.from_arrays([1, 1], [NAN, 1.0]), CLEAN),
        (pa.DictionaryArray.from_arrays([1, None, 0, 0, 2], [NAN, 1.0, None]), (2, 0, 2, "[2]")),
        (run_ends().slice(4, 3), (2, 0, 1, "[1]")),
        (pa.RunEndEncodedArray.from_arrays([10**12], pa.array([1.0])), CLEAN),
        (sparse_union().slice(1), (0, 1, 1, "[2]")),
        (dense_union().slice(1), (0, 1, 1, "[2]")),
        (tensors(), (1, 0, 0, "[1][1]")),
        (tensors()[1], (1, 0, 0, "[1]")),
        (pa.chunked_array([[1.0], [], [None, NAN]]), (1, 0, 1, "[2]")),
        (pa.table({"id": [None, 1], "dep_delay": [1.0, NAN]}), (1, 0, 1, "dep_delay[1]")),
        (pa.record_batch({"a b": [INF]}), (0, 1, 0, "['a b'][0]")),
        (pa.scalar(NAN), (1, 0, 0, "")),
        (pa.scalar({"w": [1.0, INF]}), (0, 1, 0, "w[1]")),
        (pa.scalar(None, pa.float32()), (0, 0, 1, None)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scan(x, expected):
    assert scan(x) == expected


def test_positions_and_memory_in_long_columns():
    values = np.zeros(4_000_000)
    values[[0, -2]] = NAN
    floats = with_nulls(pa.array(values), np.arange(len(values)) > 0)
    lists = pa.FixedSizeListArray.from_arrays(pa.array(values), 100)
    lists = with_nulls(lists, np.arange(len(lists)) % 2 == 1)
    structs = pa.StructArray.from_arrays([floats], ["w"])
    assert scan(floats) == (1, 0, 1, "[3999998]")
    assert scan(lists) == (1, 0, 20_000, "[39999][98]")
    assert scan(structs) == (1, 0, 1, "[3999998].w")

    default = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    pa.set_memory_pool(pool)
    try:
        peak = max(peak_mib(count_nonfinite, x) for x in (floats, lists, structs))
    finally:
        pa.set_memory_pool(default)
    assert peak + pool.max_memory() / 2**20 < 8


def test_a_column_that_cannot_be_read_hides_no_other():
    mask = pa.array([True, False, False, False])
    unions = pa.StructArray.from_arrays([sparse_union()], ["u"], mask=mask)
    table = pa.table({"unions": unions, "w": [0, 0, 0, NAN]})
    found = count_nonfinite(table)
    assert (found.nan, found.path, found.unscanned) == (1, "w[3]", "pyarrow.lib.ChunkedArray")
    assert refusal(table) == "pyarrow.lib.Table"


def test_rows():
    batch = pa.record_batch({"a": [1, 2, 3]})
    assert table_rows(batch) == table_rows(pa.table(batch)) == 3
    assert table_rows(batch["a"]) is table_rows(np.zeros((2, 2))) is table_rows([1]) is None


@pytest.mark.parametrize("method", ["payload", "pickle", "arrow"])
def test_a_reader_is_not_consumed(method):
    reader = pa.table({"a": [1]}).to_reader()
    assert refusal([reader], method) == "pyarrow.lib.RecordBatchReader"
    assert reader.read_all().num_rows == 1
