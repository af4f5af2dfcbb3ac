import gc
import pickle
import types
import weakref

import numpy as np
import pytest

import pipestats as ps
from pipestats.measure import NonFinite, PendingScan, count_nonfinite, scan_later
from tests.measure.helpers import CLEAN, INF, NAN, peak_mib, refusal, scan, size

torch = pytest.importorskip("torch")
rules = pytest.importorskip("pipestats.measure.libraries.torch")

# Making sparse, nested and quantized tensors warns; `size` and `scan` still fail on any warning.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FLOATS = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.float8_e5m2,
    torch.complex32,
    torch.complex64,
]


@pytest.fixture
def as_accelerator(monkeypatch):
    """Sends CPU tensors down the accelerator's path, on a device that is busy until told."""
    state = {"ready": False, "waits": 0}

    def wait():
        state["waits"] += 1

    monkeypatch.setattr(rules, "_on_host", lambda x: False)
    monkeypatch.setattr(rules, "_marker", lambda x: (lambda: state["ready"], wait, lambda: None))
    monkeypatch.setattr(rules, "_DEVICE_BLOCK", 4)
    return state


@pytest.fixture(params=["host", "accelerator"])
def _anywhere(request):
    if request.param == "accelerator":
        request.getfixturevalue("as_accelerator")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch.zeros(1000)[:10], 40),
        (lambda: torch.zeros(1000, dtype=torch.bfloat16), 2000),
        (lambda: torch.zeros(1000, device="meta"), 0),
        (lambda: torch.zeros(10).expand(100, 10), 4000),
        (lambda: torch.zeros(10, dtype=torch.bool), 10),
        (lambda: torch.nn.Parameter(torch.zeros(10)), 40),
        (lambda: torch.eye(100).to_sparse(), 2000),
        (lambda: torch.eye(100).to_sparse_csr(), 2008),
        (lambda: torch.eye(100).to_sparse_csc(), 2008),
        (lambda: torch.eye(4).to_sparse_bsr(2), 24 + 16 + 32),
        (lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (5,)), 24),
        (lambda: torch.zeros(10).to_mkldnn(), 40),
        (lambda: torch.quantize_per_tensor(torch.zeros(10), 1.0, 0, torch.qint8), 10),
        (lambda: torch.quantize_per_tensor(torch.zeros(10), 1.0, 0, torch.quint4x2), 5),
        (lambda: torch.nested.nested_tensor([torch.zeros(2), torch.zeros(3)]), 20),
        (lambda: torch.Size([2, 3]), 16),
    ],
)
def test_payload(make, expected):
    assert size(make()) == size({"a": make()}) == expected
    assert scan(make()) == CLEAN


@pytest.mark.usefixtures("_anywhere")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float_dtype(dtype):
    x = torch.tensor([[1, 1, 1], [1, 1, -INF], [NAN, INF, 1]]).to(dtype)
    assert count_nonfinite(x) == NonFinite(1, 2, 0, "[1, 2]", "inf")
    assert count_nonfinite(x.T) == NonFinite(1, 2, 0, "[0, 2]", "nan")
    assert scan(x[2, 0]) == (1, 0, 0, "")
    assert scan(x[0]) == scan(x[:0]) == scan(x[0, 0]) == CLEAN


@pytest.mark.usefixtures("_anywhere")
def test_awkward_values():
    assert scan(torch.full((10,), 60_000, dtype=torch.float16)) == CLEAN
    assert scan(torch.tensor([1, NAN]).to(torch.float8_e4m3fn)) == (1, 0, 0, "[1]")
    x = torch.tensor([1, complex(2, INF), complex(INF, NAN)])
    assert scan(x) == scan(x.conj()) == (1, 1, 0, "[1]")
    assert scan(x.conj().imag) == (1, 1, 0, "[1]")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse(1),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_csc(),
        lambda x: x.to_sparse_bsr((2, 3)),
        lambda x: x.to_sparse_bsc((2, 3)),
        lambda x: x.to_mkldnn(),
    ],
)
def test_other_layouts_give_the_dense_position(convert):
    x = torch.zeros(4, 6)
    x[0, 0], x[3, 4] = 1, NAN
    assert scan(convert(x)) == (1, 0, 0, "[3, 4]")


def test_uncoalesced_and_batched_sparse_tensors():
    x = torch.sparse_coo_tensor([[3, 3]], [1.0, INF], (5,))
    assert scan(x) == (0, 1, 0, "[3]")
    assert not x.is_coalesced()
    batch = torch.tensor([[[1, 0], [0, 0]], [[0, 0], [NAN, 0]]])
    assert scan(batch.to_sparse_csr()) == (1, 0, 0, "[1, 1, 0]")


@pytest.mark.parametrize("layout", ["strided", "jagged"])
def test_nested_tensors(layout):
    if not hasattr(torch, layout):
        pytest.skip(f"this torch has no {layout} layout")
    options = {} if layout == "strided" else {"layout": torch.jagged}
    x = torch.nested.nested_tensor([torch.zeros(2), torch.tensor([0, 0, NAN])], **options)
    assert (size(x), scan(x)) == (20, (1, 0, 0, "[1][2]"))


