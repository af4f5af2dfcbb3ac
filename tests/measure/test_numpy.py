import numpy as np
import pytest

from pipestats.measure import count_nonfinite, sizeof
from pipestats.measure.blocks import BLOCK
from tests.measure.helpers import CLEAN, INF, NAN, peak_mib, refusal, scan, size

FLOATS = ["f2", "f4", "f8", "g", "c8", "c16", "G", ">f2", ">f4", ">f8", ">c8"]


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.zeros(1000, "f4")[:10], 40),
        (np.zeros(1000, "f4")[::10], 400),
        (np.broadcast_to(np.zeros(10, "f4"), (100, 10)), 4000),
        (np.zeros(10, "M8[s]"), 80),
        (np.zeros(10, ">i2"), 20),
        (np.zeros(10, "V3"), 30),
        (np.zeros((0, 3), "U5"), 0),
        (np.zeros(10, np.dtype("u1,f8", align=True)), 90),
        (np.zeros(10, np.dtype("u1,f8", align=True))[0], 9),
        (np.array([("é", [1, 2], b"abc")], [("a", "U9"), ("b", "2f4"), ("c", "O")]), 13),
        (np.array(["a" * 1000, "b"], object), 1001),
        (np.array([[1, "é"], [None, np.zeros(2)]], object).T, 26),
        (np.array(["a", "hello"], "U"), 6),
        (np.array(["a", "hello"], "S"), 6),
        (np.array([["é€😀", "a\0b"]], ">U4").T, 12),
        (np.array("é"), 2),
        (np.ma.masked_array(np.zeros(10), mask=[True] + [False] * 9), 90),
        (np.ma.masked_array(np.zeros(10)), 80),
        (np.zeros(3, "u1,f8").view(np.recarray), 27),
        (np.float32(1), 4),
        (np.float64(1), 8),
        (np.int16(1), 2),
        (np.bool_(True), 1),
        (np.complex64(1), 8),
        (np.str_("é"), 2),
        (np.bytes_(b"abc"), 3),
        (np.datetime64("2024"), 8),
        (np.timedelta64(1, "s"), 8),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_payload(x, expected):
    assert size(x) == size({"a": x}) == size([x]) == expected


@pytest.mark.skipif(np.__version__ < "2", reason="StringDType came with numpy 2")
def test_variable_width_strings():
    assert size(np.array(["a" * 1000, "b"], "T")) == 1001
    x = np.array(["é", NAN], np.dtypes.StringDType(na_object=NAN))
    assert (size(x), scan(x)) == (2, (0, 0, 1, None))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [5, 5000, BLOCK + 7])
def test_every_float_dtype(dtype, columns):
    x = np.ones((3, columns), dtype)
    assert scan(x) == CLEAN
    x[1, -1], x[2, 0], x[2, 1] = -INF, NAN, INF
    assert scan(x) == (1, 2, 0, f"[1, {columns - 1}]")
    assert count_nonfinite(x).kind == "inf"
    assert scan(x.T) == (1, 2, 0, "[0, 2]")
    assert count_nonfinite(x.T).kind == "nan"
    assert scan(x[::-1, 1:]) == (0, 2, 0, "[0, 0]")
    assert scan(x[2, 0]) == scan(x[2, 0, ...]) == (1, 0, 0, "")
    assert scan(x[:0]) == CLEAN


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [3, 20_000])
def test_extreme_values_are_no_alarm(dtype, length):
    info = np.finfo(np.dtype(dtype).newbyteorder("="))
    for value in (info.max, info.min, info.tiny):
        assert scan(np.full(length, value, dtype)) == CLEAN
        assert scan(np.full(1, value, dtype)[0]) == CLEAN


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize("length", [20_000, 20_001])
def test_a_lone_infinity_among_zeros_is_found_anywhere(dtype, length):
    for at in (0, 9_999, 10_000, 10_001, length - 1):
        x = np.zeros(length, dtype)
        x[at] = -INF
        assert scan(x) == (0, 1, 0, f"[{at}]")


@pytest.mark.parametrize("length", [1, 20_000])
def test_a_signalling_nan_raises_nothing(length):
    x = np.full(length, 0x7F800001, "u4").view("f4")
    assert scan(x) == (length, 0, 0, "[0]")
    assert scan(x[0]) == (1, 0, 0, "")


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.array([1, complex(2, INF), complex(INF, NAN)]), (1, 1, 0, "[1]")),
        (np.array(["NaT", "2024"], "M8[s]"), (0, 0, 1, None)),
        (np.timedelta64("NaT", "s"), (0, 0, 1, None)),
        (np.array(["nan"]), CLEAN),
        (np.array([[None, 1], [{"w": NAN}, INF]], object), (1, 1, 1, "[1, 0].w")),
        (np.array([(1, [0, 0]), (2, [0, NAN])], [("i", "u1"), ("w", "2f4")]), (1, 0, 0, "w[1, 1]")),
        (np.ma.masked_array([NAN, 1, INF], [1, 0, 0]), (0, 1, 1, "[2]")),
        (np.ma.masked_array([NAN, NAN], [1, 1]), (0, 0, 2, None)),
        (np.ma.masked_array([NAN]), (1, 0, 0, "[0]")),
        (np.ma.masked_array([1, 2], [1, 0]), (0, 0, 1, None)),
        (np.ma.masked_array(np.array([NAN, NAN], object), [1, 0]), (1, 0, 1, "[1]")),
        (np.ma.masked_array(np.array(["NaT", "NaT"], "M8[s]"), [1, 0]), (0, 0, 2, None)),
        (np.ma.masked_array(np.array([(NAN, INF)], "f4,f4"), [(1, 0)]), (0, 1, 1, "f1[0]")),
        (np.ma.masked, (0, 0, 1, None)),
        (np.array([[0, NAN]]).view(np.matrix), (1, 0, 0, "[0, 1]")),
        (np.broadcast_to([0, NAN], (10**12, 2)), (10**12, 0, 0, "[0, 1]")),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_scan(x, expected):
    assert scan(x) == expected


def test_a_memmap(tmp_path):
    np.save(tmp_path / "x.npy", np.array([0, NAN], "f4"))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert (size(x), scan(x)) == (8, (1, 0, 0, "[1]"))


def test_an_archive_is_not_read(tmp_path):
    np.savez(tmp_path / "x.npz", a=np.zeros(3))
    with np.load(tmp_path / "x.npz") as archive:
        assert refusal(archive).endswith("NpzFile")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_ml_dtypes(name):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), name))
    x = np.array([1, NAN, -INF], "f4").astype(dtype)
    assert size(x) == 3 * size(x[0]) == 3 * dtype.itemsize
    assert scan(x) == scan(x.astype("f4"))
    assert scan(x[1]) == (1, 0, 0, "")
    assert scan(x[:1]) == CLEAN


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4"])
@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, lambda x: x[:, ::2], np.ma.masked_invalid]
)
def test_a_scan_takes_little_memory(dtype, view):
    x = np.zeros((2, 10_000_000), dtype)
    x[:, ::1000] = NAN
    assert peak_mib(count_nonfinite, view(x)) < 16


def test_sizing_text_takes_little_memory():
    assert peak_mib(sizeof, np.full((1000, 1000), "é" * 8).T) < 16
