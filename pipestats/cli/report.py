"""`pipestats report`: on a saved snapshot, or on a running or killed program."""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from pipestats.aggregators.memory import outside
from pipestats.cli import files, programs
from pipestats.cli.files import CommandError, say
from pipestats.diagnosis import diagnose
from pipestats.diagnosis.lanes import by_owner
from pipestats.diagnosis.stalls import time_limit
from pipestats.monitors.live import with_stacks
from pipestats.stats import InFlight, Role, Snapshot, text
from pipestats.stats.histogram import NANO
from pipestats.wrap.stacks import stack_of

# A loop that is only between two steps is sent no signal.
_LEAST_REST_SECONDS, _REST_STEPS = 2.0, 10
_STACK_LINES = 24


def main(arguments: Namespace) -> int:
    sources, paths = arguments.sources, (arguments.html, arguments.trace, arguments.save)
    if not sources:
        if any(paths) or arguments.root:
            raise CommandError("report needs a FILE or PID for that option")
        return _list(arguments.json)
    html, trace, save = files.outputs(*paths, sources=sources)
    lines: list[str] = []
    parts = []
    for source in sources:
        if source.isdecimal() and not os.path.isfile(source):
            parts.append(_program(int(source), arguments.aggregator, lines))
        else:
            parts.append(files.load(source))
    snapshot = _merged(sources, parts) if parts[1:] else parts[0]
    try:
        report = diagnose(snapshot, arguments.root)
    except ValueError as error:
        raise CommandError(str(error)) from None
    forms = (html, report.to_html), (trace, report.to_trace), (save, snapshot.to_json)
    for path, render in forms:
        if path:
            files.write(path, render())
    if lines and not arguments.json:
        print(*lines, sep="\n")
    print(report.to_json() if arguments.json else report)
    return 0


def _merged(names: list[str], parts: list[Snapshot]) -> Snapshot:
    """Each part is a host, named after its file, unless it names its own hosts."""
    holders: dict[object, int] = {}
    for at, part in enumerate(parts):
        for lane in part.lanes:
            if (first := holders.setdefault(lane.owner.process, at)) != at:
                raise CommandError(
                    f"{names[first]} and {names[at]} hold the same process, which would count twice"
                )
    return Snapshot.merged(
        [
            part
            if any(a.owner.host for a in part.lanes)
            else part.on_host(name.removesuffix(".json"))
            for name, part in zip(names, parts, strict=True)
        ]
    )


def _program(pid: int, number: int | None, lines: list[str]) -> Snapshot:
    """Its snapshot. What there is to say of the program's state is added to `lines`."""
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
        limit = partial(time_limit, snapshot, None)
        snapshot = with_stacks(snapshot, limit, partial(stack_of, aggregator=outside(source.path)))
        lines += [*text.wrap(f"{source} is running.", "  "), *_resting_loops(source, snapshot)]
        return snapshot
    calls = [call for one in found for call in one.snapshot.in_flight if call.pid == source.pid]
    # A stage that was only waiting for another thread is not where the program died.
    waiting = {tag for one in found for _, tag in one.snapshot.feeds}
    calls = [call for call in calls if call.tag not in waiting] or calls
    place = "outside any stage"
    if calls:
        last = max(calls, key=lambda call: call.started)
        place = f"in {text.quoted(last.tag)}{_waiting_for(snapshot, last)}"
    age = text.duration(max(time.time() - snapshot.end, 0))
    loop = "" if calls else programs.loop_at_end(snapshot)
    lines += text.wrap(f"{source} died {place}.{loop} It last recorded {age} ago.", "  ")
    return snapshot


def _resting_loops(source: programs.ProgramStore, snapshot: Snapshot) -> Iterator[str]:
    """The stack of each loop that has long been outside any stage, as in a hung collective."""
    busy = {call.owner for call in snapshot.in_flight}
    mains = [lane for lane in snapshot.lanes if lane.owner.role == Role.MAIN and lane.elements]
    for lanes in by_owner(lane for lane in mains if lane.owner not in busy):
        last, pid = max(lanes, key=lambda a: a.last), source.pid_of.get(lanes[0].owner.process)
        rest, step = snapshot.end - last.last, max(a.gap_ns / a.elements for a in lanes) / NANO
        if pid and rest > max(_LEAST_REST_SECONDS, _REST_STEPS * step):
            call = InFlight("", "", last.owner, None, 0.0, 0.0, None, None, False, pid, pid)
            if stack := stack_of(call, outside(source.path)):
                name = text.printable(last.worker)
                yield f"{name} has been outside any stage for {text.duration(rest)}, and is at:"
                yield from map(text.printable, stack.splitlines()[-_STACK_LINES:])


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
