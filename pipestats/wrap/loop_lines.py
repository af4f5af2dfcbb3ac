"""Which lines of a source file belong to a loop."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings

_LOOPS = ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp


def loop_around(file: str, line: int, first: int) -> range | None:
    """The innermost loop around the line, in the function that begins at line `first`."""
    around = (one for one in _loops(file) if one.start >= first and line in one)
    return min(around, key=len, default=None)


@functools.lru_cache(maxsize=64)
def _loops(file: str) -> list[range]:
    try:
        with warnings.catch_warnings():  # The program has had this file's warnings already.
            warnings.simplefilter("ignore")
            nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):
        return []
    # A loop's `else` is no part of its body.
    ends = [(n.lineno, getattr(n, "body", [n])[-1]) for n in nodes if isinstance(n, _LOOPS)]
    return [range(first, (last.end_lineno or 0) + 1) for first, last in ends]
