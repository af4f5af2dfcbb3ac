"""From the contents of a store's files to one Snapshot."""

from __future__ import annotations

import struct
from dataclasses import replace

from pipestats.clock import EPOCH, now
from pipestats.stats import GroupStats, RunStats, Snapshot, StageStats
from pipestats.stats.histogram import NANO
from pipestats.stats.stage import MAX_GROUPS, OTHER_GROUP
from pipestats.store.parse import Contents, Tags


def assemble(files: list[Contents], start: float | None, tags: Tags = None) -> Snapshot:
    declared = sorted(
        (words[1], name[1], bool(words[0]))
        for contents in files
        for name, words in contents.cells.items()
        if name[0] == "tag"
    )
    parts: dict[str, list[StageStats]] = {
        tag: [] for _, tag, _ in declared if tags is None or tag in tags
    }
    for contents in files:
        for tag, stage in contents.stages:
            parts.setdefault(tag, []).append(stage)
    program = StageStats.merged(parts.pop("", []))
    scanning = {tag for _, tag, scans in declared if scans}
    groups = _groups(files)
    stages = {}
    for tag, found in parts.items():
        stage = StageStats.merged(found) if found else StageStats()
        if tag in scanning or tag in groups:
            stage = replace(stage, scans=tag in scanning, groups=groups.get(tag, {}))
        stages[tag] = stage
    end = now() + EPOCH
    began = [moment / NANO + EPOCH for moment, _, _ in declared if moment][:1]
    return Snapshot(
        stages,
        min([end, *began, start or end]),
        end,
        tuple(call for contents in files for call in contents.calls),
        len({a.process.get("pid") for a in files if a.alive and a.process.get("worker")}),
        _run(files),
        program,
        tuple(turn for contents in files for turn in contents.turns),
    )


def _groups(files: list[Contents]) -> dict[str, dict[str, GroupStats]]:
    # The oldest names are kept, so that no count ever moves from a group to "other".
    stages: dict[str, dict[str, GroupStats]] = {}
    entries = [entry for contents in files for entry in contents.groups if entry[0]]
    for _, tag, name, new in sorted(entries, key=lambda entry: entry[0]):
        groups = stages.setdefault(tag, {})
        if name not in groups and len(groups) - (OTHER_GROUP in groups) >= MAX_GROUPS:
            name = OTHER_GROUP
        groups[name] = groups.get(name, GroupStats()) + new
    return stages


def _run(files: list[Contents]) -> RunStats:
    roots = [contents.root for contents in files if contents.root]
    run = RunStats(max(roots)[1] if roots else None)
    cells = [cell for contents in files for cell in contents.cells.items()]
    for (kind, *name), words in sorted(cells, key=lambda cell: cell[1][1]):
        if kind == "steps":
            run.steps[name[0]] = run.steps.get(name[0], 0) + words[0]
        elif kind == "value" and words[1]:
            value = struct.unpack("d", struct.pack("q", words[0]))[0]
            run.values.setdefault(name[0], {})[name[1]] = value
        elif kind == "event":
            events = run.events.setdefault(name[0], {})
            events[name[1]] = events.get(name[1], 0) + words[0]
    return run
