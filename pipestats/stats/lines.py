"""The section that holds the time of each line, in the calls that were timed line by line."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipestats.stats.counters import summed
from pipestats.stats.sections import Section

LEAST_CALLS = 5  # Fewer timed calls give no lines.
_MOST_PATHS = 600
_BAND, _KEY = re.compile(r"\d\d?"), re.compile(r"\d\d?( \w+:\d{1,9}(-\d{1,9})?)*")


def band_of(nanoseconds: float) -> int:
    """Elements whose latencies have the same power of two form a band."""
    return int(nanoseconds).bit_length()


@dataclass(frozen=True)
class Function:
    file: str
    name: str
    line: int  # Its source begins at this line.
    is_library: bool = False
    source: str = ""  # It is the text that ran, so no report reads a file. It may be unknown.


Site = tuple[Function, int, int]  # A function, and a first and last line in it.


@dataclass(frozen=True)
class Lines(Section, name="lines"):
    """A key of `nanoseconds` is a band and a path of calls, such as "21 9c1f:12 07aa:30-33".

    Each moment counts under one path only. A path may be empty, for time in no Python line.
    """

    calls: int = 0
    elements: dict[str, int] = field(default_factory=dict)  # what those calls gave, by band
    nanoseconds: dict[str, int] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)  # by their names in the paths

    @classmethod
    def merged(cls, parts: Sequence[Lines]) -> Lines:
        times = summed(part.nanoseconds for part in parts)
        if len(times) > _MOST_PATHS:
            for key in sorted(times, key=times.__getitem__)[:-_MOST_PATHS]:
                band, amount = key.partition(" ")[0], times.pop(key)
                times[band] = times.get(band, 0) + amount
        functions = {name: one for part in parts for name, one in part.functions.items()}
        functions |= {n: one for part in parts for n, one in part.functions.items() if one.source}
        elements = summed(part.elements for part in parts)
        return cls(sum(part.calls for part in parts), elements, times, functions)

    def since(self, earlier: Lines) -> Lines:
        def new(late: dict[str, int], early: dict[str, int]) -> dict[str, int]:
            return {key: n - early.get(key, 0) for key, n in late.items() if n > early.get(key, 0)}

        elements = new(self.elements, earlier.elements)
        times = new(self.nanoseconds, earlier.nanoseconds)
        return Lines(max(self.calls - earlier.calls, 0), elements, times, self.functions)

    def encode(self) -> Any:
        """Workers write it while they run, and the general encoder takes ten times as long."""
        functions = {name: dict(vars(one)) for name, one in self.functions.items()}
        return {**vars(self), "functions": functions}

    @classmethod
    def decode(cls, data: Any, where: str) -> Lines:
        lines = super().decode(data, where)
        keys = *map(_BAND.fullmatch, lines.elements), *map(_KEY.fullmatch, lines.nanoseconds)
        if not all(keys):
            raise ValueError(f"{where} has a wrong band or path")
        return lines

    def paths(self) -> Iterator[tuple[int, list[Site], int]]:
        """Each band and path with its nanoseconds. A path begins at the outermost function."""
        for key, amount in self.nanoseconds.items():
            band, *steps = key.split(" ")
            path = []
            for name, _, span in (step.partition(":") for step in steps):
                first, _, last = span.partition("-")
                if name in self.functions:
                    path.append((self.functions[name], int(first), int(last or first)))
            yield int(band), path, amount
