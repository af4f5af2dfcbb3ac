"""torch tensors of every dtype and layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from pipestats.measure.blocks import (
    Array,
    Classify,
    Locate,
    blocks,
    classify_bfloat16,
    scan_blocks,
    scan_numbers,
    surely_finite,
    unravel,
)
from pipestats.measure.lending import usual_tensor
from pipestats.measure.libraries.python import scan_float
from pipestats.measure.results import CLEAN, Found, NonFinite, PendingScan, combine
from pipestats.measure.rule import (
    LAZY,
    Parts,
    Rule,
    never,
    position_step,
    refusing,
    unmeasurable,
)

_STRIDED = torch.strided
_NUMPY_FLOATS = {torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_COMMON_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_VALUES_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_MAJOR = (torch.sparse_csc, torch.sparse_bsc)

# These run each operation as it comes. On a tracing device (XLA) ours would join the user's graph.
_EAGER_DEVICES = ("cuda", "xpu", "mps")

# Reading a value on these runs the graph traced so far, whose collectives wait for every rank.
_TRACING_DEVICES = ("xla", "lazy")

# Larger than on the host, since each block costs several kernel launches.
_DEVICE_BLOCK = 1 << 20


def _size(x: Any) -> int:
    if x.is_meta:
        return 0
    if x.layout is _STRIDED and not x.is_quantized:
        size: int = x.nbytes
        return size
    if (parts := _sparse_parts(x)) is not None:
        return sum(part.nbytes for part in parts)
    return int(-(-x.numel() * x.element_size() // _VALUES_PER_BYTE.get(x.dtype, 1)))


def _sparse_parts(x: Any) -> tuple[Any, ...] | None:
    """The indices, then the values."""
    x = x.detach()
    if x.layout is torch.sparse_coo:
        # Unlike values(), these work on an uncoalesced tensor.
        return x._indices(), x._values()
    if x.layout in _ROW_MAJOR:
        return x.crow_indices(), x.col_indices(), x.values()
    if x.layout in _COLUMN_MAJOR:
        return x.ccol_indices(), x.row_indices(), x.values()
    return None


def _scan(x: Any) -> Found | Parts:
    dtype = x.dtype
    if dtype is torch.float32 and _on_host(x) and x.ndim and _is_plainly_finite(x):
        return CLEAN
    if not (dtype.is_floating_point or dtype.is_complex) or x.is_meta:
        return CLEAN
    if x.is_nested:
        return Parts(x.detach().unbind())
    if x.layout is _STRIDED:
        if x.is_cpu and not x.ndim and dtype in _COMMON_FLOATS:
            return scan_float(x.item())
        return _scan_dense(x.detach())
    parts = _sparse_parts(x)
    if parts is None:
        return _scan_dense(x.detach().to_dense())
    if x.is_cpu:
        return _scan_dense(parts[-1], lambda at: position_step(_coordinates(x, parts, at)))
    # Coordinates would need the indices, which may have changed by the time we know which.
    return combine([(".values()", _scan_dense(parts[-1]))])


def _is_plainly_finite(x: Any) -> bool:
    return (array := usual_tensor(x)) is not None and surely_finite(array)


def _coordinates(x: Any, parts: tuple[Any, ...], at: tuple[int, ...]) -> tuple[int, ...]:
    """From a position among a sparse tensor's values to that in the tensor."""
    if x.layout is torch.sparse_coo:
        return (*parts[0][:, at[0]].tolist(), *at[1:])
    starts, others, values = parts
    batch, (entry, *rest) = at[: starts.ndim - 1], at[starts.ndim - 1 :]
    major = int(np.searchsorted(np.from_dlpack(starts)[batch], entry, side="right")) - 1
    minor = int(others[batch][entry])
    row, column = (major, minor) if x.layout in _ROW_MAJOR else (minor, major)
    if x.layout in (torch.sparse_bsr, torch.sparse_bsc):
        height, width = values.shape[len(batch) + 1 : len(batch) + 3]
        row, column, rest = row * height + rest[0], column * width + rest[1], rest[2:]
    return (*batch, row, column, *rest)


