"""Draws a frame of `top`. Everything is a rich Text, so that no tag is read as markup."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from rich.console import Group
from rich.text import Text

from pipestats.cli.recent import Frame
from pipestats.diagnosis.rows import StageRow
from pipestats.diagnosis.speed.remedies import without_workers
from pipestats.render import plain
from pipestats.stats import Snapshot, text
from pipestats.stats.progress import Progress

_COLOURS = {
    "input-bound": "yellow",
    "consumer-bound": "green",
    "stalled": "red",
    "unknown": "blue",
    "idle": "green",
}
_HEADINGS = ("stage", "where", "out", "rate", "size", "p50", "p99", "self/elem", "cpu", "share")
_WIDE_ONLY = ("where", "size", "p50", "p99")
_WIDE = 120
_LEAST_TABLE = 3  # These lines are the headings, one stage, and the number of the others.
_LEAST_TREND, _MOST_TREND = 10, 60


def draw(title: str, frame: Frame, width: int, height: int | None = None) -> Group:
    whole, judged = frame.whole, frame.judged
    title += f", {text.duration(whole.snapshot.seconds)} recorded"
    if frame.window_seconds:
        title += f"; rates over the last {text.duration(frame.window_seconds)}"
    is_plain = whole.verdict != "stalled" and "whole run" not in whole.headline
    scope = " (whole run)" if judged is whole and is_plain else ""
    verdict = f"{judged.verdict.upper()}: {judged.headline}{scope}"
    head = [
        Text(text.clip(title, width), "bold"),
        *_paragraph(verdict, width, f"bold {_COLOURS[judged.verdict]}"),
    ]
    if progress := whole.root and Progress.of(whole.snapshot[whole.root]):
        head += _paragraph(f"{text.quoted(str(whole.root))}: {progress}", width, "")
    alarms = [str(stall) for stall in whole.stalls if str(stall) != judged.headline][:3]
    head += [line for alarm in alarms for line in _paragraph(alarm, width, "red")]
    table = _table(frame, width)
    problems = [line for one in whole.problems[:3] for line in _paragraph(str(one), width, "red")]
    head[1:1] = problems[: max(height - len(head) - _LEAST_TABLE, 0) if height else None]
    if height and len(head) + len(table) > height:
        table = table[: max(height - len(head) - 1, 1)]
        table.append(Text(f"and {text.plural(len(frame.rows) + 1 - len(table), 'more stage')}"))
    advice = judged.advice[:1] if judged.verdict.endswith("bound") else ()
    if any(one.kind == "duplicates" for one in whole.problems):  # The window may not show them.
        advice = tuple(map(without_workers, advice))
    lines = head + table + [line for one in advice for line in _paragraph(one, width, "dim")]
    return Group(*lines[:height])


def _paragraph(sentence: str, width: int, style: str) -> list[Text]:
    return [Text(line, style) for line in text.wrap(sentence, "  ", width)]


def _table(frame: Frame, width: int) -> list[Text]:
    wide, stuck = width >= _WIDE, {stall.tag for stall in frame.whole.stalls}
    headings = [heading for heading in _HEADINGS if wide or heading not in _WIDE_ONLY]
    table = [[*headings, "  "]]
    marked = stuck if frame.whole.verdict == "stalled" else {frame.judged.bottleneck}
    for row in frame.rows:
        cells = _cells(row, frame.whole.snapshot)
        table.append([*(cells[name] for name in headings), "<-" if row.tag in marked else ""])
    lines = text.columns(table, 2 if wide else 1, width - _LEAST_TREND - 1)
    used = max(map(text.width, lines)) + 1
    room = min(width - used, _MOST_TREND)
    drawn = [Text(lines[0].ljust(used) + "trend"[: max(room, 0)], "dim", no_wrap=True)]
    for row, line in zip(frame.rows, lines[1:], strict=True):
        style = f"bold {_COLOURS[frame.judged.verdict]}" if row.tag in marked else ""
        trend = sparkline(frame.rates.get(row.tag, [])[-room:]) if room > 0 else ""
        padded = line + " " * (used - text.width(line))
        drawn.append(Text.assemble((padded, style), (trend, "cyan"), no_wrap=True))
    return drawn


def _cells(row: StageRow, snapshot: Snapshot) -> dict[str, str]:
    stage = snapshot[row.tag]
    return dict(zip(plain.HEADINGS, plain.cells(row), strict=True)) | {
        "stage": "  " * min(row.depth, 6) + text.printable(row.tag),
        "size": text.size(stage.size_bytes.mean) if stage.size_bytes.count else "",
        "p50": text.duration(stage.latency_seconds.quantile(0.5)),
        "p99": text.duration(stage.latency_seconds.quantile(0.99)),
    }


def sparkline(rates: Sequence[float]) -> str:
    """Scaled from zero, and blank only where nothing came."""
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    levels, most = " ▁▂▃▄▅▆▇█" if unicode else " .:-=+*%#", max(rates, default=0) or 1
    return "".join(levels[math.ceil(8 * rate / most)] for rate in rates)
