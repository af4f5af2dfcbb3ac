"""From the calls that were timed line by line to each line's share of a stage's own time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipestats.stats import Snapshot, StageStats
from pipestats.stats.histogram import NANO
from pipestats.stats.lines import LEAST_CALLS, Lines, Site, band_of

_LEAST_SHARE = 0.01
_ENOUGH = 0.05  # This many seconds of timed calls give lines, however few the calls are.
_NOISE = 0.15  # The timed calls may fall this far short of the stage's time and still explain it.
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")

Path = tuple[Site, ...]


@dataclass(frozen=True)
class Line:
    """Each moment of a stage counts for one line: the user's innermost, or else a library's."""

    tag: str
    file: str
    line: int
    function: str
    share: float  # of the stage's own time
    last_line: int  # It is a later one where a loop, or all that followed it, was timed as one.
    source: str  # It is empty if the file had changed or couldn't be read.
    inside: tuple[Line, ...] = ()  # The parts of `share` that the lines of a library took.


def lines(snapshot: Snapshot) -> tuple[Line, ...]:
    """The lines of all stages, the one with the most seconds first."""
    found = [line for tag, stage in snapshot.items() for line in _lines(tag, stage)]
    seconds = {tag: stage.self_seconds for tag, stage in snapshot.items()}
    return tuple(sorted(found, key=lambda line: -line.share * seconds[line.tag]))


def _lines(tag: str, stage: StageStats) -> Iterator[Line]:
    own: dict[Site, float] = defaultdict(float)
    below: dict[tuple[str, int], dict[Site, float]] = defaultdict(lambda: defaultdict(float))
    for path, share in shares(stage).items():
        own[site := path[owner(path)]] += share
        if site is not path[-1]:
            below[site[0].file, site[1]][path[-1]] += share
    for line in _by_first_line(tag, own):
        yield replace(line, inside=_by_first_line(tag, below[line.file, line.line]))


def owner(path: Path) -> int:
    """The place in the path of the line that its time counts for."""
    users = [at for at, (function, _, _) in enumerate(path) if not function.is_library]
    return users[-1] if users else len(path) - 1


def _by_first_line(tag: str, sites: dict[Site, float]) -> tuple[Line, ...]:
    found: dict[tuple[str, int], Line] = {}
    for (function, first, last), share in sorted(sites.items(), key=lambda entry: -entry[1]):
        text = dict(enumerate(function.source.split("\n"), function.line)).get(first, "").strip()
        new = Line(tag, function.file, first, function.name, 0.0, last, text)
        line = found.setdefault((function.file, first), new)
        last = max(line.last_line, last if share >= _LEAST_SHARE else 0)
        found[function.file, first] = replace(line, share=line.share + share, last_line=last)
    kept = (line for line in found.values() if line.share >= _LEAST_SHARE)
    return tuple(sorted(kept, key=lambda line: -line.share))


def shares(stage: StageStats) -> dict[Path, float]:
    """Each path's share of the stage's own time. They add up to 1 at most.

    A timed call stands for the elements that took about as long as it did. So a rare slow call
    that was timed counts as rare, and the time of those that weren't goes to no line.
    """
    section = stage.section(Lines)
    if section.calls < LEAST_CALLS and sum(t for *_, t in section.paths()) < _ENOUGH * NANO:
        return {}
    weights, times = _weights(stage, section), defaultdict[Path, float](float)
    for band, path, nanoseconds in section.paths():
        times[_without_inline(path)] += nanoseconds * weights.get(band, 0.0)
    explained, whole = sum(times.values()), stage.self_seconds * NANO
    if explained >= (1 - _NOISE) * whole:
        whole = explained
    return {path: amount / whole for path, amount in times.items() if path and amount}


def _weights(stage: StageStats, section: Lines) -> dict[int, float]:
    """For each band, how many elements each timed one stands for."""
    timed = {int(band): count for band, count in section.elements.items() if count}
    weights, latencies = dict.fromkeys(timed, 0.0), stage.latency_seconds
    counts = latencies.dense()
    for bucket in counts.nonzero()[0].tolist():
        band = band_of(latencies.bounds(bucket)[0])
        near = [band] if band in timed else [b for b in (band - 1, band + 1) if b in timed]
        for one in near:
            weights[one] += int(counts[bucket]) / len(near) / timed[one]
    return weights


def _without_inline(path: list[Site]) -> Path:
    """A comprehension's lines are those of the function that it is written in."""
    sites: list[Site] = []
    for function, first, last in path:
        outer = sites[-1][0] if sites and function.name in _INLINE else None
        within = outer and 0 <= first - outer.line <= outer.source.count("\n")
        if outer and within and outer.file == function.file:
            sites[-1] = outer, first, last
        else:
            sites.append((function, first, last))
    return tuple(sites)
