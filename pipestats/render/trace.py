"""A snapshot's timeline in the Chrome trace event format."""

from __future__ import annotations

import json
from typing import Any

from pipestats.stats import Snapshot, Worker


def trace(snapshot: Snapshot) -> str:
    slices: dict[tuple[Worker, str], list[tuple[float, float, str, bool]]] = {}
    for lane in snapshot.lanes:
        found = slices.setdefault((lane.owner, lane.worker), [])
        found += [(start, end, lane.tag, lane.task) for start, end in lane.timeline.tolist()]
    for call in snapshot.in_flight:
        if not call.dead:
            found = slices.setdefault((call.owner, call.worker), [])
            end = max(snapshot.end, call.started)
            found.append((call.started, end, f"{call.tag} (in flight)", False))
    origin = min((entry[0] for found in slices.values() for entry in found), default=0.0)
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    threads = 0
    for (owner, worker), found in slices.items():
        if (pid := processes.get(owner.process)) is None:
            pid = processes[owner.process] = len(processes) + 1
            events.append(_name("process_name", pid, 0, worker))
        tracks: list[tuple[int, list[int]]] = []  # each with the ends of its open slices
        for start, end, tag, awaited in sorted(found, key=lambda entry: (entry[0], -entry[1])):
            begin, finish = round((start - origin) * 1e9), round((end - origin) * 1e9)
            # Viewers drop a slice that overlaps another without nesting in it.
            for track in tracks:
                while track[1] and track[1][-1] <= begin:
                    track[1].pop()
                if not track[1] or (finish <= track[1][-1] and not awaited):
                    break
            else:
                threads += 1
                tracks.append(track := (threads, []))
                events.append(_name("thread_name", pid, threads, worker))
            track[1].append(finish)
            times = {"ts": begin / 1e3, "dur": (finish - begin) / 1e3}
            events.append({"name": tag, "ph": "X", "pid": pid, "tid": track[0], **times})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
