"""Cycles, and the limits on depth and leaves."""

import itertools

import numpy as np
import pytest

from pipestats.measure import NonFinite, count_nonfinite, register_type
from pipestats.measure.walk import MAX_DEPTH, MAX_LEAVES
from tests.measure.helpers import CLEAN, NAN, refusal, scan, size


def nest(value, depth, wrap):
    for _ in range(depth):
        value = wrap(value)
    return value


def test_a_cycle_counts_once():
    items, record = [NAN], {"a": NAN}
    items.append(items)
    record["self"] = [record]
    assert size(items) == size(record) == 8
    assert scan(items) == (1, 0, 0, "[0]")
    assert scan(record) == (1, 0, 0, "a")


def test_a_densely_linked_graph_counts_each_node_once():
    nodes = [{"value": NAN} for _ in range(25)]
    for node in nodes:
        node["links"] = list(nodes)
    assert size(nodes[0]) == 8 * 25
    assert scan(nodes[0])[0] == 25


@pytest.mark.parametrize("length", [1, 1000])
def test_a_shared_part_counts_each_time(length):
    shared = [NAN] * length
    assert size([shared, shared]) == 16 * length
    assert scan([shared, shared]) == (2 * length, 0, 0, "[0][0]")


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, lambda x: frozenset([x])])
def test_the_depth_limit(wrap):
    assert size(nest(NAN, MAX_DEPTH, wrap)) == 8
    assert scan(nest(NAN, MAX_DEPTH, wrap))[0] == 1
    deep = nest(NAN, MAX_DEPTH + 1, wrap)
    assert refusal(deep) == count_nonfinite(deep).unscanned == "depth limit"
    assert count_nonfinite([deep, NAN]) == NonFinite(1, 0, 0, "[1]", "nan", "depth limit")


def test_a_million_numbers_are_exact():
    numbers = [0.5] * 1_000_000
    assert (size(numbers), scan(numbers)) == (8_000_000, CLEAN)
    numbers[-1] = NAN
    assert scan(numbers) == (1, 0, 0, "[999999]")


@pytest.mark.parametrize(
    "make",
    [lambda: [0] * (MAX_LEAVES + 1), lambda: np.broadcast_to(np.array(0, object), 10**10)],
)
def test_the_leaf_limit(make):
    x = make()
    assert refusal(x) == "leaf limit"
    assert count_nonfinite([x, NAN]) == NonFinite(1, 0, 0, "[1]", "nan", "leaf limit")


def test_exponential_sharing_meets_the_limit():
    x = nest(1.0, 60, lambda x: [x, x])
    assert refusal(x) == count_nonfinite(x).unscanned == "leaf limit"


def test_endless_children_meet_a_limit():
    class Wide:
        pass

    class Branching:
        pass

    register_type(Wide, children=lambda _: itertools.repeat(0))
    register_type(Branching, children=lambda _: [Branching(), Branching()])
    assert refusal(Wide()) == count_nonfinite(Wide()).unscanned == "leaf limit"
    assert refusal(Branching()) == count_nonfinite(Branching()).unscanned == "depth limit"
