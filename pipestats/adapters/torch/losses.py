"""Scans the loss that `backward()` is called on, with no wait for an accelerator."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from pipestats import measure
from pipestats.aggregators import default_aggregator
from pipestats.clock import now
from pipestats.notices import pass_signal
from pipestats.wrap import deferred, loop


def scanning(backward: Callable[..., Any]) -> Callable[..., Any]:
    steps, inside, loops = 0, False, loop.Steps(reuses=True)

    @functools.wraps(backward)
    def scan_and_go_back(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal steps, inside
        compiler = getattr(sys.modules["torch"], "compiler", None)
        # Checkpointing calls it again from within, on activations that may well hold -inf.
        if inside or getattr(compiler, "is_compiling", bool)():
            return backward(tensors, *args, **kwargs)
        steps += 1
        try:
            _scan(tensors, f"step {steps:,}", loops.batches())
        except Exception as error:
            pass_signal(error)
        try:
            inside = True
            return backward(tensors, *args, **kwargs)
        finally:
            inside = False

    return scan_and_go_back


def _scan(tensors: Any, step: str, batch: loop.Describe) -> None:
    given = tensors if type(tensors) in (list, tuple) else [tensors]
    moment = now()

    def note(found: measure.NonFinite) -> None:
        if found.kind:
            label = "NaN" if found.kind == "nan" else "Inf"
            loop.note_loss([default_aggregator()._store], "loss", label, step, batch(), moment)

    found = measure.scan_later([loss for loss in given if loss.numel() == 1])
    if isinstance(found, measure.NonFinite):
        note(found)
    else:
        deferred.add(found, None, note)
