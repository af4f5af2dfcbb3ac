"""Lists of records are measured by columns, with the results that the plain walk gives."""

import datetime
import random
import sys
import types

import numpy as np
import pytest

from pipestats.measure import (
    QUICK_SIZES,
    UnmeasurableError,
    count_nonfinite,
    register_type,
    sizeof,
    walk,
)
from pipestats.measure.registry import LEAF_SIZES
from pipestats.measure.size import _SHORTCUTS, _container_size, _payload
from tests.measure.helpers import CLEAN, INF, NAN, refusal, scan, size

USUAL = [0, 1.5, True, None, "a", "é", b"ab", 2**70, 1e308, np.float32(1), datetime.date.min]
RARE = [NAN, -INF, np.float32("nan"), np.array([NAN]), iter([]), types.SimpleNamespace(a=NAN)]


@pytest.fixture
def in_python(monkeypatch):
    """The compiled shortcut would answer first, and knows nothing of a test's lower limits."""
    QUICK_SIZES.clear()
    for cls in (dict, list, tuple):
        monkeypatch.setitem(_SHORTCUTS, cls, _container_size)


def annotations(count):
    return [{"id": i, "bbox": [1.0] * 4, "segmentation": [[1.0] * 50]} for i in range(count)]


def random_records(rng):
    """Like records with a few odd values, some of which are shared parts or close a cycle."""
    containers = []

    def shape(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice(USUAL)
        return rng.choice([dict, list, tuple]), [shape(depth - 1) for _ in range(rng.randrange(5))]

    def make(plan):
        if rng.random() < 0.01:
            return rng.choice(rng.choice([USUAL, RARE, containers]))
        if type(plan) is not tuple:
            return plan
        cls, values = plan[0], [make(part) for part in plan[1]]
        containers.append(dict(enumerate(values)) if cls is dict else cls(values))
        return containers[-1]

    plan, records = shape(3), []
    containers.append(records)
    records.extend(make(plan) for _ in range(rng.choice([4, 20, 50])))
    return {"first": (1, 2), "records": records}


def outcome(x):
    try:
        return sizeof(x), count_nonfinite(x)
    except UnmeasurableError as error:
        return error.cause, count_nonfinite(x)


@pytest.mark.parametrize("limits", [{}, {"MAX_LEAVES": 200}, {"MAX_DEPTH": 4}], ids=str)
def test_columns_agree_with_the_walk(monkeypatch, in_python, limits):
    for name, value in {"_RECORDS_AT_ONCE": 17, **limits}.items():
        monkeypatch.setattr(walk, name, value)
    elements = [random_records(random.Random(seed)) for seed in range(300)]
    by_columns = [outcome(x) for x in elements]
    monkeypatch.setattr(walk, "_FEWEST_RECORDS", sys.maxsize)
    assert by_columns == [outcome(x) for x in elements]


def test_the_shortcuts_agree_with_the_walk(monkeypatch):
    def size_or_cause(function, x):
        try:
            return function(x)
        except UnmeasurableError as error:
            return error.cause

    plain = [0, -(2**63), 1.5, True, None, "a", b"ab", np.ones((2, 3), "f"), np.float32(1)]
    elements = [random_records(random.Random(seed)) for seed in range(300)]
    monkeypatch.setattr(sys.modules[__name__], "USUAL", plain)
    elements += [random_records(random.Random(seed)) for seed in range(300)]
    elements += [[value] * 20 for value in (2**63, 2**64, -(2**64), "é", np.array(["ab", "c"]))]
    elements += [[[0] * count] * 2 for count in (49_999, 50_000)]
    for x in elements:
        assert size_or_cause(sizeof, x) == size_or_cause(_payload, x)


def test_a_list_that_shrinks_while_it_is_sized_is_no_crash(monkeypatch):
    x = [None, *([1.5] * 1000)]
    monkeypatch.setitem(LEAF_SIZES, type(None), lambda _: x.clear() or 0)
    assert sizeof([x]) in (0, 8000)


def test_like_records_are_not_entered_one_by_one(monkeypatch, in_python):
    entered, descend = [], walk.Walk.descend
    monkeypatch.setattr(walk.Walk, "descend", lambda *a: entered.append(1) or descend(*a))
    x = annotations(3000)
    assert (sizeof(x), scan(x), len(entered)) == (3000 * 55 * 8, CLEAN, 2)
    x[0]["id"], x[2500]["segmentation"][0][7] = None, NAN
    assert scan(x) == (1, 0, 1, "[2500].segmentation[0][7]")


@pytest.mark.parametrize(
    ("x", "leaves"), [(annotations(20), 20 * 59), ({"a": [1, 2], "b": [[3]], "c": (4,)}, 8)]
)
def test_the_leaf_limit_is_exact(monkeypatch, in_python, x, leaves):
    monkeypatch.setattr(walk, "MAX_LEAVES", leaves)
    assert size(x) and scan(x) == CLEAN
    monkeypatch.setattr(walk, "MAX_LEAVES", leaves - 1)
    assert refusal(x) == count_nonfinite(x).unscanned == "leaf limit"


def test_a_new_rule_holds_inside_containers():
    day = datetime.date.min
    assert (size((day,)), size([[day]] * 20)) == (4, 80)
    register_type(datetime.date, children=lambda _: [NAN])
    assert (size((day,)), size([[day]] * 20), scan([[day]] * 20)[0]) == (8, 160, 20)
