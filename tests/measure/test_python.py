"""Python's own types."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import threading
import types
import typing
import uuid
import weakref
from collections.abc import Mapping

import numpy as np
import pytest

from pipestats.measure import NonFinite, UnmeasurableError, count_nonfinite, sizeof, table_rows
from tests.measure.helpers import CLEAN, INF, NAN, refusal, scan, size

Point = collections.namedtuple("Point", "x y")
T = typing.TypeVar("T")


class Color(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


@dataclasses.dataclass
class Sample(typing.Generic[T]):
    x: object
    y: object


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: object
    y: object


class Plain:
    def __init__(self, x, y):
        self.x, self.y = x, y

    @property
    def costly(self):
        pytest.fail("a property was read")

    def __getattr__(self, name):
        pytest.fail(f"{name} was probed")


class Base:
    __slots__ = ("unset", "x")


class Mixed(Base):
    def __init__(self, x, y):
        self.x, self.y = x, y


class Frozen(Mapping):
    def __init__(self, **items):
        self._items = items
        self.lock = threading.Lock()

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (None, 0),
        (True, 1),
        (-5, 8),
        (2**64 - 1, 8),
        (2**64, 9),
        (2**100, 13),
        (0.5, 8),
        (1j, 16),
        ("", 0),
        ("héllo😀", 10),
        ("a\ud800", 4),
        (b"abc", 3),
        (bytearray(5), 5),
        (array.array("d", range(10)), 80),
        (memoryview(array.array("d", range(10))), 80),
        (memoryview(bytes(10))[::2], 5),
        (range(10**12), 8 * 10**12),
        (range(2**100, 2**100 + 2), 26),
        (datetime.date(2024, 1, 1), 4),
        (datetime.datetime(2024, 1, 1), 8),
        (datetime.time(1), 8),
        (datetime.timedelta(1), 8),
        (decimal.Decimal("1.5"), 16),
        (decimal.Decimal("1" * 39), 32),
        (fractions.Fraction(1, 3), 16),
        (uuid.UUID(int=1), 16),
        (pathlib.Path("a/é"), 4),
        (Color.RED, 3),
        (Level.LOW, 8),
        ({1, 2}, 16),
        (frozenset("ab"), 2),
        (collections.deque([1, None]), 8),
        (collections.UserList([1]), 8),
        (collections.Counter("aab"), 16),
        ({"a long key": 1}.values(), 8),
        (dataclasses.make_dataclass("Empty", [])(), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_payload(x, expected):
    assert size(x) == expected
    assert size({"key": x}) == size([x]) == size(((x,),)) == expected
    assert size([x] * 20) == 20 * expected
    assert scan(x)[:2] == (0, 0)


def test_long_text_is_sized_in_pieces():
    assert size("é😀" * 600_000) == 6 * 600_000


@pytest.mark.parametrize(
    "make",
    [
        dict,
        collections.OrderedDict,
        collections.UserDict,
        lambda **items: collections.defaultdict(list, items),
        lambda **items: collections.ChainMap(items, {"x": 0}),
        lambda **items: types.MappingProxyType(items),
        types.SimpleNamespace,
        Frozen,
        Point,
        Sample,
        Sample[int],
        Slotted,
        Plain,
        Mixed,
    ],
)
def test_records_sum_their_values_and_name_their_fields(make):
    x = make(x="abc", y=[1.0, INF])
    assert size(x) == 19
    assert scan([0, x]) == (0, 1, 0, "[1].y[1]")


@pytest.mark.parametrize(
    ("base", "value", "expected"),
    [
        (int, 1, 8),
        (float, 1.0, 8),
        (str, "é", 2),
        (bytes, b"ab", 2),
        (list, [1], 8),
        (tuple, (1,), 8),
        (set, {1}, 8),
        (dict, {"a": 1}, 8),
        (collections.deque, [1], 8),
    ],
)
def test_a_subclass_is_read_without_its_overrides(base, value, expected):
    def fail(*args):
        pytest.fail("an override ran")

    names = ("__len__", "__iter__", "__getitem__", "values", "items", "encode", "bit_length")
    x = type("Sub", (base,), dict.fromkeys(names, fail))(value)
    assert size(x) == expected
    assert scan(x) == CLEAN


def test_a_chain_map_adds_no_key_to_a_defaultdict():
    front = collections.defaultdict(int)
    assert size(collections.ChainMap(front, {"a": "xy"})) == 2
    assert not front


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (1.5, CLEAN),
        (10**400, CLEAN),
        ("nan", CLEAN),
        (NAN, (1, 0, 0, "")),
        (-INF, (0, 1, 0, "")),
        (None, (0, 0, 1, None)),
        (complex(2, INF), (0, 1, 0, "")),
        (complex(NAN, INF), (1, 0, 0, "")),
        (decimal.Decimal("sNaN"), (1, 0, 0, "")),
        (decimal.Decimal("-Infinity"), (0, 1, 0, "")),
        (decimal.Decimal("1e999"), CLEAN),
        (array.array("f", [0, NAN]), (1, 0, 0, "[1]")),
        (memoryview(np.array([[0, INF]])), (0, 1, 0, "[0, 1]")),
        ([1e308] * 20, CLEAN),
        ([0.0] * 20 + [INF, -INF, NAN], (1, 2, 0, "[20]")),
        ([1] * 20 + [None, NAN], (1, 0, 1, "[21]")),
        ({"meta": {"w": [0, 1, 2, NAN]}}, (1, 0, 0, "meta.w[3]")),
        ([0, {"x": np.array([[0], [0], [NAN]])}], (1, 0, 0, "[1].x[2, 0]")),
        ({"a b": {3: {(1, "c"): {Color.RED: NAN}}}}, (1, 0, 0, "['a b'][3][(1, 'c')][Color.RED]")),
        ({np.int64(3): {np.str_("k"): NAN}}, (1, 0, 0, "[3].k")),
        ({uuid.UUID(int=1): NAN}, (1, 0, 0, "[<UUID>]")),
        ({"\ud800": NAN}, (1, 0, 0, "['\\ud800']")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scan(x, expected):
    assert scan(x) == expected


def test_the_kind_is_the_first_ones():
    assert count_nonfinite([INF, NAN, NAN]) == NonFinite(2, 1, 0, "[0]", "inf")


def test_a_result_is_immutable():
    with pytest.raises(AttributeError):
        count_nonfinite(1.0).nan = 1


def test_a_buffer_can_be_resized_afterwards():
    items = array.array("d", [NAN])
    assert (size(items), scan(items)) == (8, (1, 0, 0, "[0]"))
    items.extend([0.0] * 1000)


class Countdown:
    def __init__(self):
        self.left = 3

    def __iter__(self):
        return self

    def __next__(self):
        pytest.fail("an iterator was consumed")


class Opaque:
    pass


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (object(), "object"),
        (Opaque(), f"{__name__}.Opaque"),
        (Countdown(), f"{__name__}.Countdown"),
        ((n for n in range(3)), "generator"),
        (io.BytesIO(b"abc"), "_io.BytesIO"),
        (threading.Lock(), "_thread.lock"),
        (ValueError("secret"), "ValueError"),
        (lambda: 0, "function"),
        (int, "type"),
        (np, "module"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_unknown_part_is_never_a_silent_zero(x, cause):
    assert refusal(x) == refusal({"a": [1, x]}) == cause
    assert count_nonfinite({"a": x, "b": NAN}) == NonFinite(1, 0, 0, "b", "nan", cause)
    assert table_rows(x) is None


@pytest.mark.parametrize("method", ["payload", "pickle", "arrow"])
def test_a_proxy_is_never_looked_into(method):
    class Proxy:
        _pipestats_wrapper = True
        __class__ = property(lambda self: list)

        def __init__(self):
            self.wrapped = [1]

        def __iter__(self):
            pytest.fail("a proxy was iterated")

        def __reduce_ex__(self, protocol):
            pytest.fail("a proxy was pickled")

    assert isinstance(Proxy(), list)
    assert refusal({"a": Proxy()}, method).endswith("Proxy")
    assert count_nonfinite([Proxy()]).unscanned.endswith("Proxy")


def test_a_weak_proxy_is_not_taken_for_its_target():
    target = Sample(1, 2)
    assert "ProxyType" in refusal(weakref.proxy(target))


@pytest.mark.parametrize("method", ["payload", "pickle", "arrow"])
def test_an_error_never_quotes_the_element(method):
    class Failing(Frozen):
        def __getitem__(self, key):
            raise RuntimeError("secret")

        def __reduce__(self):
            raise RuntimeError("secret")

    with pytest.raises(UnmeasurableError, match="raised RuntimeError") as caught:
        sizeof({"a": Failing(b=1)}, method)
    assert isinstance(caught.value, TypeError)
    assert "secret" not in str(caught.value)
    assert caught.value.__suppress_context__
    assert caught.value.__cause__ is None


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="method must be 'payload', 'pickle' or 'arrow'"):
        sizeof(1, "json")
