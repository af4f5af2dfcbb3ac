"""The report as HTML: no script, and nothing that is loaded from elsewhere."""

from __future__ import annotations

from pipestats.diagnosis.report import Report
from pipestats.render.html import sections
from pipestats.render.html.markup import element
from pipestats.render.html.style import PAGE_STYLE, STYLE

_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def fragment(report: Report) -> str:
    """For a notebook's cell: each style rule applies only inside it."""
    # The other two classes keep a notebook from typesetting a tag such as "$a$" as a formula.
    body = element("div", sections.body(report), cls="pipestats tex2jax_ignore mathjax_ignore")
    return f"<style>{STYLE}</style>{body}"


def page(report: Report) -> str:
    title = element("title", f"pipestats: {report.verdict}")
    return (
        f'<!doctype html>\n<html lang="en"><head>{_HEAD}{title}<style>{PAGE_STYLE}</style></head>'
        f"<body>{fragment(report)}</body></html>\n"
    )
