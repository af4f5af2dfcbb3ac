"""With and without `watch`, a program sees the same thing; and the counts are right."""

import collections.abc
import enum
import inspect
import io
import itertools
import operator
import pickle
import typing

import numpy as np
import pytest

import pipestats as ps
from tests.wrap.sources import Bulk, Chained, Rewinding, Squares


def report_text(agg):
    return " ".join(str(ps.report(aggregator=agg)).split())


class Color(enum.Enum):
    RED = 1
    BLUE = 2


SOURCES = {
    "list": lambda: [3, 1, 2],
    "empty": list,
    "tuple": lambda: (3, 1, 2),
    "str": lambda: "héllo",
    "range": lambda: range(700),
    "dict": lambda: {"a": 1, "b": 2},
    "dict items": lambda: {"a": 1, "b": 2}.items(),
    "set": lambda: {1, 2, 3},
    "deque": lambda: collections.deque([1, 2]),
    "array": lambda: np.arange(5),
    "enum": lambda: Color,
    "list iterator": lambda: iter([1, 2]),
    "generator": lambda: (n for n in range(3)),
    "map": lambda: map(abs, [-1, 2]),
    "chain": lambda: itertools.chain([1], [2]),
    "file": lambda: io.StringIO("a\nb\n"),
    "map-style": Squares,
    "rewinding": lambda: Rewinding([1, 2]),
}
KINDS = "Sized Iterable Iterator Generator Reversible Sequence Mapping Hashable Callable"


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_two_passes_give_the_same_elements(make, layers, agg, watch, stats):
    plain, source = make(), make()
    watched = watch(source if layers == 1 else ps.watch(source, "inner", aggregator=agg))
    assert isinstance(watched, type(source))
    assert repr(watched) == repr(source)
    assert operator.length_hint(watched) == operator.length_hint(plain)
    for kind in (getattr(collections.abc, name) for name in KINDS.split()):
        assert isinstance(watched, kind) == isinstance(plain, kind), kind
    expected = [list(plain), list(plain)]
    assert [list(watched), list(watched)] == expected
    assert (stats().elements, stats().errors) == (sum(map(len, expected)), 0)
    assert len({stage.elements for stage in agg.snapshot().values()}) == 1


def test_elements_are_the_same_objects(watch):
    elements = [bytearray(3) for _ in range(600)]
    assert all(map(operator.is_, watch(elements), elements))


def test_unwrap(watch):
    source = [1]
    assert ps.unwrap(watch(source)) is source
    assert ps.unwrap(source) is source


def test_an_unsized_source_has_no_length(watch):
    watched = watch(n for n in range(3))
    assert watched
    assert not hasattr(watched, "__len__")
    assert not watch([])
    tqdm = pytest.importorskip("tqdm").tqdm
    assert list(tqdm(watched, file=io.StringIO())) == [0, 1, 2]
    assert tqdm(watch([1, 2]), file=io.StringIO()).total == 2


def test_a_list_still_works_as_one(watch, stats):
    source = [1, 2]
    watched = same = watch(source)
    watched += [3]
    watched.append(4)
    watched[0] = 0
    assert watched is same
    assert source == watched == watch([0, 2, 3, 4])
    assert (operator.add([9], watched), 3 in watched, watched[1:3]) == ([9, *source], True, [2, 3])
    assert stats().elements == 0
    assert list(reversed(watched)) == [4, 3, 2, 0]
    assert stats().elements == 4


@pytest.mark.parametrize(
    "use",
    [
        lambda x: np.random.default_rng(0).shuffle(x),
        lambda x: np.random.RandomState(0).shuffle(x),
        lambda x: np.asanyarray(x, x.dtype.newbyteorder())[::-1],
        lambda x: setattr(x, "shape", (8,)) or np.asarray(x),
        lambda x: bytes(memoryview(x)),
    ],
)
@pytest.mark.parametrize("dtype", ["f8", "i4,f8"])
@pytest.mark.filterwarnings("ignore:Setting the shape")
def test_native_code_reads_and_shuffles_a_watched_array_rightly(use, dtype, watch):
    plain, array = (np.arange(8).reshape(4, 2).astype(dtype) for _ in range(2))
    np.testing.assert_equal(use(watch(array)), use(plain))
    np.testing.assert_equal(array, plain)


def test_what_numpy_makes_of_a_watched_array_is_not_watched(watch, stats):
    made = np.asanyarray(watch(np.arange(4)), "f4")
    assert (list(made), made.sum(), type(made.sum())) == ([0, 1, 2, 3], 6, np.float32)
    masked = np.ma.masked_invalid(watch(np.ones(2)))
    assert b"pipestats" not in pickle.dumps((made, masked))
    assert stats().elements == 0


def test_match_takes_a_watched_list_or_dict(watch):
    match watch([1, 2]), watch({"a": 3}):
        case [first, second], {"a": third}:
            assert (first, second, third) == (1, 2, 3)
        case _:
            pytest.fail("no match")


def test_numpy_functions_take_a_watched_array(watch, stats):
    array = np.arange(6.0).reshape(3, 2)
    watched = watch(array)
    assert np.mean(watched) == 2.5
    assert np.concatenate([watched, watched]).shape == (6, 2)
    assert np.array_equal(array + watched, np.multiply(watched, 2))
    assert np.shares_memory(np.asarray(watched), array)
    assert stats().elements == 0


