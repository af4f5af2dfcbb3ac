"""`pipestats report`: on a saved snapshot, or on a running or killed program."""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace

from pipestats.cli import files, programs
from pipestats.cli.files import CommandError, say
from pipestats.diagnosis import diagnose
from pipestats.stats import InFlight, Snapshot, text


def main(arguments: Namespace) -> int:
    source, paths = arguments.source, (arguments.html, arguments.trace, arguments.save)
    if source is None:
        if any(paths) or arguments.root:
            raise CommandError("report needs a FILE or PID for that option")
        return _list(arguments.json)
    html, trace, save = files.outputs(*paths, source=source)
    heading = None
    if source.isdecimal() and not os.path.isfile(source):
        heading, snapshot = _program(int(source), arguments.aggregator)
    else:
        snapshot = files.load(source)
    try:
        report = diagnose(snapshot, arguments.root)
    except ValueError as error:
        raise CommandError(str(error)) from None
    forms = (html, report.to_html), (trace, report.to_trace), (save, snapshot.to_json)
    for path, render in forms:
        if path:
            files.write(path, render())
    if heading and not arguments.json:
        print(*text.wrap(heading, "  "), sep="\n")
    print(report.to_json() if arguments.json else report)
    return 0


def _program(pid: int, number: int | None) -> tuple[str, Snapshot]:
    """A sentence on the program's state, and its snapshot."""
    found = programs.of_program(pid)
    if number is None:
        number = 1 + found.index(max(found, key=lambda source: len(source.snapshot)))
        if len(found) > 1:
            say(f"this is aggregator {number} of {len(found)}; --aggregator N picks another")
    elif not 1 <= number <= len(found):
        raise CommandError(f"{found[0]} has {text.plural(len(found), 'aggregator')}, not {number}")
    source = found[number - 1]
    for problem in source.problems.values():
        say(f"counts are missing, since {problem}")
    snapshot = source.snapshot
    if source.alive:
        return f"{source} is running.", snapshot
    calls = [call for one in found for call in one.snapshot.in_flight if call.pid == source.pid]
    # A stage that was only waiting for another thread is not where the program died.
    waiting = {tag for one in found for _, tag in one.snapshot.feeds}
    calls = [call for call in calls if call.tag not in waiting] or calls
    place = "outside any stage"
    if calls:
        last = max(calls, key=lambda call: call.started)
        place = f"in {text.quoted(last.tag)}{_waiting_for(snapshot, last)}"
    age = text.duration(max(time.time() - snapshot.end, 0))
    return f"{source} died {place}. It last recorded {age} ago.", snapshot


def _waiting_for(snapshot: Snapshot, consumer: InFlight) -> str:
    """The innermost stage of the worker that has been in its call the longest."""
    feeding = [call for call in snapshot.in_flight if call.consumer == consumer.tag]
    if not feeding:
        return ""
    owner = min(feeding, key=lambda call: call.started).owner
    inner = max((c for c in snapshot.in_flight if c.owner == owner), key=lambda call: call.started)
    return f", waiting for {text.quoted(inner.tag)} ({text.printable(inner.worker)})"


def _list(as_json: bool) -> int:
    found = programs.readable_stores()
    if as_json:
        entries = [
            {"pid": s.pid, "program": s.name, "running": s.alive, "tags": list(s.snapshot)}
            for s in found
        ]
        print(json.dumps(entries, indent=2))
    elif found:
        table = [("pid", "program", "state", "stages")]
        for source in found:
            age = text.duration(max(time.time() - source.snapshot.end, 0))
            state = "running" if source.alive else f"died, last seen {age} ago"
            table.append((str(source.pid), source.name, state, str(len(source.snapshot))))
        print(*text.columns(table, left=3), sep="\n")
    else:
        print("No program of yours is recording, and no killed one has left statistics.")
    return 0
