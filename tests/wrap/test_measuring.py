"""Rows, scans and findings, and what happens when measuring goes wrong."""

import itertools
import math
import pickle
import signal
import types
import warnings

import numpy as np
import pyarrow as pa
import pytest

import pipestats as ps
from pipestats import measure
from pipestats.store import this_thread

pytestmark = pytest.mark.usefixtures("either_path")

SECRET = "a private value"


def broken(element):
    raise KeyError(SECRET)


def test_rows_default_to_a_tables_rows(agg):
    batch = pa.record_batch({"x": [1, 2, 3]})
    for tag, size in (("sized", "payload"), ("bare", None)):
        list(ps.watch([b"a"] * 500 + [batch] * 10, tag, aggregator=agg, size=size))
        assert agg.snapshot()[tag].rows == 530


@pytest.mark.parametrize(
    ("size", "expected"), [("payload", 3), ("pickle", len(pickle.dumps("abc", 5))), (len, 3)]
)
def test_the_size_option(agg, size, expected):
    list(ps.watch(["abc"] * 500, "x", aggregator=agg, size=size))
    assert agg.snapshot()["x"].size_bytes.sum == 500 * expected


def test_unsized_elements_warn_once_per_type(agg):
    elements = [b"a"] * 500 + [object(), {"x": object()}, iter([])]
    with pytest.warns(ps.PipestatsWarning, match="unsized") as caught:
        assert list(ps.watch(elements, "x", aggregator=agg)) == elements
    stage = agg.snapshot()["x"]
    assert (len(caught), stage.elements, stage.unsized, stage.size_bytes.count) == (2, 503, 3, 500)


@pytest.mark.parametrize("clean", [0, 700])
def test_a_scan_counts_and_names_the_element(agg, clock, clean):
    keyed = []  # The clock stands still, so no element is named for being slow.
    bad = [
        {"id": "b", "meta": {"w": np.array([0, 1, 2, math.nan])}},
        {"id": "c", "x": [None, math.inf]},
    ]
    rows = [{"id": "a"}] * clean + bad + [{"id": "d"}]
    options = {"on_nonfinite": "count", "key": lambda row: keyed.append(row) or row["id"]}
    list(ps.watch(rows, "x", aggregator=agg, **options))
    stage = agg.snapshot()["x"]
    first, last = stage.first_nonfinite, stage.last_nonfinite
    assert (stage.nan, stage.inf, stage.nulls, len(keyed)) == (1, 1, 1, 2)
    assert (first.tag, first.index, first.key, first.path) == ("x", clean, "b", "meta.w[3]")
    assert (first.kind, first.worker) == ("nan", "main")
    assert (last.index, last.key, last.path, last.kind) == (clean + 1, "c", "x[1]", "inf")


def test_nothing_is_scanned_by_default(agg):
    list(ps.watch([math.nan], "x", aggregator=agg))
    assert (agg.snapshot()["x"].nan, agg.snapshot()["x"].scans) == (0, False)


@pytest.mark.parametrize("clean", [1, 700])
def test_raise_keeps_the_element_from_the_consumer(agg, clean):
    iterator = iter(
        ps.watch([1.0] * clean + [math.nan, 2.0], "x", aggregator=agg, on_nonfinite="raise")
    )
    seen = []
    with pytest.raises(ps.NonFiniteError, match=f'NaN in "x": element {clean}') as caught:
        seen.extend(iterator)
    assert seen == [1.0] * clean
    assert pickle.loads(pickle.dumps(caught.value)).finding.index == clean
    assert list(iterator) == [2.0]
    stage = agg.snapshot()["x"]
    assert (stage.elements, stage.errors, stage.nan) == (clean + 2, 0, 1)


def test_a_function_inside_a_dataset_takes_its_index_and_key(agg):
    decode = ps.stage(
        lambda i: math.nan if i == 7 else 0.0, "decode", aggregator=agg, on_nonfinite="count"
    )

    class Images:
        def __getitem__(self, index):
            return {"path": f"img/{index}.png", "x": decode(index)}

    dataset = ps.watch(Images(), "read", aggregator=agg, key=lambda item: item["path"])
    [dataset[index] for index in [3] * 700 + [7]]
    finding = agg.snapshot()["decode"].first_nonfinite
    assert (finding.index, finding.key) == (7, "img/7.png")


def test_a_functions_position_restarts_with_its_callers_pass(agg):
    parse = ps.stage(float, "parse", aggregator=agg, on_nonfinite="count")
    for _ in range(2):
        list(ps.watch(map(parse, ["1", "2", "nan"]), "out", aggregator=agg))
    assert [finding.index for finding in agg.snapshot()["parse"].findings] == [2, 2]


@pytest.mark.parametrize("option", ["size", "rows", "key", "by"])
def test_a_failing_function_costs_one_warning_and_no_element(agg, option):
    elements = [[math.nan] for _ in range(400)]
    watched = ps.watch(elements, "x", aggregator=agg, on_nonfinite="count", **{option: broken})
    with pytest.warns(ps.PipestatsWarning, match=f"{option}= raised KeyError") as caught:
        assert all(a is b for a, b in zip(watched, elements, strict=True))
    stage = agg.snapshot()["x"]
    assert (len(caught), stage.elements, stage.failures, stage.errors) == (1, 400, 400, 0)
    assert SECRET not in str(caught[0].message)


