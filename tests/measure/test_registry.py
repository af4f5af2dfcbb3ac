"""register_type, the quick sizes, and what importing costs."""

import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pyarrow as pa
import pytest

from pipestats.measure import (
    QUICK_SIZES,
    UnmeasurableError,
    count_nonfinite,
    register_type,
    sizeof,
    table_rows,
)
from pipestats.measure.registry import MAX_CACHED_TYPES
from tests.measure.helpers import NAN, refusal, scan, size


class Clip:
    def __init__(self):
        self.samples = np.array([0.0, NAN])
        self.cache = bytes(100)


class Song(Clip):
    pass


def test_a_size_replaces_the_one_already_learnt():
    assert size(Song()) == size({"a": Song()}) == 116
    register_type(Clip, size=lambda clip: np.int64(7))
    assert size(Song()) == size({"a": Song()}) == size([Song()]) == 7
    assert scan(Song()) == (1, 0, 0, "samples[1]")


def test_children_serve_both_measurements():
    register_type(Clip, children=lambda clip: iter([clip.samples]))
    assert (size(Clip()), scan(Clip())) == (16, (1, 0, 0, "[0][1]"))
    register_type(Clip, children=lambda clip: {"pcm": clip.samples})
    assert (size(Clip()), scan(Clip())) == (16, (1, 0, 0, "pcm[1]"))


def test_a_size_wins_over_children_and_a_subclass_over_its_base():
    register_type(Song, size=lambda _: 1, children=lambda _: [NAN])
    register_type(Clip, size=lambda _: 2)
    assert (size(Song()), size(Clip())) == (1, 2)
    assert scan(Song()) == (1, 0, 0, "[0]")


@pytest.mark.parametrize("bad", [-1, 1.5, None, True, "3"])
def test_a_bad_size_is_refused(bad):
    register_type(Clip, size=lambda _: bad)
    assert refusal(Clip()) == refusal({"a": Clip()}) == f"{__name__}.Clip"


def test_a_failing_function_makes_the_part_unmeasurable():
    register_type(Clip, children=lambda _: 1 / 0)
    assert refusal([Clip()]) == count_nonfinite([Clip()]).unscanned == f"{__name__}.Clip"


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (Clip(), {"size": len}, TypeError, "cls must be a class"),
        (list[int], {"size": len}, TypeError, "cls must be a class"),
        (dict, {"size": len}, ValueError, "cls must not be dict"),
        (Clip, {"size": 3}, TypeError, "size must be a callable"),
        (Clip, {"children": []}, TypeError, "children must be a callable"),
        (Clip, {}, ValueError, "size or children"),
    ],
)
def test_arguments_are_checked_at_the_call(cls, options, error, message):
    with pytest.raises(error, match=message):
        register_type(cls, **options)


def test_quick_sizes_hold_bytes_as_len_and_no_table():
    batch = pa.record_batch({"a": [1, 2]})
    register_type(pa.Table, size=lambda _: 5)
    assert [sizeof(x) for x in (b"abc", batch, pa.table(batch))] == [3, 16, 5]
    assert {bytes: len} == QUICK_SIZES
    assert table_rows(pa.table(batch)) == 2


def test_classes_made_per_element_are_let_go():
    made = []
    for _ in range(3 * MAX_CACHED_TYPES):
        cls = type("Row", (Clip,), {})
        assert sizeof(cls()) == 116
        made.append(weakref.ref(cls))
    gc.collect()
    assert sum(ref() is not None for ref in made) <= MAX_CACHED_TYPES


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(UnmeasurableError("message", "cause")))
    assert (str(error), error.cause) == ("message", "cause")


def test_no_library_but_numpy_is_loaded_for_plain_elements():
    code = (
        "import sys, numpy, pipestats.measure as m\n"
        "x = {'a': numpy.ones(2), 'b': [1.0]}\n"
        "m.sizeof(x), m.count_nonfinite(x), m.table_rows(x)\n"
        "print({'pyarrow', 'torch', 'pandas', 'polars', 'PIL', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
