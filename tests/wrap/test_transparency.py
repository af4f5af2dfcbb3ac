"""With and without `watch`, a program sees the same thing; and the counts are right."""

import asyncio
import collections.abc
import copy
import enum
import inspect
import io
import itertools
import math
import operator
import pickle
import sys
import threading
import typing
import weakref

import numpy as np
import pyarrow as pa
import pytest

import pipestats as ps


@pytest.fixture
def watch(agg):
    return lambda source, **options: ps.watch(source, "s", aggregator=agg, **options)


@pytest.fixture
def stats(agg):
    return lambda: agg.snapshot()["s"]


def report_text(agg):
    return " ".join(str(ps.report(aggregator=agg)).split())


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Squares:
    """Map-style: Python iterates it by index, until an IndexError."""

    def __init__(self, length=4):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        return index * index


class Rewinding:
    def __init__(self, values):
        self.values, self.at = values, 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        self.at += 1
        if self.at > len(self.values):
            raise StopIteration
        return self.values[self.at - 1]


class Flaky:
    """Every third of its nine reads fails, and it goes on."""

    def __init__(self):
        self.numbers = iter(range(9))

    def __iter__(self):
        return self

    def __next__(self):
        number = next(self.numbers)
        if number % 3 == 2:
            raise OSError(number)
        return number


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


class Chained(Squares):
    def with_length(self, length: int):
        """Sets it."""
        self.length = length
        return self

    def reversible(self):
        self.__class__ = type("Both", (Chained,), {"__reversed__": lambda _: iter("ba")})
        return self

    def doubled(self):
        return [2 * self[n] for n in range(self.length)]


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


def echo(log):
    try:
        while (sent := (yield len(log))) != "stop":
            log.append(sent)
    except KeyError:
        yield "caught"
    finally:
        log.append("finally")
    return "result"


def test_a_generator_gets_send_and_gives_its_return_value(watch, stats):
    def outer(inner):
        yield (yield from inner)

    log = []
    watched = watch(echo(log))
    assert inspect.isgenerator(watched)
    assert (watched.__name__, inspect.getgeneratorstate(watched)) == ("echo", "GEN_CREATED")
    driver = outer(watched)
    assert [next(driver), driver.send("a"), driver.send("stop")] == [0, 1, "result"]
    assert log == ["a", "finally"]
    assert (stats().elements, stats().errors) == (2, 0)


def test_a_generator_gets_throw_and_close(watch, stats):
    log = []
    watched = watch(echo(log))
    next(watched)
    assert watched.throw(KeyError()) == "caught"
    watched.close()
    assert (log, list(watched)) == (["finally"], [])
    assert (stats().elements, stats().errors) == (2, 0)


def test_another_types_send_is_no_element(watch, stats):
    class Channel(Rewinding):
        def send(self, message):
            return len(message)

    assert watch(Channel([])).send(message="abc") == 3
    assert stats().elements == 0


def test_break_leaves_the_rest_in_place(watch, stats):
    source = (value for value in [0.0, 1.0, 2.0, math.nan, 4.0])
    watched = watch(source, on_nonfinite="count")
    for _ in watched:
        break
    assert len(list(itertools.islice(watched, 3))) == 3
    del watched
    assert list(source) == [4.0]
    assert stats().first_nonfinite.index == 3


def test_a_dropped_pass_is_finalized_at_once(watch):
    log = []

    class Source:
        def __iter__(self):
            return echo(log)

    watched = watch(Source())
    for _ in watched:
        break
    assert log == ["finally"]


def test_no_element_is_kept(watch):
    watched = watch((np.zeros(2) for _ in range(9)), on_nonfinite="count")
    element = weakref.ref(next(watched))
    assert element() is None


def test_an_iterator_goes_on_after_an_error(watch, stats):
    def drain(iterator):
        seen = []
        for _ in range(9):
            try:
                seen.append(next(iterator))
            except OSError as error:
                seen.append(repr(error))
        return seen

    assert drain(watch(Flaky())) == drain(Flaky())
    assert (stats().elements, stats().errors) == (6, 3)


def test_an_error_in_iter_passes_and_counts(watch, stats):
    error = OSError("no such shard")

    class Broken:
        def __iter__(self):
            raise error

    with pytest.raises(OSError) as caught:
        list(watch(Broken()))
    assert caught.value is error
    assert (stats().elements, stats().errors) == (0, 1)


@pytest.mark.parametrize("taken", [1, 2, 9])
def test_an_index_starts_again_when_the_iterator_rewinds(taken, watch, stats):
    watched = watch(Rewinding([0.0, 1.0, math.inf]), on_nonfinite="count")
    list(itertools.islice(watched, taken))
    list(watched)
    assert {finding.index for finding in stats().findings} == {2}


def test_an_index_goes_on_when_iter_does_not_rewind(watch, stats):
    class Checked(Rewinding):
        def __iter__(self):
            assert self.values
            return self

    watched = watch(Checked([0.0, 1.0, math.inf]), on_nonfinite="count")
    next(watched)
    list(watched)
    assert stats().first_nonfinite.index == 2


def test_two_passes_at_once_have_their_own_positions(watch, stats):
    watched = watch([0.0, math.nan], on_nonfinite="count")
    assert len([(a, b) for a in watched for b in watched]) == 4
    assert [finding.index for finding in stats().findings] == [1, 1, 1]


