"""torch.compile: code that uses a wrapper runs uncompiled, since a graph can't measure."""

from __future__ import annotations

import functools
import sys
from types import ModuleType

from pipestats.adapters.base import Adapter
from pipestats.notices import private_api

_OTHERWISE = "compiling code that uses a wrapper may fail: pass it pipestats.unwrap(x)"
_REMEDY = (
    "A pipestats wrapper can't be part of a graph. Use pipestats.unwrap(x) in its place, or wrap "
    "the compiled function with pipestats.stage()."
)


@functools.cache
def _skip_our_frames(dynamo: ModuleType) -> None:
    """The compiler can't follow them. It still compiles the functions that they call."""
    with private_api("torch.compile", _OTHERWISE):
        rules = getattr(dynamo, "skipfiles", None) or dynamo.trace_rules  # the older name first
        rules.add("pipestats")


class Dynamo(Adapter):
    modules = ("torch._dynamo",)

    def patch(self, module: ModuleType) -> None:
        _skip_our_frames(module)

    def before_inspection(self, module: str) -> None:
        """Dynamo believes `isinstance`, and would go on to call `list.__len__` on a wrapper."""
        if module == "torch._dynamo.variables.builder":
            dynamo = sys.modules["torch._dynamo"]
            _skip_our_frames(dynamo)
            with private_api("torch.compile", _OTHERWISE):
                raise dynamo.exc.Unsupported(_REMEDY)
