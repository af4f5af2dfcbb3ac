"""`pipestats diff`: two saved runs, stage by stage."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from pipestats.cli import diff_data, files
from pipestats.cli.files import CommandError, say
from pipestats.diagnosis import Report, diagnose
from pipestats.diagnosis.graph import by_host
from pipestats.diagnosis.lanes import at_once, by_owner
from pipestats.stats import text
from pipestats.stats.histogram import NANO
from pipestats.stats.settings import Cores, LoaderSettings

Figures = dict[str, Any]


def main(arguments: Namespace) -> int:
    paths = arguments.before, arguments.after
    snapshots = [files.load(path) for path in paths]
    for path, snapshot in zip(paths, snapshots, strict=True):
        if arguments.root is not None and arguments.root not in snapshot:
            raise CommandError(f"{path} has no stage {text.quoted(arguments.root)}")
    before = diagnose(snapshots[0], arguments.root)
    # The same loop on both sides, even if another has become the busiest.
    after = diagnose(snapshots[1], before.root if before.root in snapshots[1] else None)
    if arguments.root is None and (other := _swapped(before, after)):
        raise CommandError(
            f"{text.quoted(other)} in AFTER seems to be BEFORE's {text.quoted(before.root or '')}: "
            "the loaders were first read in another order. Name them with instrument(), or "
            "insist with --root"
        )
    result, least = compare(before, after), arguments.fail_below
    if least is not None and result["ratio"] is None:
        raise CommandError(f"--fail-below has no speed to judge: {_obstacle(result)}")
    data = result["data"] = diff_data.compare(*snapshots)
    print(json.dumps(result, indent=2) if arguments.json else _text(result))
    code = 0
    if least is not None and result["ratio"] < least:
        say(f"the speed is {result['ratio']:.4g} times what it was, which is below {least:g}")
        code = 1
    if arguments.fail_on_data and data["changes"]:
        say(f"the data shows {text.plural(len(data['changes']), 'change')}")
        code = 1
    elif arguments.fail_on_data and (obstacle := diff_data.obstacle(data)):
        raise CommandError(f"--fail-on-data can't judge the data: {obstacle}")
    return code


def _swapped(before: Report, after: Report) -> str | None:
    """`run` numbers loaders as they are first read, so only an epoch's rows tell them apart."""

    def epochs(report: Report) -> dict[str, float]:
        return {
            tag: stage.rows / passes
            for tag, stage in report.snapshot.items()
            if re.fullmatch(r"loader\d*", tag) and (passes := sum(a.passes for a in stage.lanes))
        }

    old, new, root = epochs(before), epochs(after), before.root or ""
    if root not in old or root not in new or new[root] == old[root]:
        return None
    return next((tag for tag in new if new[tag] == old[root] != old.get(tag)), None)


def compare(before: Report, after: Report) -> Figures:
    old, new = _run(before), _run(after)
    rates = old["rows_per_second"], new["rows_per_second"]
    comparable = old["root"] == new["root"] and all(rates)
    stages = _stages(before), _stages(after)
    return {
        "ratio": rates[1] / rates[0] if comparable else None,
        "before": old,
        "after": new,
        "stages": [
            {"tag": tag, "before": stages[0].get(tag), "after": stages[1].get(tag)}
            for tag in {**stages[1], **stages[0]}
        ],
        "settings": _changed_settings(before, after),
    }


def _changed_settings(*reports: Report) -> list[Figures]:
    """What either run didn't record is no change."""
    old, new = map(_settings, reports)
    return [
        {"tag": tag, "setting": name, "before": value, "after": new[tag, name]}
        for (tag, name), value in old.items()
        if new.get((tag, name), value) != value
    ]


def _settings(report: Report) -> dict[tuple[str | None, str], object]:
    cores = report.snapshot.program.section(Cores).count
    found: dict[tuple[str | None, str], object] = {(None, "cores"): cores} if cores else {}
    for tag, stage in report.snapshot.items():
        if (settings := stage.section(LoaderSettings)).workers is not None:
            values = vars(settings) | ({"workers": "varied"} if settings.varied else {})
            found |= {(tag, name): values[name] for name in values if name not in ("varied", "gpu")}
    return found