@pytest.mark.parametrize("method", ["payload", "pickle", "arrow"])
def test_a_tensor_is_left_as_it_was(method):
    x = torch.tensor([1.0, NAN])
    assert size(x, method) >= 8
    assert scan(x) == (1, 0, 0, "[1]")
    assert not x.is_shared()
    assert x._version == 0
    x.resize_(1000)


def test_autograd_is_left_alone():
    weights = torch.ones(3, requires_grad=True)
    outputs = weights * NAN
    loss = outputs.sum()
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        assert scan({"loss": loss, "outputs": outputs, "weights": weights}) == (4, 0, 0, "loss")
    loss.backward()
    assert weights.grad.isnan().all()


def test_a_subclass_sees_no_call():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            pytest.fail("the subclass was called")

    x = torch.Tensor._make_subclass(Logged, torch.tensor([0, NAN]))
    assert (size(x), scan(x)) == (8, (1, 0, 0, "[1]"))


def test_a_tensor_with_its_own_operations_is_refused():
    x = torch.masked.masked_tensor(torch.tensor([NAN]), torch.tensor([False]))
    assert refusal(x) == count_nonfinite(x).unscanned
    assert refusal(torch.nn.UninitializedParameter()).endswith("UninitializedParameter")


def test_pickling_is_exact_and_silent():
    x = torch.zeros(1000)[:10]
    assert size(x, "pickle") == len(pickle.dumps(x, 5)) > 4000
    hooked = torch.zeros(1, requires_grad=True)
    hooked.register_hook(lambda grad: grad)
    assert refusal(hooked, "pickle") == "torch.Tensor"


def test_a_scan_takes_little_memory():
    x = torch.full((20_000_000,), NAN, dtype=torch.bfloat16)
    assert peak_mib(count_nonfinite, x) < 16


def test_host_tensors_are_scanned_at_once():
    assert scan_later({"x": torch.tensor([NAN])}) == NonFinite(1, 0, 0, "x[0]", "nan")


def test_a_pending_scan_neither_waits_nor_sees_later_changes(as_accelerator):
    x = torch.tensor([0, 0, 0, 0, 0, INF])
    element = {"clean": torch.zeros(2), "batch": [None, x], "weight": NAN, "source": iter([])}
    pending = scan_later(element)
    assert isinstance(pending, PendingScan)
    assert not pending.ready()
    assert as_accelerator["waits"] == 0

    x.zero_()
    alive = weakref.ref(x.untyped_storage())
    element.clear()
    del x
    gc.collect()
    assert alive() is None
    as_accelerator["ready"] = True
    assert pending.ready()
    assert pending.result() == NonFinite(1, 1, 1, "batch[1][5]", "inf", "list_iterator")


@pytest.mark.usefixtures("as_accelerator")
def test_an_earlier_host_value_keeps_the_path():
    assert scan([NAN, torch.tensor([INF]), NAN]) == (2, 1, 0, "[0]")
    assert scan_later(torch.arange(3)) == NonFinite()


def test_queueing_a_scan_reads_no_value():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, classes, args=(), kwargs=None):
            tags.update(operation.tags)
            return operation(*args, **(kwargs or {}))

    tags = set()
    x = torch.tensor([0, NAN])
    with Recorder():
        pending = rules.scan_on_device(x)
    assert tags
    assert not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert pending.result().path == "[1]"


def test_a_failing_device_leaves_the_tensor_unscanned(monkeypatch):
    def fail():
        raise RuntimeError("device-side assert")

    monkeypatch.setattr(rules, "_on_host", lambda x: False)
    monkeypatch.setattr(rules, "_marker", lambda x: (fail, fail, lambda: None))
    pending = scan_later([torch.zeros(2), NAN])
    assert pending.ready()
    assert pending.result() == NonFinite(1, 0, 0, "[1]", "nan", "torch.Tensor")


@pytest.mark.usefixtures("_anywhere")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_an_expanded_tensor_is_scanned_once(dtype):
    shape = (10**6, 2, 10**6, 3)  # Reading this many values would take hours.
    stored = torch.tensor([[[0, 0, 0]], [[0, INF, NAN]]])
    expected = (10**12, 10**12, 0, "[0, 1, 0, 1]")
    assert scan(stored.to(dtype).expand(shape)) == expected
    assert scan(np.broadcast_to(stored.numpy(), shape)) == expected
    assert scan(stored[:1].to(dtype).expand(shape)) == CLEAN


def test_a_cuda_mark_needs_only_the_api_of_old_versions(monkeypatch):
    streams, device = [], torch.device("cuda", 1)
    event = types.SimpleNamespace(query=bool, synchronize=bool, record=streams.append)
    for name in ("Event", "accelerator"):
        monkeypatch.setattr(torch, name, None, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"stream of {device}")
    _, _, mark = rules._marker(types.SimpleNamespace(device=device))
    mark()
    assert streams == ["stream of cuda:1"]


def test_a_boolean_mask_has_field_statistics(agg):
    list(ps.watch([torch.arange(4) > 0], "masks", fields=True, aggregator=agg))
    stats = agg.snapshot()["masks"].fields[""]
    assert (stats.counts, stats.dtypes) == ({False: 1, True: 3}, {"bool": 1})
