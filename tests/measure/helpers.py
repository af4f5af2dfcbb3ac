"""Measuring as a test wants it: any warning fails, and the quick sizes must agree."""

import tracemalloc
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from pipestats.measure import QUICK_SIZES, UnmeasurableError, count_nonfinite, sizeof

NAN, INF = float("nan"), float("inf")
CLEAN = (0, 0, 0, None)

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)


@contextmanager
def silence():
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="raise"):
        warnings.simplefilter("always")
        yield
    assert [str(warning.message) for warning in caught] == []


def size(x, method="payload"):
    with silence():
        result = sizeof(x, method)
        if method == "payload" and type(x) in QUICK_SIZES:
            assert QUICK_SIZES[type(x)](x) == result
    assert type(result) is int
    return result


def scan(x):
    """NaN, Inf, nulls and path, of an element that can be scanned whole."""
    with silence():
        found = count_nonfinite(x)
    assert found.unscanned is None
    assert {type(found.nan), type(found.inf), type(found.nulls)} == {int}
    assert (found.kind is None) == (found.path is None) == (found.nan + found.inf == 0)
    return found.nan, found.inf, found.nulls, found.path


def refusal(x, method="payload"):
    """The cause for which an element can't be sized."""
    with silence(), pytest.raises(UnmeasurableError) as caught:
        sizeof(x, method)
    return caught.value.cause


def peak_mib(function, x):
    """The most memory that Python and numpy take during a call, past the first."""
    function(x)
    tracemalloc.start()
    try:
        function(x)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()
