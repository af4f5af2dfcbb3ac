"""`fields=True`: the figures, for each kind of element."""

import array
import dataclasses
import datetime
import decimal
import itertools
import math
import multiprocessing
import os
import signal
import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from google.protobuf import duration_pb2
from PIL import Image

import pipestats as ps
from examples import flights
from pipestats import measure
from pipestats.measure.fields.flatten import flatten
from pipestats.stats.fields import MOST_FIELDS
from pipestats.stats.signs import Signs
from pipestats.wrap.fields.collector import MOST_HELD, Collector

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def fields(watch, stats):
    def read(elements, tag="s", **options):
        assert len(list(watch(elements, tag, fields=True, size=None, **options))) > 0
        assert stats(tag).failures == 0
        return stats(tag).fields

    return read


@pytest.fixture(scope="module")
def table():
    return pa.Table.from_batches(flights.read_flights())


def check_ranks(field, values):
    ordered = np.sort(values)
    for q in np.linspace(0.01, 0.99, 25):
        ranks = [ordered.searchsorted(field.quantile(q), side) for side in ("left", "right")]
        assert ranks[0] / len(ordered) - 0.02 <= q <= ranks[1] / len(ordered) + 0.02


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize("shape", [(), (20,), (28, 28), (2000,), (3, 32, 32)], ids=str)
def test_arrays_that_wait_for_others_are_counted_as_they_were(fields, stats, shape, dtype):
    whole = np.random.default_rng(0).uniform(1, 200, (300, *shape)).astype(dtype)
    whole.reshape(300, -1)[123, -1] = 250
    if has_nan := dtype == "float32":
        whole.reshape(300, -1)[200, 0] = math.nan

    def in_one_buffer():
        buffer = np.empty(shape, dtype)
        for buffer[...] in whole:
            yield buffer

    field = fields(in_one_buffer(), on_nonfinite="count")[""]
    finite, signs = whole[whole == whole].astype(float), stats().section(Signs).by_path[""]
    assert (field.count, field.nan, stats().nan) == (whole.size, has_nan, has_nan)
    assert (field.min, field.max, field.shapes) == (finite.min(), 250, {shape: 300})
    assert (field.mean, field.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-9)
    assert field.distinct == pytest.approx(len(np.unique(finite)), rel=0.05)
    check_ranks(field, finite)
    assert signs.highest.at.index == 123
    if len(shape) <= 1 and not has_nan:
        assert signs.tallies["descents"] == np.count_nonzero(np.diff(finite) < 0)


def test_short_lists_keep_their_lengths(fields):
    lengths = [5] * 40 + [0, 7, 2000] * 10
    field = fields([{"ids": list(range(length))} for length in lengths])["ids"]
    assert (field.lengths.count, field.lengths.sum) == (70, sum(lengths))
    assert (field.count, field.max) == (sum(lengths), 1999)


