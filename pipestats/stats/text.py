"""Human units, and text that is safe and fits in a terminal."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence

from pipestats.notices import printable as printable

COLUMNS = 80
# A line may break at any space, other than that between a number and its unit.
_BREAK = re.compile(r"(?<!\d) | (?!(?:[num]?s|min|h|(?:[KMGTP]i)?B)\b)")


def quoted(name: str) -> str:
    return f'"{printable(name)}"'


def place(key: object, index: object, worker: str | None) -> str:
    """Names an element, such as `img/0137.png (element 137, worker 0)`."""
    names = [] if key is None else [str(key)]
    names += [] if index is None else [f"element {index}"]
    first, *rest = [*(names or ["an element"]), *filter(None, [worker])]
    return printable(f"{first} ({', '.join(rest)})" if rest else first)


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def clip(text: str, room: int) -> str:
    """Cut from the middle, since names often differ only at their end."""
    keep = min(len(text), room)
    clipped = text
    while width(clipped) > room and keep > 0:
        keep -= 1
        clipped = text[: (keep + 1) // 2] + "~" + text[len(text) - keep // 2 :]
    return clipped


def wrap(text: str, indent: str = "", room: int = COLUMNS) -> list[str]:
    """Break a sentence at spaces, counting wide characters twice."""
    lines, line = [], ""
    for word in _BREAK.split(text):
        if line.strip() and width(line + word) > room:
            lines.append(line.rstrip())
            line = indent
        for character in word:
            if width(line + character) > room:
                lines.append(line)
                line = indent
            line += character
        line += " "
    return [*lines, line.rstrip()]


def columns(rows: Sequence[Sequence[str]], left: int = 1, room: int = COLUMNS) -> list[str]:
    """Align rows. The first `left` columns are text, and give way where the rows don't fit."""
    widths = [max(width(cell) for cell in column) for column in zip(*rows, strict=True)]
    gap = 2 if sum(widths[left:]) + sum(widths[:left]) + 2 * len(widths) - 2 <= room else 1
    for _ in range(sum(widths) + gap * (len(widths) - 1) - room):
        widest = max(range(left), key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, 1)
    lines = []
    for row in rows:
        cells = []
        for number, (cell, size) in enumerate(zip(row, widths, strict=True)):
            cell = clip(cell, size)
            padding = " " * (size - width(cell))
            cells.append(cell + padding if number < left else padding + cell)
        lines.append((" " * gap).join(cells).rstrip())
    return lines


def _three_digits(value: float, units: Sequence[str], step: int) -> str:
    if not math.isfinite(value):
        return "-"
    for unit in units:
        if value < 999.5:
            digits = 0 if value >= 99.95 or value == 0 else 1 if value >= 9.995 else 2
            return f"{value:.{digits}f}{unit}"
        value /= step
    return f"{value * step:.0e}{units[-1]}"


def amount(value: float) -> str:
    return _three_digits(value, ("", "k", "M", "G", "T"), 1000)


def count(value: int) -> str:
    """Exact below ten million."""
    return f"{value:,}" if value < 10**7 else amount(value)


def plural(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def size(value: float) -> str:
    if value < 999.5:
        return f"{value:.0f} B"
    return _three_digits(value / 1024, (" KiB", " MiB", " GiB", " TiB", " PiB"), 1024)


def duration(seconds: float) -> str:
    if seconds >= 120:
        long = seconds >= 7200
        return _three_digits(seconds / (3600 if long else 60), (" h" if long else " min",), 1)
    return _three_digits(seconds * 1e9, (" ns", " us", " ms", " s"), 1000) if seconds else "0 s"


def percent(share: float) -> str:
    # Rounding must not turn "nearly all" into "all".
    return f"{share:.0%}" if share >= 0.9995 or share < 0.99 else "99%"
