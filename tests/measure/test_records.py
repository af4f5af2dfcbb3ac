"""attrs classes, pydantic models and protobuf messages."""

import pytest

from tests.measure.helpers import INF, NAN, scan, size


@pytest.mark.parametrize("slots", [True, False])
def test_attrs(slots):
    attrs = pytest.importorskip("attrs")

    @attrs.frozen(slots=slots, cache_hash=True)
    class Sample:
        name: str
        weight: float

    x = Sample("abc", NAN)
    assert (size(x), scan(x)) == (11, (1, 0, 0, "weight"))
    hash(x)
    assert size(x) == 11


def test_pydantic():
    pydantic = pytest.importorskip("pydantic")

    class Sample(pydantic.BaseModel, extra="allow"):
        name: str
        weights: list[float]
        _cache: bytes = pydantic.PrivateAttr(bytes(100))

    x = Sample(name="abc", weights=[0.0, INF], extra=NAN)
    assert (size(x), scan(x)) == (27, (1, 1, 0, "weights[1]"))


def test_protobuf():
    messages = pytest.importorskip("google.protobuf.struct_pb2")
    x = messages.Struct()
    x.update({"w": [1.0, NAN], "name": "abc"})
    before = x.SerializeToString(deterministic=True)
    assert size(x) == len(before)
    assert scan(x) == (1, 0, 0, "fields.w.list_value.values[1].number_value")
    assert x.SerializeToString(deterministic=True) == before