@pytest.mark.parametrize(
    ("option", "value"),
    [("size", -1), ("size", "3"), ("rows", 1.5), ("rows", 2**70), ("by", None), ("by", "\ud800")],
)
def test_an_unusable_answer_is_a_failure(agg, option, value):
    with pytest.warns(ps.PipestatsWarning, match=f"{option}= returned"):
        assert list(ps.watch([1], "x", aggregator=agg, **{option: lambda _: value})) == [1]
    assert agg.snapshot()["x"].failures == 1


def test_a_failing_aggregator_spares_the_others_even_where_warnings_are_errors(agg, caplog):
    class Broken(ps.StatsAggregator):
        record = staticmethod(broken)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(ps.watch(range(3), "x", aggregator=[Broken(), agg])) == [0, 1, 2]
    assert (agg.snapshot()["x"].elements, agg.snapshot()["x"].failures) == (3, 3)
    assert len(caplog.records) == 1


@pytest.mark.parametrize("before", [1, 700])
def test_the_pipelines_own_exception_passes_unchanged(agg, before):
    error = KeyError("mine")

    def fail(x):
        if x == before:
            raise error
        return x

    iterator = ps.watch(map(fail, range(before + 3)), "x", aggregator=agg)
    with pytest.raises(KeyError) as caught:
        list(iterator)
    assert caught.value is error
    assert error.__context__ is None
    assert len(list(iterator)) == 2
    stage = agg.snapshot()["x"]
    assert (stage.elements, stage.errors, agg.snapshot().in_flight) == (before + 2, 1, ())


def test_a_scan_on_a_device_is_read_later_and_names_its_own_element(agg, monkeypatch):
    waits = []

    def scan_later(element):
        return measure.PendingScan(
            lambda: False, lambda: waits.append(element) or measure.count_nonfinite(element)
        )

    monkeypatch.setattr(measure, "scan_later", scan_later)
    iterator = iter(
        ps.watch(
            [[1.0], [2.0, math.nan], [3.0]], "x", aggregator=agg, on_nonfinite="count", key=len
        )
    )
    next(iterator), next(iterator), next(iterator)
    assert not waits
    finding = agg.snapshot()["x"].first_nonfinite
    assert (finding.index, finding.key, finding.path, len(waits)) == (1, 2, "[1]", 3)


def test_a_nested_functions_position_restarts_too(agg):
    parse = ps.stage(float, "parse", aggregator=agg, on_nonfinite="count")
    load = ps.stage(lambda text: parse(text), "load", aggregator=agg)
    for _ in range(3):
        list(ps.watch(map(load, ["1"] * 40 + ["nan"]), "out", aggregator=agg))
    assert [finding.index for finding in agg.snapshot()["parse"].findings] == [40] * 3


def test_a_bulk_read_keeps_each_finding(agg, clock):
    class Bulk(list):
        def __getitems__(self, indices):
            return [math.nan for _ in indices]

    ps.watch(Bulk(), "x", aggregator=agg, on_nonfinite="count").__getitems__([10, 11, 12])
    assert [finding.index for finding in agg.snapshot()["x"].findings] == [10, 11, 12]


def test_an_element_whose_type_cannot_be_hashed_still_arrives(agg):
    class Comparing(type):
        def __eq__(cls, other):
            return cls is other

    elements = [Comparing("Odd", (), {})()] * 50
    assert list(ps.watch(elements, "x", aggregator=agg, size=None)) == elements
    assert agg.snapshot()["x"].elements == 50


class Alarming:
    """Its measuring is interrupted by a signal."""

    def ring(self, *_):
        signal.raise_signal(signal.SIGUSR1)
        return 1

    __reduce__ = ring


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": None, "on_nonfinite": "count"},
        {"size": "pickle"},
        *({"size": None, name: Alarming.ring} for name in ("size", "rows", "by")),
        {"size": None, "aggregator": types.SimpleNamespace(record=Alarming.ring)},
    ],
)
@pytest.mark.parametrize("position", [0, 30])
def test_what_a_signal_handler_raises_during_measuring_arrives(agg, options, position):
    def expire(*_):
        if next(rings) == position:
            raise TimeoutError

    rings, previous = itertools.count(), signal.signal(signal.SIGUSR1, expire)
    ps.register_type(Alarming, children=lambda x: [x.ring()])
    options = {"aggregator": agg, **options}
    element = Alarming() if options.get("size") == "pickle" else {"x": Alarming()}
    try:
        with warnings.catch_warnings(), pytest.raises(TimeoutError):
            warnings.simplefilter("ignore")  # `ring` is no valid `__reduce__`
            list(ps.watch([element] * 40, "s", **options))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not agg.snapshot().in_flight


@pytest.mark.parametrize("size", ["sampled", None])
def test_a_pool_threads_wait_for_the_gil_is_no_cost_of_measuring(agg, clock, monkeypatch, size):
    monkeypatch.setattr(this_thread(), "consumer", "train")
    others_run = lambda _: clock.sleep(1) or 1  # noqa: E731
    read = ps.stage(abs, "read", aggregator=agg, size=size, lines=True, rows=others_run)
    assert read(-1) == 1  # A first call takes the general path.
    assert sum(lane.measuring_ns for lane in agg.snapshot().lanes) < 0.1e9