@pytest.mark.parametrize("form", ["arrow", "pandas", "polars", "dicts"])
def test_flights_figures_equal_pandas(fields, table, form):
    table = table.slice(0, 20_000) if form == "dicts" else table
    batches = table.combine_chunks().to_batches(10_000)
    convert = {"arrow": lambda b: b, "pandas": pa.RecordBatch.to_pandas, "polars": pl.from_arrow}
    found = fields(table.to_pylist() if form == "dicts" else map(convert[form], batches))
    frame = table.to_pandas()
    assert list(found) == list(frame)
    for name, column in frame.items():
        field, known = found[name], column.dropna()
        assert (field.count, field.nulls + field.nan) == (len(column), len(column) - len(known))
        assert field.distinct == pytest.approx(known.nunique(), rel=0.05)
        if name == "time_hour":
            known = (known - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        if pd.api.types.is_numeric_dtype(known):
            assert (field.min, field.max) == (known.min(), known.max())
            assert (field.mean, field.std) == pytest.approx((known.mean(), known.std(ddof=0)))
            check_ranks(field, known)
        else:
            assert (field.lengths.sum, field.counts) == (known.str.len().sum(), None)
    assert found["month"].counts == frame["month"].value_counts().to_dict()


@pytest.mark.parametrize("order", [np.array, np.sort])
@pytest.mark.parametrize("size", [1, 100, 5000])
def test_values_far_from_zero(fields, order, size):
    values = order(np.random.default_rng(0).normal(1013, 7, 30_000 if size == 1 else 300_000))
    field = fields(values.tolist() if size == 1 else values.reshape(-1, size))[""]
    assert (field.mean, field.std) == pytest.approx((values.mean(), values.std()), rel=1e-9)
    assert field.distinct == pytest.approx(len(values), rel=0.05)
    check_ranks(field, values)


@pytest.mark.parametrize(("center", "dtype"), [(0, "f4"), (1013, "f4"), (100, "u1"), (0, "f2")])
def test_large_arrays(fields, center, dtype):
    images = np.random.default_rng(0).normal(center, 7, (24, 3, 128, 128)).astype(dtype)
    images[:, 0] += 20
    field, exact = fields(list(images))[""], images.astype(float).ravel()
    assert (field.count, field.min, field.max) == (images.size, exact.min(), exact.max())
    assert (field.mean, field.std) == pytest.approx((exact.mean(), exact.std()), rel=1e-5)
    assert (field.shapes, field.dtypes) == ({(3, 128, 128): 24}, {images.dtype.name: 24})
    check_ranks(field, exact)


def test_paths_and_kinds_of_value(fields):
    @dataclasses.dataclass
    class Meta:
        w: float
        day: datetime.date

    record = {
        "meta": Meta(0.5, datetime.date(1970, 1, 2)),
        "boxes": [{"area": 2.0}, {"area": math.nan}, {"area": None}],
        "ids": [5, 6, 7],
        "text": "héllo",
        "pair": (True, np.array([[1, np.inf]])),
        "image": Image.new("RGB", (4, 2), (1, 2, 3)),
        "two words": np.ma.array([1, 2], mask=[0, 1]),
    }
    found = fields([record] * 2)
    assert list(found) == [
        *("meta.w", "meta.day", "boxes[].area", "boxes", "ids", "text", "pair[0]", "pair[1]"),
        *("image", "['two words']"),
    ]
    area, ids, text = found["boxes[].area"], found["ids"], found["text"]
    assert (area.count, area.nulls, area.nan, area.mean, area.dtypes) == (6, 2, 2, 2, {"float": 2})
    assert (ids.lengths.max, ids.counts, found["boxes"].lengths.sum) == (3, {5: 2, 6: 2, 7: 2}, 6)
    assert (text.lengths.max, text.distinct, math.isnan(text.min)) == (5, 1, True)
    assert (found["pair[0]"].counts, found["pair[1]"].inf) == ({True: 2}, 2)
    assert (found["image"].shapes, found["image"].mean) == ({(2, 4, 3): 2}, 2)
    assert (found["meta.day"].min, found["['two words']"].nulls) == (86400, 2)


def test_nested_arrow_columns(fields):
    rows = [{"m": {"w": 1.5}, "ids": [1, 2], "boxes": [{"area": 3}]}, {"m": None, "ids": None}]
    found = fields([pa.Table.from_pylist(rows)])
    assert (found["m.w"].nulls, found["ids"].lengths.sum, found["boxes[].area"].max) == (1, 2, 3)


def test_tensors_and_what_cannot_be_read(fields, tmp_path):
    torch = pytest.importorskip("torch")
    Image.new("L", (3, 2)).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as lazy:
        x = torch.ones(2, 2, requires_grad=True)
        far = torch.ones(5, device="meta")
        found = fields([{"x": x, "half": x.bfloat16(), "far": far, "lazy": lazy}])
        assert lazy.tile
    assert (found["x"].mean, found["half"].dtypes) == (1, {"bfloat16": 1})
    assert (found["far"].count, found["far"].shapes, found["lazy"].count) == (0, {(5,): 1}, 0)


class Label(int):
    pass


def objects(*items):
    return pd.DataFrame({"a": pd.Series(items, dtype=object)})


UNION = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array(["a"])])
KINDS = {  # an element, a path, and that field's count, missing values and maximum
    "protobuf zero": (duration_pb2.Duration(seconds=3), "nanos", 1, 0, 0),
    "sparse": (scipy.sparse.csr_array(np.eye(3) * 2), "", 3, 0, 2),
    "sparse column": (pd.Series(pd.arrays.SparseArray([math.nan, 2])), "", 2, 1, 2),
    "nullable": (pd.Series([2, None], dtype="Int8"), "", 2, 1, 2),
    "mixed categories": (pd.Series(pd.Categorical(["a", 2])), "", 2, 0, 2),
    "periods": (pd.period_range("1970-01-02", periods=1), "", 1, 0, 86400),
    "column of lists": (objects([1], [2, None]), "a", 3, 1, 2),
    "column of records": (objects({"w": 1}, {"w": 2}), "a.w", 2, 0, 2),
    "repeated columns": (pd.DataFrame([[1, 2]], columns=["a", "a"]), "a", 2, 0, 2),
    "polars objects": (pl.Series([1, 2], dtype=pl.Object), "", 2, 0, 2),
    "map": (pa.array([[("k", 2)], None], pa.map_(pa.string(), pa.int8())), "[].value", 1, 0, 2),
    "beside a union": (pa.table({"u": UNION, "n": [2]}), "n", 1, 0, 2),
    "Arrow scalar": (pa.scalar(2), "", 1, 0, 2),
    "big-endian": (np.arange(5, dtype=">f4")[2::-2], "", 2, 0, 2),
    "months": (np.array([0, "NaT"], "m8[M]"), "", 2, 1, 0),
    "masked scalar": ([2, np.ma.masked] * 5, "", 10, 5, 2),
    "int subclass": ({"a": Label(2)}, "a", 1, 0, 2),
    "array.array": (array.array("f", [1, 2]), "", 2, 0, 2),
    "range": (range(3), "", 3, 0, 2),
    "set": ({1, 2}, "", 2, 0, 2),
    "signalling NaN": ([decimal.Decimal("sNaN"), 2] * 5, "", 10, 5, 2),
    "overflow": ([1e308, -1e308, 1e-300], "", 3, 0, 1e308),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_element(fields, kind):
    element, path, *expected = KINDS[kind]
    with np.errstate(all="raise"):
        field = fields([element])[path]
    assert [field.count, field.missing, field.max] == expected


def test_a_gap_marked_with_nan_is_no_type(fields):
    assert fields([objects("a", math.nan)], "frame")["a"].dtypes == {"str": 1}
    assert fields([{"a": "a"}, {"a": math.nan}], "rows")["a"].dtypes == {"str": 1}


def test_the_spread_of_tiny_values(fields):
    values = np.random.default_rng(0).random((200, 200), "f4") * np.float32(1e-30)
    assert fields([values])[""].std == pytest.approx(values.astype(float).std(), abs=0, rel=1e-5)


def test_nothing_lazy_is_loaded_or_expanded(fields):
    class StandIn:
        __class__ = property(lambda self: pytest.fail("It was loaded."))

    class Download(os.PathLike):
        def __fspath__(self):
            pytest.fail("It was downloaded.")

    cycle = {"a": StandIn(), "b": Download(), "c": np.broadcast_to(1.0, (10**6, 10**6))}
    cycle["again"] = cycle
    assert [field.count for field in fields([cycle]).values()] == [0, 0, 0]


def test_long_texts_are_not_held_by_the_thousand(watch, monkeypatch):
    monkeypatch.setattr("pipestats.wrap.fields.collector._FREE_SECONDS", -1000)
    monkeypatch.setattr("pipestats.wrap.fields.collector._MOST_TEXT", 10**6)
    blobs = watch(({"blob": bytes(10**5)} for _ in range(500)), fields=True)
    next(iter(blobs))
    tracemalloc.start()
    try:
        assert sum(1 for _ in blobs) and tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_only_an_element_that_may_be_bad_is_also_scanned(watch, stats, monkeypatch):
    scanned, scan = [], measure.scan_later
    monkeypatch.setattr(measure, "scan_later", lambda x: scanned.append(x) or scan(x))
    good, bad = np.ones((200, 200), "f4"), np.full((200, 200), np.inf)
    elements = [(good, 1), (bad, 1), (good, math.inf), (good, None), (good, np.array([math.nan]))]
    list(watch(elements, fields=True, on_nonfinite="count"))
    assert (len(scanned), stats().inf, stats().nan, stats().nulls) == (4, 40_001, 1, 1)


def test_extreme_numbers(fields):
    found = fields([{"big": 2**62 + n, "huge": 1e300 * n, "long": 10**400} for n in (1, -1)])
    assert (found["big"].min, found["huge"].max, found["big"].distinct) == (2**62 - 1, 1e300, 2)


def test_a_buffer_that_is_used_again_counts_as_it_was(fields):
    def reusing():
        row, buffer = {}, np.zeros(3)
        for n in range(2000):
            buffer[:] = n
            row.update(n=n, **({"a": buffer} if n % 2 else {}))
            yield row

    found = fields(reusing())
    assert (found["n"].mean, found["a"].min, found["a"].max) == (999.5, 1, 1999)


def test_threads_and_workers_merge_and_all_is_saved(agg, watch, stats):
    data = watch([{"n": n, "text": "secret" * (n % 3)} for n in range(3000)], fields=True)
    early = agg.snapshot()
    context = multiprocessing.get_context("fork")
    for reader in (context.Process, context.Process, threading.Thread):
        one = reader(target=list, args=(data,))
        one.start(), one.join()
        early = early if early["s"].elements else agg.snapshot()
    n, saved = stats().fields["n"], agg.snapshot().to_json()
    assert (n.count, n.mean, n.distinct) == (9000, 1499.5, pytest.approx(3000, rel=0.05))
    assert ps.Snapshot.from_json(saved)["s"] == stats() and "secret" not in saved
    window = (agg.snapshot() - early)["s"].fields["n"]
    assert (window.count, window.mean, window.std) == pytest.approx((6000, n.mean, n.std))


def test_a_killed_worker_loses_at_most_the_buffer(watch, stats):
    def read():
        for n in watch(range(10**6), fields=True):
            if n == 20_000:
                os.kill(os.getpid(), signal.SIGKILL)

    worker = multiprocessing.get_context("fork").Process(target=read)
    worker.start(), worker.join()
    assert 20_001 - MOST_HELD <= stats().fields[""].count <= 20_001


def test_a_thousand_columns_fit_and_ids_as_keys_get_one_warning(fields):
    assert len(fields([{f"c{n}": n for n in range(1000)}] * 3, "wide")) == 1000
    with pytest.warns(ps.PipestatsWarning, match="ids used as the keys") as caught:
        found = fields([{f"id{n}_{k}": 1 for k in range(50)} for n in range(60)])
    assert (len(found), len(caught)) == (MOST_FIELDS, 1)


def test_values_that_are_not_read_have_no_distinct_count(fields):
    assert fields([pa.table({"at": pa.array([1, 2], pa.time32("s"))})])["at"].distinct is None


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_an_image_whose_pixels_are_not_read_has_the_same_form(mode):
    image = Image.new(mode, (4, 2))
    (read,), (unread,) = flatten(image)[""], flatten(image, pixels=False)[""]
    assert (unread.dtype, unread.shape) == (read.dtype, read.shape) == ("uint8", np.shape(image))
    assert unread.numbers is None and read.numbers.size == 8 * len(mode)


@pytest.mark.parametrize("count", [2000, 3000, 5000, 8000])
def test_distinct_is_never_above_the_count(agg, count):
    list(ps.watch([np.arange(count) + 0.5], "s", aggregator=agg, fields=True))
    assert 0.95 * count <= agg.snapshot()["s"].fields[""].distinct <= count


@pytest.mark.parametrize("form", [dict, lambda row: pa.Table.from_pylist([row])])
def test_long_names_that_begin_alike_stay_apart(agg, watch, form):
    question = "How satisfied were you with " * 4
    list(watch([form({question + "the food": 1, question + "the room": 5})], "x", fields=True))
    assert [field.max for field in agg.snapshot()["x"].fields.values()] == [1, 5]


@pytest.mark.parametrize("center", [0.1, 0.3, 0.7, 1013.3])
@pytest.mark.parametrize("share", [0.001, 0.011, 0.06, 0.5])
def test_a_large_array_that_is_mostly_constant(agg, watch, center, share):
    image = np.where(np.random.default_rng(0).random((3, 224, 224)) < share, 0, center).astype("f4")
    list(watch([image], "x", fields=True))
    field = agg.snapshot()["x"].fields[""]
    assert field.mean == pytest.approx(image.mean(dtype="f8"), rel=2e-6)
    assert field.std == pytest.approx(image.std(dtype="f8"), rel=3e-5)


def _changing_rows():
    for n in range(600):
        row = {"a": n if n % 97 else None, "b": n / 2 if n != 300 else "text"}
        if n % 150 == 149:
            row = dict(reversed(row.items()))
        yield row | {"c": [n]} if n == 590 else row | {"c": np.float32(1)} if n == 400 else row


@pytest.mark.parametrize("scan", ["off", "count"])
def test_the_shortcut_for_like_rows_changes_no_figure(scan, monkeypatch, clock):
    def read():
        agg = ps.InMemoryAggregator()
        list(ps.watch(_changing_rows(), "s", aggregator=agg, fields=True, on_nonfinite=scan))
        return agg.snapshot()["s"]

    monkeypatch.setattr("pipestats.wrap.fields.collector._FREE_SECONDS", -1000)
    taken, add_row = [], Collector.add_row
    monkeypatch.setattr(Collector, "add_row", lambda *a: taken.append(add_row(*a)) or taken[-1])
    quick = read()
    monkeypatch.setattr(Collector, "add_row", lambda *_: False)
    plain = read()
    assert sum(taken) > 500 if scan == "off" else quick.nulls == 7
    assert (quick.fields, quick.sections["signs"]) == (plain.fields, plain.sections["signs"])
    assert quick.fields["b"].dtypes == {"float": 599, "str": 1}
    assert (quick.fields["a"].nulls, quick.fields["c"].count) == (7, 2)


@pytest.mark.parametrize("start", ["reset", "fork"])
def test_rows_after_a_fresh_start_go_to_the_new_collector(start, monkeypatch):
    monkeypatch.setattr("pipestats.wrap.fields.collector._FREE_SECONDS", -1000)
    with ps.auto() as stats:
        rows = ps.watch(({"n": n} for n in range(200)), "s", fields=True)
        list(itertools.islice(rows, 100))
        if start == "reset":
            ps.reset()
            list(rows)
        else:
            worker = multiprocessing.get_context("fork").Process(target=list, args=(rows,))
            worker.start(), worker.join()
        field = stats.snapshot()["s"].fields["n"]
    assert (field.count, field.max) == (100 if start == "reset" else 200, 199)
