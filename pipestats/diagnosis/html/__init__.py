"""The report as HTML."""

from __future__ import annotations

from html import escape

from pipestats.diagnosis.report import Report


def fragment(report: Report) -> str:
    return f"<pre>{escape(str(report))}</pre>"


def page(report: Report) -> str:
    return f'<!doctype html><meta charset="utf-8"><title>pipestats</title>{fragment(report)}'
