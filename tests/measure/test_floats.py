"""The compiled pass over a float32 array, against numpy in float64."""

import math

import numpy as np
import pytest

from pipestats.compiled import compiled
from pipestats.measure.blocks import in_one_pass

pytestmark = pytest.mark.skipif(not compiled("pipestats.measure._floats"), reason="it isn't in use")


@pytest.mark.parametrize("size", [1, 15, 16, 17, 1023, 1024, 1025, 1040, 150_528, 2**20 + 3])
def test_the_figures_are_numpys(size):
    a = np.random.default_rng(size).normal(3, 2, size).astype(np.float32)
    low, high, *sums = in_one_pass(a)
    assert (low, high) == (a.min(), a.max())
    assert sums == pytest.approx([a.sum(dtype=float), (a.astype(float) ** 2).sum()], rel=1e-6)


@pytest.mark.parametrize("odd", [-5.0, 5.0, math.nan, math.inf, -math.inf])
def test_one_odd_value_is_seen_at_every_place(odd):
    for at in range(2070):
        a = np.ones(2070, np.float32)
        a[at] = odd
        low, high, total, squares = in_one_pass(a)
        if math.isfinite(odd):
            assert (low, high, total, squares) == (min(odd, 1), max(odd, 1), 2069 + odd, 2094)
        else:
            assert not math.isfinite(total) and not math.isfinite(squares)


def test_only_a_whole_block_of_native_float32_is_read():
    a = np.arange(64, dtype=np.float32).reshape(8, 8)
    a.flags.writeable = False
    assert in_one_pass(a.T) == in_one_pass(a) == (0, 63, 2016, 85344)
    unaligned = np.frombuffer(bytes(65), np.float32, 16, 1)
    others = a[:, ::2], a[::-1], a[:0], a.astype(">f4"), a.astype(float), unaligned
    assert [in_one_pass(one) for one in (*others, np.broadcast_to(a[0], (8, 8)))] == [None] * 7
