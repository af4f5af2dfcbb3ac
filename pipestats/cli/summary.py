"""The report at the end of `pipestats run`."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace

from pipestats import render
from pipestats.aggregators import default_aggregator
from pipestats.aggregators.memory import outside, steady
from pipestats.cli import files, nothing, programs
from pipestats.cli.files import CommandError, Request
from pipestats.cli.supervisor import Ending
from pipestats.diagnosis import diagnose
from pipestats.diagnosis.problems import uneven
from pipestats.diagnosis.stalls import time_limit
from pipestats.disk import directory
from pipestats.monitors.live import live_snapshot
from pipestats.stats import Snapshot, text
from pipestats.stats.incidents import Incidents
from pipestats.store import Store, View
from pipestats.wrap import loop


def prepare(ending: BaseException | None) -> None:
    """The script has ended. The store would be removed if only its workers knew of it."""
    store = default_aggregator()._store
    if ending:
        loop.note_crash([store], ending)


def write(request: Request) -> None:
    """In the script's own process."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    source = steady(default_aggregator(), own_rank=request.own_rank)
    _show(request, _at_interrupt(live_snapshot(source), default_aggregator()._store))


def write_after(request: Request, ending: Ending) -> None:
    """From outside, once the program has ended."""
    store, view = outside(request.folder)._store, View.saved(request.folder)
    if request.own_rank:
        others = {file.token for file in store.read(tags=()) if str(file.rank or 0) != request.rank}
        view = replace(view, hidden=view.hidden | others)
    snapshot = _at_ending(store.snapshot(view=view), ending)
    notes = []
    if ending.code < 0 and ending.code != -signal.SIGINT:
        name = next((a.name for a in signal.Signals if a == -ending.code), "a signal")
        cause = ", as when memory runs out" if name == "SIGKILL" else ""
        place = programs.loop_at_end(snapshot) if ending.is_sudden else ""
        notes = text.wrap(f"pipestats: the program was ended by {name}{cause}.{place}", "  ")
    _show(request, _at_interrupt(snapshot, store), notes)


def _at_ending(snapshot: Snapshot, ending: Ending) -> Snapshot:
    """The program's end cuts off the calls that were under way, which is no fault of theirs."""
    was_stopped = ending.was_asked or ending.code < 0
    has_crashed = bool(snapshot.program.section(Incidents).of("crash"))
    # Without such a cause, a launcher may have failed because a rank was killed.
    is_explained = not ending.is_sudden and (was_stopped or has_crashed or not ending.code)
    last = max((lane.last for lane in snapshot.lanes), default=0.0)
    calls = []
    for call in snapshot.in_flight:
        age = max(min(call.seconds, ending.time - call.started), 0.0)
        if not (call.dead and is_explained):
            calls.append(replace(call, seconds=age))
        elif was_stopped:
            calls.append(replace(call, seconds=age, dead=False))
        # The program went on for long without this process. A daemon thread may just have waited.
        elif call.thread == call.pid and last - call.started > time_limit(snapshot, None, call):
            calls.append(call)
    return replace(snapshot, in_flight=tuple(calls))


def _show(request: Request, snapshot: Snapshot, notes: Sequence[str] = ()) -> None:
    folder, root, rank, own_rank, save, html = request
    report = diagnose(snapshot, root if root in snapshot else None)
    if own_rank:  # This problem shows only in all the ranks together.
        shared = uneven.problems(outside(folder).snapshot())
        report = replace(report, problems=(*report.problems, *shared))
    lines = ["", render.as_text(report)] if report.snapshot else nothing.at_end(request.folder)
    if rank and lines:
        lines.insert(1, f"rank {rank}:")
    if root is not None and root not in snapshot:
        lines += text.wrap(f"--root names no stage: {text.quoted(root)}.", "  ")
    for path, form in ((save, report.snapshot.to_json), (html, report.to_html)):
        try:
            if path:
                files.write(path, form())
        except CommandError as error:
            lines.append(f"pipestats: {text.printable(str(error))}")
    # The script may have redirected or closed sys.stderr.
    with contextlib.suppress(OSError, ValueError):
        if sys.__stderr__ and (notes or lines):
            print(*notes, *lines, sep="\n", file=sys.__stderr__, flush=True)


def _at_interrupt(snapshot: Snapshot, store: Store) -> Snapshot:
    """With the calls that Ctrl-C ended in flight again, unless their threads went on."""
    # A loop's turn is ended only as the program exits, perhaps after a long clean-up.
    moments = list(map(float, directory.marks(store.path, directory.INTERRUPTED)))
    calls = [
        replace(call, seconds=min([call.seconds, *ages]))
        for file in store.read(tags=())
        for call in file.interrupted
        for ages in [[moment - call.started for moment in moments if moment > call.started]]
        if all(
            a.last < call.started + call.seconds for a in snapshot.lanes if a.owner == call.owner
        )
    ]
    return replace(snapshot, in_flight=(*snapshot.in_flight, *calls))
