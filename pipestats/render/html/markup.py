"""Builds HTML and SVG in which a plain string is always text."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from pipestats.stats.text import printable


class Markup(str):
    """What `element` returns: the only kind of string that isn't escaped."""


def element(name: str, /, *children: str | Iterable[str], **attributes: object) -> Markup:
    """`cls` stands for class, and an underscore in a name for a hyphen."""
    opening = name
    for key, value in attributes.items():
        if value is not None and value != "":
            shown = f"{value:.1f}" if isinstance(value, float) else str(value)
            opening += f' {"class" if key == "cls" else key.replace("_", "-")}="{_text(shown)}"'
    parts = (part for one in children for part in ([one] if isinstance(one, str) else one))
    inside = "".join(part if isinstance(part, Markup) else _text(part) for part in parts)
    return Markup(f"<{opening}>{inside}</{name}>")


def _text(value: str) -> str:
    return escape(printable(value))


def note(sentence: str) -> Markup:
    return element("p", sentence, cls="ps-note")


def name_cell(tag: str, depth: int = 0) -> Markup:
    """A long name is cut short, and pointing at it shows the whole."""
    indent = f"margin-left:{14 * min(depth, 8)}px" if depth else None
    return element("span", tag, cls="ps-name", style=indent, title=tag)


def svg(width: float, height: float, label: str, *children: Iterable[str], cls: str = "") -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    size = {"width": round(width), "height": round(height)}
    return element("svg", *children, viewBox=box, role="img", aria_label=label, cls=cls, **size)


def table(headings: Iterable[str], rows: Iterable[Markup]) -> Markup:
    head = element("thead", element("tr", (element("th", name) for name in headings)))
    return element("div", element("table", head, element("tbody", rows)), cls="ps-scroll")


def row(cells: Iterable[str], cls: str = "") -> Markup:
    return element("tr", (element("td", cell) for cell in cells), cls=cls)