def _run(report: Report) -> Figures:
    return {
        "root": report.root,
        "rows_per_second": _speed(report),
        "verdict": report.verdict,
        "bottleneck": report.bottleneck,
        "wait_fraction": report.wait_fraction,
    }


def _speed(report: Report) -> float | None:
    """Rows per second, as batch sizes may differ. Start-up counts: eager sources work then."""
    stage = report.snapshot.get(report.root or "")
    if not stage or not stage.elements:
        return None
    graphs = by_host(report.snapshot.lanes, report.root).values()
    roots = [lane for graph in graphs for lane in graph.roots]
    longest = 0.0
    for graph in graphs:
        times = [sum(a.covered_ns + a.gap_ns for a in lanes) for lanes in by_owner(graph.roots)]
        longest = max([longest, *times, sum(times) / at_once(graph.roots)])
    rows = stage.rows * sum(lane.elements for lane in roots) / stage.elements
    return rows * NANO / longest if longest else None


def _stages(report: Report) -> dict[str, Figures]:
    found = {}
    for row in report.stages:
        stage = report.snapshot[row.tag]
        found[row.tag] = {
            "elements": stage.elements,
            "self_seconds_per_element": row.self_seconds_per_element,
            "mean_size_bytes": stage.size_bytes.mean if stage.size_bytes.count else None,
            "errors": stage.errors,
            "nonfinite": stage.nan + stage.inf if stage.scans else None,
        }
    return found


def _obstacle(result: Figures) -> str:
    for side in ("before", "after"):
        if not result[side]["rows_per_second"]:
            return f"no loop consumed any rows in {side.upper()}"
    old, new = (text.quoted(result[side]["root"]) for side in ("before", "after"))
    return f"the loop consumes {old} in BEFORE and {new} in AFTER"


def _text(result: Figures) -> str:
    old, new = result["before"], result["after"]
    if result["ratio"] is None:
        sentences = [f"The speeds can't be compared: {_obstacle(result)}."]
    else:
        rates = " -> ".join(text.amount(run["rows_per_second"]) for run in (old, new))
        sentences = [f"{text.quoted(new['root'])} runs at {result['ratio']:.2f}x: {rates} rows/s."]
    sentences.append(f"It was {_verdict(old)}, and is {_verdict(new)}.")
    for one in result["settings"]:
        owner = "The program" if one["tag"] is None else text.quoted(one["tag"])
        values = (f"{v:g}" if type(v) is float else str(v) for v in (one["before"], one["after"]))
        sentences.append(f"{owner} changed its {one['setting']}: {' -> '.join(values)}.")
    table: list[tuple[str, ...]] = [("stage", "self/elem", "after", "change", "size/elem", "after")]
    # With workers, a loader's self time is its wait for them, so it can't be compared.
    waiting = {one["tag"] for one in result["settings"] if one["setting"] == "workers"}
    notes = []
    for stage in result["stages"]:
        tag, sides = text.printable(stage["tag"]), (stage["before"] or {}, stage["after"] or {})
        times = [side.get("self_seconds_per_element") for side in sides]
        sizes = [side.get("mean_size_bytes") for side in sides]
        change = f"{times[1] / times[0] - 1:+,.0%}" if times[0] and times[1] is not None else ""
        change = "" if stage["tag"] in waiting else change
        change = change if all(sides) else "removed" if sides[0] else "added"
        table.append((tag, *_cells(times, text.duration), change, *_cells(sizes, text.size)))
        for key, noun in (("errors", "errors"), ("nonfinite", "NaN or Inf")):
            counts = [side.get(key) for side in sides]
            if any(counts):
                before, after = ("uncounted" if n is None else f"{n:,}" for n in counts)
                notes.append(f'"{tag}": {before} -> {after} {noun}.')
    lines = [line for sentence in sentences for line in text.wrap(sentence, "  ")]
    return "\n".join([*lines, *text.columns(table), *notes, *diff_data.lines(result["data"])])


def _cells(values: list[float | None], show: Callable[[float], str]) -> list[str]:
    return ["-" if value is None else show(value) for value in values]


def _verdict(run: Figures) -> str:
    verdict = "without a verdict" if run["verdict"] == "unknown" else str(run["verdict"])
    return f"{verdict} at {text.quoted(run['bottleneck'])}" if run["bottleneck"] else verdict
