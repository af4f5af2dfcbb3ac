"""A wrapper has the attributes that its object has, and no others: callers probe for them."""

import array
import collections
import copy
import csv
import dataclasses
import functools
import itertools
import pickle
import typing

import more_itertools
import numpy as np
import pyarrow as pa
import pytest

import pipestats as ps
from pipestats.wrap import wrapper
from pipestats.wrap.wrapper import dunders
from tests.wrap.sources import Bulk, Copyable, Rewinding
from tests.wrap.test_transparency import SOURCES, Delegating

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Copying itertools warns.

T = typing.TypeVar("T")


@dataclasses.dataclass(slots=True)
class Slotted(typing.Generic[T]):
    values: tuple = (1, 2)

    def __iter__(self):
        return iter(self.values)

    def __call__(self, x):
        return x

    def __set_name__(self, owner, name):
        pass


class Proxy(Rewinding):
    def __getattr__(self, name):
        return getattr(collections.deque(), name)


class Pair(typing.NamedTuple):
    first: int
    second: int


async def async_numbers():
    yield 1


async def coroutine(x):
    return x


def function(x: int = 0):
    return x


def generator(x):
    yield x


OBJECTS = SOURCES | {
    "async generator": async_numbers,
    "array.array": lambda: array.array("i", [1]),
    "Arrow table": lambda: pa.table({"a": [1]}),
    "bulk": Bulk,
    "bytes": lambda: b"ab",
    "copyable": lambda: Copyable(3),
    "Counter": lambda: collections.Counter("ab"),
    "csv": lambda: csv.reader(["a,b"]),
    "delegating": Delegating,
    "enumerate": lambda: enumerate("ab"),
    "frozenset": lambda: frozenset("a"),
    "islice": lambda: itertools.islice(range(9), 3),
    "masked array": lambda: np.ma.array([1, 2]),
    "memoryview": lambda: memoryview(b"ab"),
    "named tuple": lambda: Pair(1, 2),
    "peekable": lambda: more_itertools.peekable([1, 2]),
    "proxy": lambda: Proxy([1]),
    "repeat": lambda: itertools.repeat(1, 2),
    "slotted": Slotted,
    "tee": lambda: itertools.tee([1, 2])[0],
    "UserList": lambda: collections.UserList([1]),
    "zip": lambda: zip([1], strict=True),
}
FUNCTIONS = {
    "built-in": abs,
    "built-in method": "".join,
    "cached": functools.cache(function),
    "class": Pair,
    "coroutine": coroutine,
    "function": function,
    "generator": generator,
    "method": Bulk().__getitem__,
}
CALLABLE_OBJECTS = {"object": Slotted(), "partial": functools.partial(function), "ufunc": np.abs}

PROBED = dunders(
    "aiter anext annotations array_interface await bool buffer call class_getitem contains copy "
    "dask_tokenize deepcopy del dict enter fspath func get getattr getitem getitems getnewargs "
    "getstate index iter len length_hint name next qualname reversed self set_name setstate "
    "signature slots weakref wrapped"
) | {"close", "send", "state_dict"}

# Python needs these on a wrapper's class. `[9] + watched` needs the reflected operators.
MACHINERY = dunders("annotate getattr module") | {f"__r{name[2:]}" for name in wrapper._OPERATORS}
# Python and pickle put these on a class for their own use.
INTERNAL = dunders("annotate_func annotations_cache classdictcell slotnames")


def differences(wrapped, plain):
    """The names that only the wrapper has, and those that only its object has."""
    names = set(PROBED)
    for value in (wrapped, plain):
        for cls in (*type(value).__mro__, *type(type(value)).__mro__):
            names.update(vars(cls))
        names.update(dir(value))
    names = {name for name in names - INTERNAL if not name.startswith("_pipestats")}
    ours, theirs = ({name for name in names if has(value, name)} for value in (wrapped, plain))
    return ours - theirs, theirs - ours


def has(value, name):
    try:
        return hasattr(value, name)
    except (TypeError, ValueError):  # such as the `mT` of an array with one dimension
        return True


def check_object(wrapped, plain, allowed=frozenset()):
    allowed |= MACHINERY | ({"_baseclass"} if isinstance(plain, np.ndarray) else set())
    extra, lacking = differences(wrapped, plain)
    # A wrapper's own finalizer would end its object, and only `__getattr__` can forward these two.
    builtin = set() if hasattr(wrapped, "__getattr__") else dunders("class_getitem del")
    assert (extra - allowed, lacking - builtin) == (set(), set())
    extra, lacking = differences(type(wrapped), type(plain))
    assert (extra - allowed, lacking) == (set(), set())


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_a_watched_object_and_its_iterator(make, layers, watch):
    watched = watch(make()) if layers == 1 else watch(watch(make()))
    check_object(watched, make())
    if make is not async_numbers:
        check_object(iter(watched), iter(make()))


def test_torch_and_pandas_objects(watch):
    torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")
    data = torch.utils.data
    loader = data.DataLoader(range(2))
    for plain in (loader, iter(loader), data.Subset([1], [0]), pandas.DataFrame({"a": [1]})):
        check_object(watch(plain), plain)


@pytest.mark.parametrize("plain", CALLABLE_OBJECTS.values(), ids=CALLABLE_OBJECTS)
def test_a_stage_of_a_callable_object(plain, agg):
    check_object(ps.stage(plain, "s", aggregator=agg), plain, dunders("signature"))


@pytest.mark.parametrize("plain", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_stage_of_a_function(plain, agg):
    extra, lacking = differences(ps.stage(plain, "s", aggregator=agg), plain)
    # It is an instance of a Python class, which binds, and is copied, as its function is.
    allowed = dunders(
        "annotations copy deepcopy dict firstlineno get getattr instancecheck slots "
        "static_attributes weakref wrapped"
    )
    assert (extra - allowed, lacking) == (set(), set())


@pytest.mark.parametrize("name", [name for name in OBJECTS if name != "async generator"])
def test_prefetch_promises_nothing_that_its_source_does_not(name, agg):
    ahead = ps.prefetch(OBJECTS[name](), "s", aggregator=agg)
    extra, _ = differences(ahead, OBJECTS[name]())
    ordinary = dunders("dict firstlineno iter module static_attributes weakref")
    assert {name for name in extra - ordinary if name[0] != "_" or name[1] == "_"} <= {"close"}


CLONES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}


def read_copy_then_original(source, clone):
    try:
        twin = clone(source)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        return type(error), 0
    first, second = list(twin), list(source)
    return (first, second), len(first) + len(second)


@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
@pytest.mark.parametrize("name", [name for name in OBJECTS if name != "async generator"])
def test_a_copy_is_as_independent_as_the_objects_own(name, clone, watch, stats):
    expected, elements = read_copy_then_original(OBJECTS[name](), clone)
    assert read_copy_then_original(watch(OBJECTS[name]()), clone)[0] == expected
    shares_buffer = (name, clone) == ("tee", copy.copy)
    assert stats().elements == (elements // 2 if shares_buffer else elements)


def test_a_copy_of_a_prefetching_iterator_is_independent(agg):
    ahead = ps.prefetch(iter([1, 2]), "s", aggregator=agg)
    assert (list(copy.copy(ahead)), list(ahead)) == ([1, 2], [1, 2])