def _scan_dense(x: Any, locate: Locate = position_step) -> Found:
    if not x.numel() or str(x.dtype).startswith("torch.float4"):  # which has no NaN or Inf
        return CLEAN
    if _on_host(x):
        return _scan_on_host(x, locate)
    return scan_on_device(x)


def _on_host(x: Any) -> bool:
    return bool(x.is_cpu)


def _scan_on_host(x: Any, locate: Locate) -> NonFinite:
    """Through numpy, since torch's reductions start threads, which hang a child forked later.

    DLPack lends the memory; `.numpy()` would also make the tensor non-resizable for good.
    """
    # Lazy conjugation and negation can't be exported, and don't bear on finiteness.
    if x.is_conj():
        x = x.conj()
    if x.is_neg():
        x = torch._neg_view(x)
    dtype = x.dtype
    if dtype in _NUMPY_FLOATS:
        return scan_numbers(np.from_dlpack(x), locate=locate)
    if dtype is torch.bfloat16:
        return scan_blocks(np.from_dlpack(x.view(torch.int16)), classify_bfloat16, locate=locate)
    if dtype is torch.complex32:
        return scan_blocks(np.from_dlpack(x.view(torch.int32)), _classify_complex32, locate=locate)
    return scan_blocks(np.from_dlpack(x.view(torch.uint8)), _classify_8_bits(dtype), locate=locate)


def _classify_complex32(block: Array) -> tuple[Array, Array]:
    real, imaginary = block & 0x7FFF, (block >> 16) & 0x7FFF
    largest = np.maximum(real, imaginary)
    return largest > 0x7C00, largest == 0x7C00


@cache
def _classify_8_bits(dtype: Any) -> Classify:
    every_value = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
    values = np.array(every_value.tolist())
    nan, inf = np.isnan(values), np.isinf(values)
    return lambda block: (nan[block], inf[block])


def scan_on_device(x: Any) -> PendingScan:
    """Queue the whole scan now, behind the work that makes `x` and ahead of any that changes it.

    Nothing here may read a value on the host, as `if tensor:` or `tensor[tensor]` would.
    """
    ready, wait, mark = _marker(x)
    # An expanded tensor can be far larger than memory, so each stored value is read once.
    stored = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    shape, repeats = tuple(stored.shape), x.numel() // stored.numel()
    rows, sizes = [], []
    for index in blocks(shape, _DEVICE_BLOCK):
        block = stored[index]
        if block.element_size() == 1:
            block = block.to(torch.bfloat16)  # 8-bit floats have few operations of their own
        nan = block.isnan().reshape(-1)
        inf = block.isinf().reshape(-1) & ~nan
        firsts = [flags.view(torch.uint8).argmax() for flags in (nan, inf)]
        rows.append(torch.stack([nan.sum(), inf.sum(), *firsts]))
        sizes.append(block.numel())
    summary = torch.stack(rows).to("cpu", non_blocking=True)
    mark()

    def result() -> NonFinite:
        wait()
        return _read_summary(summary.tolist(), sizes, shape, repeats)

    return PendingScan(ready, result, "torch.Tensor")


def _marker(x: Any) -> tuple[Callable[[], bool], Callable[[], None], Callable[[], None]]:
    """Functions to ask about, wait for and place a mark in the queue of `x`'s device."""
    device = x.device
    if device.type == "cpu":
        return lambda: True, lambda: None, lambda: None
    if device.type not in _EAGER_DEVICES:
        raise unmeasurable(x, f"tensors on {device.type} are not scanned")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise unmeasurable(x, "a CUDA graph is being captured")
    # `torch.Event` and `torch.accelerator` would serve every device, but only from torch 2.6.
    backend = getattr(torch, device.type)
    event = backend.Event()
    stream = () if device.type == "mps" else (backend.current_stream(device),)
    return event.query, event.synchronize, lambda: event.record(*stream)


