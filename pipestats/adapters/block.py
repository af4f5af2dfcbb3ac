"""`auto`: what `pipestats run` does for a script, for a block of code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pipestats.hooks import adapters
from pipestats.notices import disabled

if TYPE_CHECKING:
    from pipestats.aggregators import InMemoryAggregator

__all__ = ["auto"]


def stage_options(*, check: bool, nan: bool = False, exact: bool = False) -> dict[str, Any]:
    """The options of the stages that adapters make."""
    size, scan = "payload" if exact else "sampled", "count" if nan or check else "off"
    return {"size": size, "on_nonfinite": scan, "fields": check, "lines": True}


@contextlib.contextmanager
def auto(check: bool = False) -> Iterator[InMemoryAggregator]:
    """Make stages of the libraries' pipelines that run in this block, as `pipestats run` does.

    It gives a fresh aggregator, which is the default one until the block ends. With `check`, the
    data is checked too.
    """
    # These load numpy, which `run` must not do early.
    from pipestats.aggregators.memory import fresh_default
    from pipestats.wrap import loop

    if not isinstance(check, bool):
        raise TypeError(f"check must be True or False, not {type(check).__name__}")
    with fresh_default() as stats, contextlib.ExitStack() as undo:
        for adapter in () if disabled() else adapters:
            outer = adapter.options  # It has some under `run`, or in another block.
            if not outer or (check and not outer["fields"]):
                undo.callback(adapter.install, outer) if outer else undo.callback(adapter.uninstall)
                adapter.install(stage_options(check=check))
        try:
            yield stats
        except Exception as error:
            with contextlib.suppress(Exception):
                loop.note_crash([stats._store], error)
            raise
        finally:
            if sys.is_finalizing():  # The block was never left, and the modules are half gone.
                undo.pop_all()
