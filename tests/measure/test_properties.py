"""Both measurements against slow, obvious references, on random values."""

import math
import pickle

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pipestats.measure import NonFinite, count_nonfinite
from tests.measure.helpers import INF, NAN, seeded, size


def leaves(x, path=""):
    if isinstance(x, dict):
        for key, value in x.items():
            yield from leaves(value, f"{path}.{key}")
    elif isinstance(x, (list, tuple)):
        for index, value in enumerate(x):
            yield from leaves(value, f"{path}[{index}]")
    elif isinstance(x, np.ndarray):
        for index in np.ndindex(x.shape):
            yield path + (str(list(index)) if index else ""), x[index]
    else:
        yield path, x


def leaf_size(x):
    if isinstance(x, str):
        return len(x.encode("utf-8", "surrogatepass"))
    if isinstance(x, bytes):
        return len(x)
    if isinstance(x, np.generic):
        return x.itemsize
    if type(x) is int:
        return max(8, math.ceil(len(f"{abs(x):b}") / 8))
    return {type(None): 0, bool: 1, float: 8}[type(x)]


def reference_scan(x):
    bad = [
        (path.removeprefix("."), "nan" if np.isnan(value) else "inf")
        for path, value in leaves(x)
        if isinstance(value, (float, np.inexact)) and not np.isfinite(value)
    ]
    kinds = [kind for _, kind in bad]
    nulls = sum(value is None for _, value in leaves(x))
    return NonFinite(kinds.count("nan"), kinds.count("inf"), nulls, *(bad[0] if bad else ()))


FLOATS = st.sampled_from([0.0, 1.5, NAN, INF, -INF])
INTS = st.integers() | st.sampled_from([2**63, -(2**63), 2**64 - 1, 2**64, -(2**64), 10**400])
TEXT = st.text("aé€😀\ud800", max_size=4)
ARRAYS = st.builds(
    lambda x, view: view(x),
    arrays.arrays(
        st.sampled_from(["f2", ">f2", "f4", ">f8", "c8", "i2", "?", "U3", "S3"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
    st.sampled_from([np.asarray, np.transpose, np.flip]),
)
LONG_LISTS = st.one_of(
    st.builds(lambda same, odd: [same] * 16 + [odd], leaf, leaf | st.booleans())
    for leaf in (FLOATS, INTS, TEXT)
)
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), INTS, FLOATS, TEXT, st.binary(), ARRAYS, LONG_LISTS),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.sampled_from("abcd"), inner)
    ),
    max_leaves=12,
)


@seeded
@given(VALUES)
def test_nested_values(x):
    assert size(x) == sum(leaf_size(value) for _, value in leaves(x))
    assert size(x, "pickle") == len(pickle.dumps(x, 5))
    assert count_nonfinite(x) == reference_scan(x)


TEXT_TYPES = {pa.string(): 4, pa.large_string(): 8, pa.string_view(): 4}
ARROW_TYPES = st.recursive(
    st.sampled_from([pa.float64(), pa.float32(), pa.int16(), pa.bool_(), *TEXT_TYPES]),
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(pa.list_view),
        inner.map(lambda item: pa.list_(item, 2)),
        inner.map(lambda item: pa.map_(pa.int16(), item)),
        st.builds(lambda a, b: pa.struct({"a": a, "b": b}), inner, inner),
    ),
    max_leaves=4,
)


def values_of(dtype):
    if pa.types.is_struct(dtype):
        fields = st.tuples(*(values_of(field.type) for field in dtype))
        values = fields.map(lambda pair: {"a": pair[0], "b": pair[1]})
    elif pa.types.is_map(dtype):
        entry = {"key": st.integers(0, 9), "value": values_of(dtype.item_type)}
        values = st.lists(st.fixed_dictionaries(entry), max_size=2)
    elif pa.types.is_fixed_size_list(dtype):
        values = st.lists(values_of(dtype.value_type), min_size=2, max_size=2)
    elif dtype.num_fields:
        values = st.lists(values_of(dtype.value_type), max_size=3)
    elif dtype in TEXT_TYPES:
        values = st.sampled_from(["", "é", "longer than a view holds"])
    else:
        values = {pa.int16(): st.integers(0, 9), pa.bool_(): st.booleans()}.get(dtype, FLOATS)
    return st.integers(0, 4).flatmap(lambda n: st.none() if n == 4 else values)


def is_fixed(dtype):
    if pa.types.is_struct(dtype):
        return all(is_fixed(field.type) for field in dtype)
    if pa.types.is_fixed_size_list(dtype):
        return is_fixed(dtype.value_type)
    return not dtype.num_fields and dtype not in TEXT_TYPES


def reference_bits(value, dtype):
    if pa.types.is_struct(dtype):
        return sum(reference_bits(value and value[field.name], field.type) for field in dtype)
    if pa.types.is_fixed_size_list(dtype):
        items = value or ([None, None] if is_fixed(dtype) else [])
        return sum(reference_bits(item, dtype.value_type) for item in items)
    if dtype.num_fields:
        offset = 64 if pa.types.is_large_list(dtype) else 32
        return offset + sum(reference_bits(item, dtype.field(0).type) for item in value or [])
    if dtype in TEXT_TYPES:
        return 8 * (TEXT_TYPES[dtype] + len((value or "").encode()))
    return dtype.bit_width


@seeded
@given(ARROW_TYPES, st.data())
def test_sliced_arrow_data(dtype, data):
    rows = data.draw(st.lists(values_of(dtype), min_size=3, max_size=10))
    start, cut, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(rows))] * 3)))
    whole = pa.array(rows, dtype)
    column = pa.chunked_array([whole[start:cut], whole[cut:stop], whole[stop:]], dtype)
    expected = math.ceil(sum(reference_bits(row, dtype) for row in rows[start:]) / 8)
    table = pa.table({"w": column})
    assert size(column) == size(whole[start:]) == size(table) == expected
    assert count_nonfinite(whole[start:stop]) == reference_scan(rows[start:stop])
    assert count_nonfinite(table) == reference_scan({"w": rows[start:]})


@seeded
@given(ARROW_TYPES, st.data())
def test_encoded_arrow_data(dtype, data):
    entries = data.draw(st.lists(values_of(dtype), min_size=1, max_size=4))
    start = data.draw(st.integers(0, 3))
    values = pa.array(entries, dtype)

    picks = data.draw(st.lists(st.none() | st.integers(0, len(entries) - 1), max_size=8))
    dictionary = pa.DictionaryArray.from_arrays(pa.array(picks, pa.int8()), values)
    rows = [None if pick is None else entries[pick] for pick in picks]
    assert count_nonfinite(dictionary[start:]) == reference_scan(rows[start:])
    assert size(dictionary[start:]) >= len(rows[start:])

    lengths = [data.draw(st.integers(1, 3)) for _ in entries]
    runs = pa.RunEndEncodedArray.from_arrays(np.cumsum(lengths), values)
    rows = [entry for entry, length in zip(entries, lengths, strict=True) for _ in range(length)]
    assert count_nonfinite(runs[start:]) == reference_scan(rows[start:])
