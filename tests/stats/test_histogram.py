import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipestats import Histogram

seeded = settings(derandomize=True, deadline=None, max_examples=150)
samples = st.lists(st.integers(0, 70) | st.integers(0, 2**50), max_size=60)


@seeded
@given(samples.filter(bool), st.floats(0, 1))
def test_moments_are_exact_and_quantiles_within_two_percent(values, q):
    histogram = Histogram.of(values)
    assert (histogram.count, histogram.sum) == (len(values), sum(values))
    assert (histogram.min, histogram.max) == (min(values), max(values))
    assert histogram.sum_squares == pytest.approx(sum(v * v for v in values))
    assert histogram.std == pytest.approx(np.std(values), rel=1e-6, abs=max(values) * 1e-7)
    true = sorted(values)[max(math.ceil(q * len(values) - 1e-9), 1) - 1]
    assert abs(histogram.quantile(q) - true) <= 0.02 * true


@seeded
@given(samples, samples)
def test_merging_and_subtracting_lose_nothing(early, late):
    both = Histogram.of(early) + Histogram.of(late)
    whole = Histogram.of(early + late)
    assert (both.counts, both.total, both.lowest) == (whole.counts, whole.total, whole.lowest)
    window = both - Histogram.of(early)
    assert (window.count, window.sum) == (len(late), sum(late))
    if late:
        assert 0.96 * min(late) <= window.min <= min(late)
        assert max(late) <= window.max <= 1.04 * max(late)


def test_upper_bounds_are_inclusive():
    histogram = Histogram.of([0, 1, 1023, 1024, 1025, 1536, 1537])
    assert histogram.at_most([0, 1, 1024, 1536, 2048]) == [1, 2, 4, 6, 7]


def test_equal_values_have_no_spread():
    assert Histogram.of([10**9 + 7] * 1001).std == 0


def test_an_empty_histogram_shows_no_number():
    empty = Histogram()
    assert (empty.count, empty.sum) == (0, 0)
    assert all(map(math.isnan, (empty.min, empty.max, empty.mean, empty.std, empty.quantile(0.5))))


def test_a_quantile_outside_zero_to_one_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        Histogram.of([1]).quantile(50)
