"""What the lower layers ask of the higher ones, which they can't import.

`pipestats/__init__.py` fills these in.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

adapters: list[Any] = []  # `adapters.base.Adapter` lists the questions that they answer.
on_default_store: list[Callable[[], None]] = []
renderer: Callable[[], Any]  # It returns the package that renders a Report.


def ask(question: str, *arguments: Any) -> Any:
    """The first answer other than None that an adapter's method of this name gives."""
    for adapter in adapters:
        if (answer := getattr(adapter, question)(*arguments)) is not None:
            return answer
    return None
