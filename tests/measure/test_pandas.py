import numpy as np
import pyarrow as pa
import pytest

from pipestats.measure import QUICK_SIZES, table_rows
from pipestats.measure.blocks import BLOCK
from tests.measure.helpers import CLEAN, INF, NAN, scan, size

pd = pytest.importorskip("pandas")

WORDS = [f"{n:020}" for n in range(10_000)]


def nullable_with_nan():
    return pd.arrays.FloatingArray(np.array([NAN, 1.0, NAN]), np.array([True, False, False]))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series(np.zeros(10, "f4")), 40),
        (pd.Series(WORDS, dtype=object), 200_000),
        (pd.Series(WORDS), 200_000),
        (pd.Series([*WORDS, None], dtype="string[python]"), 200_000),
        (pd.Series([*WORDS, None], dtype="string[pyarrow]"), 200_000),
        (pd.Series([[bytes(2**20)]]), 2**20),
        (pd.Series(WORDS, dtype="category")[:10], 10 * 2 + 200),
        (pd.Series([None, "abc"], dtype="category")[:1], 1),
        (pd.Series([1, None], dtype="Int32"), 10),
        (pd.Series(pd.date_range("2024", periods=3)), 24),
        (pd.Series(pd.date_range("2024", periods=3, tz="UTC")), 24),
        (pd.Series(pd.period_range("2024", periods=3, freq="D")), 24),
        (pd.Series(pd.interval_range(0, 3)), 48),
        (pd.Series(pd.arrays.SparseArray([0.0, 1.0, 0.0], fill_value=0.0)), 12),
        (pd.Series([[1, 2]], dtype=pd.ArrowDtype(pa.list_(pa.int64()))), 16),
        (pd.Series([], dtype="category"), 0),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_payload(column, expected):
    assert size(column) == size(column.array) == size(column.to_frame()) == expected


def test_the_index_is_left_out():
    frame = pd.DataFrame({"nbytes": range(10_000), "b": 0.5}, index=WORDS)
    assert size(frame) == 160_000
    assert frame.loc[WORDS[5], "b"] == 0.5
    assert size(frame) == 160_000


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (pd.Index(["ab", "c"]), 3),
        (pd.RangeIndex(5), 40),
        (pd.MultiIndex.from_tuples([(1, "ab")]), 10),
        (pd.Timestamp("2024"), 8),
        (pd.Timedelta(1), 8),
        (pd.Period("2024"), 8),
        (pd.Interval(0, INF), 16),
        (pd.NA, 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_indexes_and_scalars(x, expected):
    assert size(x) == expected
    assert scan(x)[:2] == (0, 0)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([1.0, NAN], index=[5, 6]), (1, 0, 0, "[1]")),
        (pd.Series([1.0, None], dtype="Float64"), (0, 0, 1, None)),
        (pd.Series(nullable_with_nan()), (1, 0, 1, "[2]")),
        (pd.Series([True, None], dtype="boolean"), (0, 0, 1, None)),
        (pd.Series([None, pd.NA, pd.NaT, [INF]], dtype=object), (0, 1, 3, "[3][0]")),
        (pd.Series(["a", None]), (0, 0, 1, None)),
        (pd.Series(["a", None], dtype="string[python]"), (0, 0, 1, None)),
        (pd.Series(pd.to_datetime(["2024", None])), (0, 0, 1, None)),
        (pd.Series(pd.to_datetime(["2024", None], utc=True)), (0, 0, 1, None)),
        (pd.Series(["a", None], dtype="category"), (0, 0, 1, None)),
        (pd.Series([1.0, None, INF, INF], dtype="category"), (0, 2, 1, "[2]")),
        (pd.Series([1.0, INF], dtype="category")[:1], CLEAN),
        (pd.Series(["a", None, INF], dtype="category"), (0, 1, 1, "[2]")),
        (pd.Series(pd.cut([1.0], [-INF, 0, INF])), CLEAN),
        (pd.Series(pd.arrays.SparseArray([1.0, NAN, INF])), (1, 1, 0, "[1]")),
        (pd.Series(pd.arrays.ArrowExtensionArray(pa.array([None, NAN]))), (1, 0, 1, "[1]")),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_scan(column, expected):
    assert scan(column) == expected
    *counts, path = expected
    assert scan(column.to_frame("w")) == (*counts, path and f"w{path}")


def test_positions_past_the_first_block():
    values = np.zeros(BLOCK + 5)
    values[-1] = INF
    for dtype in ("category", "Float64", pd.SparseDtype(float, 0.0)):
        assert scan(pd.Series(values).astype(dtype)) == (0, 1, 0, f"[{BLOCK + 4}]")


def test_frames_with_odd_columns():
    values = [[1.0, NAN]]
    assert scan(pd.DataFrame(values)) == (1, 0, 0, "[1][0]")
    assert scan(pd.DataFrame(values, columns=["a", "a"])) == (1, 0, 0, "a[0]")
    assert size(pd.DataFrame([["x", "yz"]], columns=["a", "a"])) == 3
    assert size(pd.DataFrame()) == 0


def test_rows():
    class Frame(pd.DataFrame):
        pass

    frame = Frame({"a": [1, 2, 3]})
    assert (size(frame), table_rows(frame), table_rows(frame["a"])) == (24, 3, None)
    assert Frame not in QUICK_SIZES


def test_the_arrow_size_keeps_nan_and_leaves_out_the_index():
    frame = pd.DataFrame({"a": [1.0, NAN], "b": pd.array([1, None], "Int64")}, index=["x", "y"])
    assert size(frame, "arrow") == size(pa.table({"a": [1.0, NAN], "b": [1, None]}), "arrow")
