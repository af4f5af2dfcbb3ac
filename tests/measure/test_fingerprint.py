import io
import tracemalloc
from collections import deque

import numpy as np
import pytest

from pipestats.measure.fingerprint import fingerprint


def dot(n):
    image = np.zeros((200, 200), np.float32)
    image.flat[5000 + n] = 1
    return image


ELEMENTS = {
    "a sparse image": dot,
    "the same, transposed": lambda n: dot(n).T,
    "padded tokens": lambda n: [*range(70), 100 + n, *[0] * 441],
    "long ones, padded on the left": lambda n: [*[0] * 5000, n, 1, 2],
    "a long text": lambda n: f"{'a' * 5000} {n}",
    "a record": lambda n: {"id": n, "tags": deque("ab"), "x": np.ones(3), "raw": b"x" * 5000},
}


@pytest.mark.parametrize("make", ELEMENTS.values(), ids=ELEMENTS)
def test_only_equal_elements_agree(make):
    first, second = ([fingerprint(make(n)) for n in range(50)] for _ in range(2))
    assert first == second
    assert len(set(first) - {None}) == 50


def test_a_bounded_part_is_read():
    vast = np.broadcast_to(np.float32(0), (10**6, 10**6))
    tracemalloc.start()
    assert fingerprint(vast) is not None
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


def test_what_is_lazy_stays_so():
    asked = []

    class Proxy:
        __class__ = property(lambda self: asked.append(self) or str)

    numbers = iter(range(3))
    for lazy in (Proxy(), numbers, np.array([object()]), np.zeros(1, [("a", object)])):
        assert fingerprint((1, lazy)) is None
    assert (asked, next(numbers)) == ([], 0)


def test_an_image_is_read_only_once_it_is_decoded():
    pillow, file = pytest.importorskip("PIL.Image"), io.BytesIO()
    pillow.new("RGB", (40, 40), "red").save(file, "png")
    image = pillow.open(file)
    position = file.tell()
    assert fingerprint(image) is None
    assert image.tile and file.tell() == position
    image.load()
    assert fingerprint(image) not in (None, fingerprint(pillow.new("RGB", (40, 40), "blue")))


def test_a_tensor_keeps_its_flags():
    torch = pytest.importorskip("torch")
    for x in (torch.ones(9), torch.ones(9, dtype=torch.bfloat16), torch.ones(9).requires_grad_()):
        before = x.requires_grad, x._version
        assert fingerprint(x) not in (None, fingerprint(2 * x))
        assert (x.requires_grad, x._version) == before
        assert x.untyped_storage().resizable()


def test_a_tensor_on_a_device_is_left_alone(monkeypatch):
    torch, exported = pytest.importorskip("torch"), []
    monkeypatch.setattr(torch.Tensor, "__dlpack__", lambda *a, **k: exported.append(a))
    assert fingerprint(torch.ones(9, device="meta")) is None
    assert not exported
