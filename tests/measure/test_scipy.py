import numpy as np
import pytest

from tests.measure.helpers import CLEAN, INF, NAN, scan, size

sparse = pytest.importorskip("scipy.sparse")

SIZES = {"csr": 1604, "csc": 1604, "bsr": 1604, "coo": 1600, "lil": 1600, "dok": 1600, "dia": 804}


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", SIZES)
def test_every_format(layout, kind):
    make = getattr(sparse, f"{layout}_{kind}")
    assert size(make(np.eye(100))) == SIZES[layout]
    assert scan(make(np.eye(100))) == scan(make((3, 3))) == CLEAN
    dense = np.eye(4, 6)
    dense[2, 5] = NAN
    assert scan(make(dense)) == (1, 0, 0, "[2, 5]")


def test_a_position_inside_a_block():
    dense = np.zeros((4, 6))
    dense[3, 4] = INF
    assert scan(sparse.bsr_array(dense, blocksize=(2, 3))) == (0, 1, 0, "[3, 4]")


def test_padding_outside_the_matrix_is_no_alarm():
    diagonals = np.array([[NAN, 1, 1], [1, 1, NAN]])
    assert scan(sparse.dia_array((diagonals, [1, -1]), shape=(3, 3))) == CLEAN


def test_duplicates_are_not_merged():
    x = sparse.coo_array(([1.0, NAN], ([1, 1], [0, 0])), shape=(2, 2))
    assert scan(x) == (1, 0, 0, "[1, 0]")
    assert x.nnz == 2
