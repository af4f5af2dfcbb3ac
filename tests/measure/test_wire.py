"""The "pickle" and "arrow" sizes."""

import dataclasses
import datetime
import pickle
import threading

import numpy as np
import pyarrow as pa
import pytest

from pipestats.measure import UnmeasurableError, sizeof
from tests.measure.helpers import NAN, peak_mib, refusal, size


@dataclasses.dataclass
class Sample:
    x: object
    name: str


def stream_length(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().size


@pytest.mark.parametrize(
    "x",
    [
        None,
        "é" * 100_000,
        bytes(1_000_000),
        list(range(100_000)),
        np.zeros((300, 300)),
        np.zeros((300, 300)).T,
        np.zeros(1000)[::2],
        np.zeros(100_000, "M8[s]"),
        Sample(np.zeros(3), "a"),
        {"when": datetime.date(2024, 1, 1), "how": len, "what": Sample},
        pa.table({"a": range(100_000)}).slice(0, 10),
    ],
    ids=lambda value: type(value).__name__,
)
def test_pickle(x):
    assert size(x, "pickle") == len(pickle.dumps(x, 5))


@pytest.mark.parametrize("method", ["pickle", "arrow"])
def test_no_copy_is_kept(method):
    assert peak_mib(lambda x: sizeof(x, method), {"a": np.zeros(4_000_000)}) < 1


PAIRS = pa.list_(pa.float64(), 2)


@pytest.mark.parametrize(
    ("x", "columns"),
    [
        (pa.record_batch({"a": range(1000)}).slice(5, 10), {"a": range(5, 15)}),
        (pa.table({"a": ["x", None]}), {"a": ["x", None]}),
        (pa.array([1, 2]), {"values": [1, 2]}),
        (pa.chunked_array([[1], [2]]), {"values": pa.chunked_array([[1], [2]])}),
        (np.array([1.0, NAN]), {"values": [1.0, NAN]}),
        (np.zeros((2, 3)).T, {"values": pa.array([[0, 0]] * 3, PAIRS)}),
        (np.ma.masked_array([1, 2], [1, 0]), {"values": [None, 2]}),
        (np.array(["a", None], object), {"values": ["a", None]}),
        (np.zeros(2, "i8,f8"), {"f0": [0, 0], "f1": [0.0, 0.0]}),
        (b"abc", {"values": [b"abc"]}),
        ([], {"values": pa.nulls(0)}),
        ({"a": np.arange(3), "b": ("x", "y", "z")}, {"a": range(3), "b": ["x", "y", "z"]}),
        ({"a": np.arange(3), "b": np.float64(1)}, {"a": [[0, 1, 2]], "b": [1.0]}),
        (
            Sample(np.zeros((1, 2)), "a"),
            {"x": pa.array([[[0, 0]]], pa.list_(PAIRS)), "name": ["a"]},
        ),
        ([{"a": [1]}, {"a": [], "b": "x"}], {"a": [[1], []], "b": [None, "x"]}),
        ([np.arange(2), np.arange(1)], {"values": [[0, 1], [0]]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_arrow(x, columns):
    assert size(x, "arrow") == stream_length(pa.table(columns))


@pytest.mark.parametrize("method", ["pickle", "arrow"])
def test_an_iterator_is_not_consumed(method):
    items = iter([1, 2])
    boxed = np.array([None])
    boxed[0] = items
    for x in (items, {"a": items}, [[items]], boxed, Sample(items, "a")):
        assert refusal(x, method) == "list_iterator"
    assert list(items) == [1, 2]


@pytest.mark.parametrize("method", ["pickle", "arrow"])
def test_the_part_at_fault_is_named(method):
    assert refusal({"a": np.zeros(1), "b": threading.Lock()}, method) == "_thread.lock"


def test_arrow_refuses_a_cycle_and_mixed_types():
    cycle = []
    cycle.append(cycle)
    assert refusal(cycle, "arrow") == "depth limit"
    with pytest.raises(UnmeasurableError) as caught:
        sizeof([1, "secret"], "arrow")
    assert "secret" not in str(caught.value)