def test_threads_share_an_iterator(watch, stats):
    watched, parts = watch(iter(range(20_000))), [[] for _ in range(4)]
    threads = [threading.Thread(target=part.extend, args=(watched,)) for part in parts]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(itertools.chain(*parts)) == list(range(20_000))
    assert (stats().elements, stats().size_bytes.sum) == (20_000, 160_000)


class Bulk(Squares):
    def __getitems__(self, indices):
        return [math.nan if index == 7 else 1.0 for index in indices]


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


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_an_iterator_resumes_and_is_measured(clone, watch, stats):
    watched = watch(iter([0.0, 1.0, math.inf]), on_nonfinite="count")
    next(watched)
    assert list(clone(watched)) == list(watched) == [1.0, math.inf]
    assert stats().elements == 5
    assert [finding.index for finding in stats().findings] == [2, 2]


async def aecho(log):
    try:
        while True:
            log.append((yield len(log)))
    except KeyError:
        yield "caught"
    finally:
        log.append("finally")


def test_an_async_generator_gets_asend_athrow_and_aclose(watch, stats):
    async def drive(generator):
        assert inspect.isasyncgen(generator)
        seen = [await anext(generator), await generator.asend("a")]
        seen.append(await generator.athrow(KeyError()))
        await generator.aclose()
        return [*seen, await anext(generator, "end")]

    log = []
    assert asyncio.run(drive(watch(aecho(log)))) == [0, 1, "caught", "end"]
    assert log == ["a", "finally"]
    assert (stats().elements, stats().errors) == (3, 0)


class Feed:
    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass

    async def __aiter__(self):
        for value in (0.0, 1.0, math.inf):
            await asyncio.sleep(0)
            yield value


class TwoFaced(Rewinding):
    def __aiter__(self):
        return iter(self)

    async def __anext__(self):
        if (value := next(self, None)) is None:
            raise StopAsyncIteration
        return value


@pytest.mark.parametrize("make", [Feed, lambda: TwoFaced([0.0, 1.0, math.inf])])
def test_an_async_iterable_gives_every_pass(make, watch, stats):
    async def twice(source):
        return [value for _ in range(2) async for value in source]

    assert asyncio.run(twice(watch(make(), on_nonfinite="count"))) == [0.0, 1.0, math.inf] * 2
    assert (stats().elements, stats().errors) == (6, 0)
    assert [finding.index for finding in stats().findings] == [2, 2]


def test_an_async_context_manager_gives_the_wrapper(watch, stats):
    async def read():
        async with watch(Feed()) as feed:
            assert not hasattr(feed, "__iter__")
            return [value async for value in feed]

    assert len(asyncio.run(read())) == stats().elements == 3


def test_cancelling_reaches_the_source_and_is_no_error(watch, stats):
    log = []

    async def stuck():
        try:
            yield await asyncio.Event().wait()
        except asyncio.CancelledError:
            log.append("cancelled")
            raise

    async def give_up():
        task = asyncio.ensure_future(anext(watch(stuck())))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(give_up())
    assert (log, stats().elements, stats().errors) == (["cancelled"], 0, 0)


TABLE = pa.table({"a": range(10)})
READS = {
    "loop": lambda reader: pa.Table.from_batches(list(reader)),
    "read_all": lambda reader: reader.read_all(),
    "C stream": lambda reader: pa.RecordBatchReader.from_stream(reader).read_all(),
    "table": pa.table,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_arrow_reader_is_measured_however_it_is_read(read, watch, stats):
    source = TABLE.to_reader(max_chunksize=4)
    reader = watch(source)
    assert ps.unwrap(reader) is source
    assert read(reader) == TABLE
    assert (stats().elements, stats().rows, stats().errors) == (3, 10, 0)


def test_an_arrow_readers_error_keeps_its_type(watch, stats):
    def batches():
        yield from TABLE.to_batches()
        raise KeyError("shard")

    with pytest.raises(KeyError, match="shard"):
        watch(pa.RecordBatchReader.from_batches(TABLE.schema, batches())).read_all()
    assert (stats().elements, stats().errors) == (1, 1)


def test_pandas_chunked_reader(watch, stats):
    pd = pytest.importorskip("pandas")
    text = io.StringIO("a\n" + "1\n" * 10)
    with watch(pd.read_csv(text, chunksize=4)) as reader:
        assert len(reader.get_chunk(size=3)) == 3
        assert list(pd.concat(reader).index) == list(range(3, 10))
    assert (stats().elements, stats().rows) == (3, 10)


def test_pandas_finds_the_callers_variables(watch, stats):
    pd = pytest.importorskip("pandas")
    frame, limit = watch(pd.DataFrame({"a": [1, 2, 3]})), 1
    assert len(frame.query("a > @limit")) == len(frame[frame["a"] > limit]) == 2
    assert frame[["a"]].shape == (3, 1)
    assert stats().elements == 0


def test_the_tf_data_transformations(agg):
    source = ps.latency_stats("latency", agg)(ps.bytes_produced_stats("bytes", agg)([b"ab", b"c"]))
    assert list(source) == [b"ab", b"c"]
    snapshot = agg.snapshot()
    assert snapshot["bytes"].size_bytes.sum == 3
    assert (snapshot["latency"].elements, snapshot["latency"].size_bytes.count) == (2, 0)
