"""What is known of a code object: whose it is, and the source that it was compiled from."""

from __future__ import annotations

import functools
import linecache
import os
import re
import tokenize
import zlib
from collections.abc import Iterator
from types import CodeType, FrameType

from pipestats.callers import STANDARD, package_of
from pipestats.disk.system import program_start
from pipestats.stats.lines import Function
from pipestats.wrap.source import compile_quietly

# A debugger, a profiler, coverage or torch.compile is about to take over the running frames.
_RIVALS = re.compile(
    r"[/\\](?:(?:bdb|pdb|cProfile)\.py$|(?:coverage|debugpy)[/\\]|_dynamo[/\\]convert_frame)"
)
# A file that is older can't have changed since it was loaded. A file server's clock may lag.
_OLD = program_start() - 5
_MOST_CODES, _MOST_LINES, _MOST_COLUMNS = 20_000, 300, 200


class Code:
    __slots__ = (
        "code", "file", "first", "is_rival", "is_watched", "key", "last", "package", "source",
    )  # fmt: skip

    def __init__(self, code: CodeType, file: str) -> None:
        self.code, self.file = code, file
        self.package = _package(file)  # It is None for the user's own code.
        self.is_rival = bool(self.package and _RIVALS.search(file))
        # This is a compiled function's wrapper. Optimizers run other code of that module's.
        self.is_rival |= file.endswith("eval_frame.py") and "callback" in code.co_freevars
        self.key, self.first, self.last = "", code.co_firstlineno, 0
        # Whether `settrace` stays with its loops to their ends. False means that they are too long.
        self.is_watched: bool | None = None
        self.source: str | None = None

    def prepare(self) -> None:
        """Only code that is followed needs these."""
        code = self.code
        self.last = max((line or 0 for *_, line in code.co_lines()), default=0)
        identity = f"{self.file} {code.co_name} {code.co_firstlineno} {self.last}"
        self.key = f"{zlib.crc32(identity.encode(errors='replace')):x}"

    def load_source(self, line: int) -> None:
        """Of a long function, or of a script with a span in it, only the part around this line."""
        if self.source is None:
            code = self.code
            self.first = max(code.co_firstlineno, line - _MOST_LINES // 2)
            lines = _source(code, self.file)[self.first - 1 : self.last][:_MOST_LINES]
            self.source = "\n".join(text.rstrip()[:_MOST_COLUMNS] for text in lines)

    def function(self) -> Function:
        code, is_library = self.code, self.package is not None
        return Function(self.file, code.co_name, self.first, is_library, self.source or "")


known: dict[int, Code] = {}  # The key is the code's id, since hashing code is slow.


def learn(frame: FrameType) -> Code:
    code, file = frame.f_code, frame.f_code.co_filename
    if file == "<dynamic-code>":  # cloudpickle has sent it to this worker without its file's name.
        file = str(frame.f_globals.get("__file__") or file)
    if len(known) > _MOST_CODES:
        known.clear()
    return known.setdefault(id(code), Code(code, file))


def _package(file: str) -> str | None:
    generated = file.startswith("<") and file not in linecache.cache  # A notebook's cell is there.
    return STANDARD if generated else package_of(file)


def _source(code: CodeType, file: str) -> list[str]:
    """The lines of the code's file, or none if the file no longer holds this code."""
    try:
        if os.path.isfile(file):
            lines = _read(file, changed := os.path.getmtime(file))
            if changed < _OLD:
                return lines
        else:
            lines = linecache.cache[file][2]  # type: ignore[misc]
        outlines = _outlines("".join(lines))
    except (OSError, ValueError, SyntaxError, LookupError):
        return []
    return lines if _outline(code) in outlines.get(code.co_name, ()) else []


@functools.lru_cache(4)  # A large file takes a tenth of a second, and has many functions.
def _outlines(source: str) -> dict[str, list[object]]:
    found: dict[str, list[object]] = {}
    for code in _nested(compile_quietly(source)):
        found.setdefault(code.co_name, []).append(_outline(code))
    return found


@functools.lru_cache(4)
def _read(file: str, changed: float) -> list[str]:
    with tokenize.open(file) as opened:
        return opened.readlines()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _outline(code: CodeType) -> object:
    """Equal code objects would be too strict: a notebook compiles each statement by itself."""
    constants = [one for one in code.co_consts if type(one) is not CodeType]
    return code.co_varnames, code.co_names, constants, {line for *_, line in code.co_lines()}
