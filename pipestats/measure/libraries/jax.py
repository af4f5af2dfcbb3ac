"""JAX arrays."""

from __future__ import annotations

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipestats.measure.blocks import scan_numbers, unravel
from pipestats.measure.results import CLEAN, Found, NonFinite, PendingScan
from pipestats.measure.rule import LAZY, Rule, position_step, unmeasurable


def _size(x: Any) -> int:
    return int(prod(x.shape) * x.dtype.itemsize)


def _on_host(x: Any) -> bool:
    devices = x.devices()
    return len(devices) == 1 and all(device.platform == "cpu" for device in devices)


def _scan(x: Any) -> Found:
    if not jnp.issubdtype(x.dtype, jnp.inexact) or not x.size:
        return CLEAN
    if not x.is_fully_addressable:
        raise unmeasurable(x, "scanning it would wait for the other hosts")
    if _on_host(x):
        return scan_numbers(np.asarray(x))
    return scan_on_device(x)


def _summarize(x: Any) -> Any:
    nan = jnp.isnan(x).ravel()
    bad = ~jnp.isfinite(x).ravel()
    first = bad.argmax()
    return nan.sum(), bad.sum(), first, nan[first]


# Compiled once for each shape and dtype.
_compiled = jax.jit(_summarize)


def scan_on_device(x: Any) -> PendingScan:
    if x.size >= 2**31:
        raise unmeasurable(x, "its counts would overflow JAX's 32-bit integers")
    # Called under the user's own jit, the scan must run now rather than join their trace.
    with jax.ensure_compile_time_eval():
        summary = _compiled(x)
    shape = tuple(x.shape)

    def result() -> NonFinite:
        nan, bad, first, first_is_nan = map(int, jax.device_get(summary))
        if not bad:
            return CLEAN
        path = position_step(unravel(first, shape))
        return NonFinite(nan, bad - nan, 0, path, "nan" if first_is_nan else "inf")

    return PendingScan(lambda: all(part.is_ready() for part in summary), result, "jax.Array")


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, jax.core.Tracer):
        return LAZY
    if issubclass(cls, jax.Array):
        return Rule(_size, _scan, _size, may_serialize=_on_host, to_arrow=np.asarray)
    return None