@pytest.mark.parametrize(
    ("index", "counts"),
    [
        (1, (1, 1)),
        (np.int64(-1), (1, 1)),
        ([0, 2], (1, 2)),
        (np.array([0, 1, 1, 2]), (1, 4)),
        (slice(2), (0, 0)),
        ((slice(None), 0), (0, 0)),
        ([True, False, False], (0, 0)),
        (np.array([True, False, False]), (0, 0)),
    ],
    ids=str,
)
def test_which_reads_by_index_are_elements(index, counts, watch, stats):
    array = np.arange(6.0).reshape(3, 2)
    assert np.array_equal(watch(array)[index], array[index])
    assert (stats().elements, stats().rows) == counts


def test_a_read_past_the_end_is_an_error_unless_it_ends_a_loop(watch, stats):
    watched = watch(Squares(), on_nonfinite="count")
    with pytest.raises(IndexError):
        watched[9]
    assert list(watched) == [0, 1, 4, 9]
    assert stats().errors == 1


def test_attributes_are_read_written_and_deleted_on_the_source(watch):
    source = Squares()
    watched = watch(source)
    watched.length, watched.shard = 2, 1
    assert (vars(source), len(watched), watched.shard) == ({"length": 2, "shard": 1}, 2, 1)
    del watched.shard
    assert not hasattr(watched, "shard")
    assert (vars(watched), dir(watched)) == (vars(source), dir(source))
    assert type(type(watched)(3)) is Squares


def test_protocols_see_only_the_methods_that_the_source_has(watch):
    @typing.runtime_checkable
    class Stateful(typing.Protocol):
        def state_dict(self): ...

    class Resumable(Rewinding):
        def state_dict(self):
            return {"at": self.at}

    for watched in (watch(Rewinding([1])), iter(watch(Rewinding([1])))):
        assert not isinstance(watched, Stateful)
    iterator = iter(watch(Resumable([1, 2])))
    next(iterator)
    assert isinstance(iterator, Stateful)
    assert inspect.getattr_static(iterator, "state_dict")
    assert iterator.state_dict() == {"at": 1}


def test_a_method_that_returns_its_object_keeps_the_wrapper_on(watch, stats):
    watched = watch(Chained())
    assert watched.with_length(3) is watched
    assert list(reversed(watched.reversible())) == ["b", "a"]
    assert stats().elements == 2


def test_methods_look_the_same(watch):
    method, original = watch(Chained()).with_length, Chained().with_length
    assert inspect.ismethod(method)
    assert inspect.signature(method) == inspect.signature(original)
    assert (method.__name__, method.__doc__) == ("with_length", "Sets it.")


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda x: x.doubled(), "used its .doubled and"),
        (lambda x: x.length, "hasn't been used yet"),
        (lambda x: list(x.with_length(0)), "source was empty"),
    ],
)
def test_a_stage_that_saw_nothing_is_reported_with_the_likely_cause(use, cause, watch, agg):
    use(watch(Chained()))
    assert '"s" saw nothing' in report_text(agg)
    assert cause in report_text(agg)


def test_a_slice_reads_around_the_wrapper_and_is_named(watch, agg):
    assert list(watch([1, 2, 3])[:2]) == [1, 2]
    assert ".__getitem__" in report_text(agg)


def test_a_context_manager_gives_the_wrapper(watch, stats):
    file = io.StringIO("a\nb\n")
    with watch(file) as lines:
        assert list(lines) == ["a\n", "b\n"]
    assert file.closed
    assert stats().elements == 2
    with pytest.raises(ValueError, match="closed file"):
        iter(lines)


class Delegating(Squares):
    def __getattr__(self, name):
        return getattr(Bulk(), name)


@pytest.mark.parametrize("make", [Bulk, Delegating])
def test_a_bulk_read_counts_each_item(make, watch, stats):
    watched = watch(make(), on_nonfinite="count")
    assert len(watched.__getitems__([5, 7, 1])) == 3
    assert watched.__getitems__([]) == []
    assert (stats().elements, stats().rows, stats().first_nonfinite.index) == (3, 3, 7)


def test_bulk_reads_exist_only_where_the_source_has_them(watch):
    switched_off = Bulk()
    switched_off.__getitems__ = None
    assert watch(switched_off).__getitems__ is None
    assert not hasattr(watch(Squares()), "__getitems__")


@pytest.mark.parametrize(
    ("batch", "counts"),
    [({"x": np.zeros(3)}, (1, 3)), ([np.zeros(3), np.zeros(3)], (1, 3)), ([1.0, 2.0], (2, 2))],
    ids=["collated", "columns", "one left out"],
)
def test_a_bulk_read_that_is_not_one_sample_per_index(batch, counts, watch, stats):
    source = Squares()
    source.__getitems__ = lambda indices: batch
    assert watch(source).__getitems__([0, 1, 2]) is batch
    assert (stats().elements, stats().rows) == counts


def test_the_tf_data_transformations(agg):
    source = ps.latency_stats("latency", agg)(ps.bytes_produced_stats("bytes", agg)([b"ab", b"c"]))
    assert list(source) == [b"ab", b"c"]
    snapshot = agg.snapshot()
    assert snapshot["bytes"].size_bytes.sum == 3
    assert (snapshot["latency"].elements, snapshot["latency"].size_bytes.count) == (2, 0)
