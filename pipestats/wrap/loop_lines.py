"""Which lines of a source file belong to a loop."""

from __future__ import annotations

import ast
import functools
import linecache

from pipestats.wrap.source import compile_quietly

_LOOPS = ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp


def loop_around(file: str, line: int, first: int) -> range | None:
    """The innermost loop around the line, in the function that begins at line `first`."""
    return min(loops_around(file, line, first), key=len, default=None)


def loops_around(file: str, line: int, first: int) -> list[range]:
    return [one for one in _loops(file) if one.start >= first and line in one]


@functools.lru_cache(maxsize=64)
def _loops(file: str) -> list[range]:
    try:
        nodes = ast.walk(compile_quietly("".join(linecache.getlines(file)), ast.PyCF_ONLY_AST))
    except (SyntaxError, ValueError, RecursionError):
        return []
    # A loop's `else` is no part of its body.
    ends = [(n.lineno, getattr(n, "body", [n])[-1]) for n in nodes if isinstance(n, _LOOPS)]
    return [range(first, (last.end_lineno or 0) + 1) for first, last in ends]
