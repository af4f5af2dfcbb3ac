import datetime

import pytest

from pipestats.measure import count_nonfinite, table_rows
from tests.measure.helpers import INF, NAN, refusal, scan, size

pl = pytest.importorskip("polars")

WORDS = [f"{n:020}" for n in range(1000)]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pl.repeat(1.0, 1000, eager=True), 8000),
        (pl.Series([1, None], dtype=pl.UInt16), 4),
        (pl.Series([True] * 16), 2),
        (pl.Series([datetime.date(2024, 1, 1)]), 4),
        (pl.Series(WORDS)[500:510], 200),
        (pl.Series(WORDS, dtype=pl.Categorical)[500:510], 240),
        (pl.Series([[1, 2], None, [3]])[1:], 8),
        (pl.Series([[1.0, 2.0]], dtype=pl.Array(pl.Float32, 2)), 8),
        (pl.Series([{"a": 1, "b": "é"}]), 10),
        (pl.Series([b"abc", {"a": 1}], dtype=pl.Object), 11),
        (pl.Series([None, None]), 0),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_payload(column, expected):
    assert size(column) == size(column.to_frame("a")) == expected


def test_a_constant_column():
    frame = pl.DataFrame({"a": range(1000)}).with_columns(b=pl.lit(NAN))
    assert (size(frame), scan(frame)) == (16_000, (1000, 0, 0, "b[0]"))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pl.Series([1.0, None, NAN]), (1, 0, 1, "[2]")),
        (pl.Series(["a", None]), (0, 0, 1, None)),
        (pl.Series([[NAN], None, [1.0, None, INF]])[1:], (0, 1, 2, "[1][2]")),
        (pl.Series([{"s": "a", "x": 1.0}, {"s": None, "x": NAN}]), (1, 0, 1, "[1].x")),
        (pl.Series([{"x": NAN}], dtype=pl.Object), (1, 0, 0, "[0].x")),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_scan(column, expected):
    assert scan(column) == expected
    *counts, path = expected
    assert scan(column.to_frame("w")) == (*counts, path and f"w{path}")


def test_chunks_stay_apart():
    part = pl.DataFrame({"a": [1.0, NAN], "b": ["x", "yz"]})
    frame = pl.concat([part, part], rechunk=False)
    column = frame["a"]
    assert (size(frame), scan(frame), table_rows(frame)) == (38, (2, 0, 0, "a[1]"), 4)
    assert size(frame, "arrow") > size(column, "arrow") > size(column) == 32
    assert size(frame, "pickle") > size(column, "pickle") > 32
    assert frame.n_chunks("all") == [2, 2]
    assert column.n_chunks() == 2


@pytest.mark.parametrize("method", ["payload", "pickle", "arrow"])
def test_a_lazy_frame_is_not_collected(method):
    lazy = pl.LazyFrame({"a": [1]}).map_batches(lambda _: pytest.fail("it was collected"))
    assert refusal(lazy, method) == count_nonfinite(lazy).unscanned
    assert table_rows(lazy) is None
