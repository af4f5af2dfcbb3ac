"""The report at the end of `pipestats run`."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import replace

from pipestats import render
from pipestats.aggregators import default_aggregator
from pipestats.cli import files
from pipestats.cli.files import CommandError
from pipestats.diagnosis import diagnose
from pipestats.monitors.live import live_snapshot
from pipestats.stats import Snapshot, text
from pipestats.wrap import loop

_NOTHING = (
    "nothing was measured: the script read no torch DataLoader in its own process. "
    "Wrap any other iterable with pipestats.watch()."
)


def prepare(ending: BaseException | None) -> None:
    """The script has ended. The store would be removed if only its workers knew of it."""
    store = default_aggregator()._store
    if isinstance(ending, Exception):
        loop.note_crash([store], ending)


def write(root: str | None, rank: str | None, save: str | None, html: str | None) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    snapshot = _at_interrupt(live_snapshot(default_aggregator()))
    report = diagnose(snapshot, root if root in snapshot else None)
    lines = (
        ["", render.as_text(report)]
        if report.snapshot
        else text.wrap(f"pipestats: {_NOTHING}", "  ")
    )
    if rank:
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
        if sys.__stderr__:
            print(*lines, sep="\n", file=sys.__stderr__, flush=True)


def _at_interrupt(snapshot: Snapshot) -> Snapshot:
    """With the calls that Ctrl-C ended in flight again, unless their threads went on."""
    calls = [
        call
        for file in default_aggregator()._store.read(tags=())
        for call in file.interrupted
        if all(
            a.last < call.started + call.seconds for a in snapshot.lanes if a.owner == call.owner
        )
    ]
    return replace(snapshot, in_flight=(*snapshot.in_flight, *calls))