def _read_summary(
    rows: list[list[int]], sizes: list[int], shape: tuple[int, ...], repeats: int
) -> NonFinite:
    nans, infs = repeats * sum(row[0] for row in rows), repeats * sum(row[1] for row in rows)
    start = 0
    for (nan, inf, first_nan, first_inf), size in zip(rows, sizes, strict=True):
        if nan or inf:
            is_nan = nan and (not inf or first_nan < first_inf)
            path = position_step(unravel(start + (first_nan if is_nan else first_inf), shape))
            return NonFinite(nans, infs, 0, path, "nan" if is_nan else "inf")
        start += size
    return CLEAN


def _may_serialize(x: Any) -> bool:
    # torch warns when it pickles a tensor that has hooks.
    return bool(x.is_cpu or x.is_meta) and not x._backward_hooks


def _to_numpy(x: Any) -> Array:
    return np.from_dlpack(x.detach())


def _glimpse(x: Any) -> Array:
    if not _on_host(x):
        raise unmeasurable(x, "reading it would wait for the device")
    return _to_numpy(x.detach().view(torch.int16) if x.dtype is torch.bfloat16 else x)


def _as_plain_tensor(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(x)

    return call


def _jagged_parts(x: Any) -> Parts:
    if not x.is_cpu:
        raise unmeasurable(x, "splitting it would wait for the device")
    return Parts(x.detach().unbind())


def _jagged_size(x: Any) -> int | Parts:
    # With lengths, the values have holes that belong to no row.
    return _size(x._values) if x.lengths() is None else _jagged_parts(x)


def _readable(x: Any) -> Any:
    return None if x.device.type in _TRACING_DEVICES else x


def _shard(x: Any) -> Any:
    """This rank's part of a DTensor. Any operation on the whole might wait for the other ranks."""
    with torch.no_grad():
        return x.to_local()


def _scan_shard(x: Any) -> Parts:
    for placement in x.placements:
        # A NaN or Inf in one rank's term survives a sum, while -Inf may not survive a maximum.
        if placement.is_partial() and not str(placement.reduce_op).lower().endswith(("sum", "avg")):
            raise unmeasurable(x, "its values depend on the other ranks")
    return Parts([_shard(x)], step=lambda _: ".to_local()")


def _readable_replica(x: Any) -> Any:
    replicated = all(placement.is_replicate() for placement in x.placements)
    in_mesh = x.device_mesh.get_coordinate() is not None
    return _readable(_shard(x)) if replicated and in_mesh else None


def rule_for(cls: Any) -> Rule | None:
    if not issubclass(cls, torch.Tensor):
        return None
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return Rule(_size, _scan, _size, None, _may_serialize, _to_numpy, _readable, _glimpse)
    if issubclass(cls, torch.nn.parameter.UninitializedTensorMixin):
        return LAZY
    if cls.__module__.startswith("torch.nested"):
        return Rule(_jagged_size, _jagged_parts, may_serialize=_may_serialize)
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # Distributed, fake and masked tensors: an operation on one may even wait for other ranks.
        refuse = refusing("it redefines torch's operations; add a rule with register_type()")
        if any(base.__name__ == "DTensor" for base in cls.__mro__):
            return Rule(refuse, _scan_shard, may_serialize=never, readable=_readable_replica)
        return Rule(refuse, refuse, may_serialize=never, readable=_readable)
    size, scan, may_serialize, to_numpy, readable = map(
        _as_plain_tensor, (_size, _scan, _may_serialize, _to_numpy, _readable)
    )
    return Rule(
        size, scan, size, None, may_serialize, to_numpy, readable, _as_plain_tensor(_glimpse)
    )
