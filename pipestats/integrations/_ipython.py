"""The `%%pipestats` cell magic."""

from __future__ import annotations

import sys
from typing import Any


def register(shell: Any) -> None:
    def pipestats(line: str, cell: str) -> None:
        """Run the cell under `pipestats.auto()`, and show the report. It takes `--check`."""
        from pipestats.adapters.block import auto
        from pipestats.monitors import report

        if unknown := [word for word in line.partition("#")[0].split() if word != "--check"]:
            error = sys.modules["IPython.core.error"].UsageError
            raise error(f"%%pipestats takes only --check, not {unknown[0]}")
        stats = None
        try:
            with auto(check="--check" in line.partition("#")[0]) as stats:
                shell.run_cell(cell).raise_error()
        except BaseException as failure:
            # The traceback has been shown. The cell must still fail, to stop those after it.
            if stats:
                failure._render_traceback_ = list  # type: ignore[attr-defined]
            raise
        finally:
            if stats:
                sys.modules["IPython.display"].display(report(stats))

    shell.register_magic_function(pipestats, "cell")


def register_if_running() -> None:
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        register(shell)
