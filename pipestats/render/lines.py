"""The costliest lines of the stages that the verdict names, as text."""

from __future__ import annotations

import os
from collections.abc import Iterator

from pipestats.diagnosis.lines import Line, shares
from pipestats.diagnosis.report import Report
from pipestats.stats import StageStats, text

_SHOWN, _SHOWN_INSIDE = 3, 2
_LEAST_SHOWN, _LEAST_INSIDE = 0.05, 0.1  # Smaller shares are left to the HTML and the JSON.
_MUCH_UNSEEN = 0.25


def blamed(report: Report) -> list[str]:
    """The tags that the verdict names, where they have lines."""
    tags = report.bottleneck, report.loop_bottleneck
    return [tag for tag in dict.fromkeys(tags) if tag and any(a.tag == tag for a in report.lines)]


def costly_lines(report: Report) -> Iterator[str]:
    for tag in blamed(report):
        # Lines are added up, so one rank's wait for another shows beside that one's work.
        hosts = {lane.host for lane in report.snapshot[tag].lanes}
        where = text.quoted(tag) + (", over all ranks and hosts" if len(hosts) > 1 else "")
        yield from text.wrap(f"The lines that take most of the time in {where}:", "  ")
        top, *others = [line for line in report.lines if line.tag == tag][:_SHOWN]
        for line in (top, *(one for one in others if one.share >= _LEAST_SHOWN)):
            yield _fit(f"{text.percent(line.share):>6}  {place(line)}")
            if line.source:
                yield _fit(f"          {line.source}")
            for part in line.inside[:_SHOWN_INSIDE]:
                if part.share >= _LEAST_INSIDE and part.source:
                    share = text.percent(part.share)
                    yield _fit(f"            {share} at {place(part)}: {part.source}")
        if remark := unseen(report.snapshot[tag]):
            yield from text.wrap(f"  {remark}", "  ")


def place(line: Line) -> str:
    last = f"-{line.last_line}" if line.last_line > line.line else ""
    return f"{os.path.basename(line.file)}:{line.line}{last} in {line.function}"


def unseen(stage: StageStats) -> str:
    rest = 1 - sum(shares(stage).values())
    sentence = (
        f"No line is known for {text.percent(rest)} of its time, which went to calls unlike the "
        "timed ones, such as first or slower calls, or to native code."
    )
    return sentence if rest >= _MUCH_UNSEEN else ""


def _fit(line: str) -> str:
    line = text.printable(line.replace("\t", " "))
    kept = line[: text.COLUMNS]
    while text.width(kept) + (kept != line) > text.COLUMNS:
        kept = kept[:-1]
    return line if kept == line else f"{kept}~"
