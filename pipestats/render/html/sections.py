"""The report's sections, from the verdict down to the evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pipestats.diagnosis.report import Report
from pipestats.diagnosis.speed.advice import times
from pipestats.render.html import charts, fields, history, pipeline
from pipestats.render.html.lines import listings
from pipestats.render.html.markup import Markup, element, name_cell, note, row, table
from pipestats.render.html.timeline import timeline
from pipestats.render.plain import HEADINGS, cells, further_advice, row_counts
from pipestats.stats import Histogram, text


def body(report: Report) -> Iterator[Markup]:
    for problem in report.problems:
        yield element("div", element("b", f"{problem.kind}: "), problem.message, cls="ps-alarm")
    yield from _verdict(report)
    snapshot, rows = report.snapshot, report.stages
    if not rows:
        return
    latencies = {one.tag: snapshot[one.tag].latency_seconds for one in rows}
    sizes = {one.tag: snapshot[one.tag].size_bytes for one in rows}
    sections = {
        "Pipeline": [note(_flow(report)), pipeline.picture(report)],
        "Findings": _findings(report),
        "Fields": fields.tables(report),
        "Where the time goes": _time(report),
        "Lines": listings(report),
        "History": history.charts(report),
        "Epochs": history.epochs(report),
        "Workers": timeline(report),
        "Latency": _distributions(report, latencies, text.duration, ", upstream included"),
        "Size": _distributions(report, sizes, text.size, ""),
        "Groups": _groups(report),
    }
    for heading, parts in sections.items():
        if parts:
            yield element("section", element("h2", heading), parts)


def _flow(report: Report) -> str:
    shares = " A line's width is the share of the loop's wait that lies behind it."
    return "Times are each stage's own." + (
        shares if any(one.share for one in report.stages) else ""
    )


def _verdict(report: Report) -> Iterator[Markup]:
    snapshot, headline = report.snapshot, report.headline
    scope = f"pipestats · {text.plural(len(snapshot), 'stage')} · {text.duration(snapshot.seconds)}"
    badge = element("span", report.verdict, cls=f"ps-verdict ps-{report.verdict}")
    yield element("div", badge, element("span", scope, cls="ps-note"), cls="ps-top")
    yield element("h1", headline[:1].upper() + headline[1:])
    wait, gain, startup = report.wait_fraction, report.max_speedup, report.startup_seconds
    fixed = "fixing it gains" if report.bottleneck else "a faster input gains"
    figures = {
        "bottleneck": report.bottleneck,
        f"{fixed} at most": None if gain is None else times(gain),
        "most of the loop's own work": report.loop_bottleneck,
        "the loop waits": None if wait is None else text.percent(wait),
        "start-up of a pass": None if startup is None else text.duration(startup),
    }
    cards = (
        element("div", element("span", name, cls="ps-note"), element("b", value), cls="ps-figure")
        for name, value in figures.items()
        if value
    )
    yield element("div", cards, cls="ps-figures")
    yield element("ul", (element("li", sentence) for sentence in further_advice(report)))
    for stall in report.stalls:
        if stall.stack:
            lines = (part for line in stall.stack.splitlines() for part in (line, Markup("\n")))
            yield element("div", f"{stall}.", element("pre", lines), cls="ps-alarm")


def _mark(report: Report, tag: str) -> str:
    return "ps-hot" if tag == report.bottleneck else ""


def _time(report: Report) -> list[Markup]:
    blamed = any(one.share for one in report.stages)
    # Where the loop hardly waits no stage is to blame, so there are no shares to draw.
    last = ("share of the wait", "") if blamed else ()
    lines = []
    for one in report.stages:
        *figures, share = cells(one)[1:]
        total = text.duration(report.snapshot[one.tag].self_seconds)
        bar = ("" if one.share is None else charts.bar(one.share), share) if blamed else ()
        name = name_cell(one.tag, one.depth)
        lines.append(row((name, *figures, total, *bar), _mark(report, one.tag)))
        if counts := row_counts(one):
            lines.append(row(("", "(rows)", *counts, *[""] * (4 + len(last))), "ps-more"))
    legend = (
        "Self time leaves out nested stages. A low CPU share means waiting: for I/O or a queue."
    )
    return [note(legend), table((*HEADINGS[:-1], "self time", *last), lines)]


def _distributions(
    report: Report, histograms: dict[str, Histogram], show: Callable[[float], str], remark: str
) -> list[Markup]:
    used = {tag: histogram for tag, histogram in histograms.items() if histogram.count}
    if not used:
        return []
    axis, lines = charts.Axis(used.values(), show), []
    for tag, one in used.items():
        figures = map(show, (one.min, one.quantile(0.5), one.quantile(0.99), one.max, one.sum))
        lines.append(row((name_cell(tag), axis.draw(one), *figures), _mark(report, tag)))
    return [
        note(f"Of each element{remark}. The axis is logarithmic."),
        table(("stage", axis.labels(), "min", "p50", "p99", "max", "total"), lines),
    ]


def _findings(report: Report) -> list[Markup]:
    parts, lines = [], []
    if origin := report.nonfinite_origin:
        stage = report.snapshot[origin.tag]
        listed = element("ul", (element("li", f"{f.label}: {f.place}") for f in stage.findings))
        intro = f"{text.quoted(origin.tag)} is the origin. Its first finding, and its latest:"
        parts.append(element("div", intro, listed, cls="ps-alarm"))
    for one in report.stages:
        s = report.snapshot[one.tag]
        scanned, others = (s.nan, s.inf, s.nulls), (s.errors, s.unsized, s.unscanned, s.failures)
        if any(scanned + others):
            # A stage that doesn't scan has no count, which is not the same as none.
            counts = [text.count(count) if s.scans else "-" for count in scanned]
            first = s.first_nonfinite.place if s.first_nonfinite else ""
            lines.append(
                row((name_cell(one.tag), *counts, *map(text.count, others), name_cell(first)))
            )
    headings = "stage", "NaN", "Inf", "nulls", "errors", "unsized", "unscanned", "failures", "first"
    return [*parts, table(headings, lines)] if lines else parts


def _groups(report: Report) -> list[Markup]:
    lines = []
    for one in report.stages:
        stage = report.snapshot[one.tag]
        total = sum(group.rows for group in stage.groups.values()) or 1
        for name, group in sorted(stage.groups.items(), key=lambda entry: -entry[1].rows):
            size = text.size(group.size_bytes) if stage.size_bytes.count else "-"
            counts = text.count(group.elements), text.count(group.rows), size
            share = charts.bar(group.rows / total), text.percent(group.rows / total)
            lines.append(row((name_cell(one.tag), name_cell(name), *counts, *share)))
    headings = "stage", "group", "elements", "rows", "size", "share of rows", ""
    return [table(headings, lines)] if lines else []
