"""`pipestats run`: a script as under python, and then the report."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import pipestats
from pipestats.cli import files, script
from pipestats.cli.files import CommandError, say
from pipestats.diagnosis import Report, diagnose
from pipestats.hooks import adapters
from pipestats.monitors.live import live_snapshot
from pipestats.notices import disabled
from pipestats.process import launched_rank
from pipestats.stats import Snapshot, text

_NOTHING = (
    "nothing was measured: the script read no torch DataLoader in its own process. "
    "Wrap any other iterable with pipestats.watch()."
)


def main(arguments: Namespace) -> int:
    argv = arguments.program[arguments.program[:1] == ["--"] :]
    if not argv:
        raise CommandError("run needs a script, or -m and a module")
    program = script.prepare(argv, arguments.module)
    save, html = files.outputs(_own(arguments.save), _own(arguments.html), source=argv[0])
    if disabled():
        say("PIPESTATS_DISABLE is set, so nothing is measured or written")
    else:
        _measure(arguments, save, html)
    program()
    return 0


def _measure(arguments: Namespace, save: str | None, html: str | None) -> None:
    # Exit hooks run last to first: the script's, then the report, then the store's removal.
    pipestats.default_aggregator()
    # Imported now: a class made in an exit hook makes Python forget that Ctrl-C ended the script.
    importlib.import_module("pipestats.render")
    if arguments.port is not None:
        try:
            server = pipestats.serve(port=arguments.port)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise CommandError(f"can't serve on port {arguments.port}: {cause}") from None
        say(f"metrics at http://127.0.0.1:{server.port}/metrics")
    for adapter in adapters:
        adapter.install({"on_nonfinite": "count" if arguments.nan else "off"})
    atexit.register(_finish, os.getpid(), arguments.root, save, html)
    if arguments.watchdog:
        watchdog = pipestats.Watchdog(arguments.watchdog)
        watchdog.begin()
        atexit.register(watchdog.end)


def _finish(pid: int, root: str | None, save: str | None, html: str | None) -> None:
    if os.getpid() != pid:  # a child that the script forked
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    found = {tag: what for adapter in adapters for tag, what in adapter.found.items()}
    report = _report(found, root)
    lines = ["", str(report)] if report.snapshot else text.wrap(f"pipestats: {_NOTHING}", "  ")
    if rank := _rank():
        lines.insert(1, f"rank {rank}:")
    for sentence in _remarks(report, found, root):
        lines += text.wrap(text.printable(sentence), "  ")
    for path, render in ((save, report.snapshot.to_json), (html, report.to_html)):
        try:
            if path:
                files.write(path, render())
        except CommandError as error:
            lines.append(f"pipestats: {text.printable(str(error))}")
    # The script may have redirected or closed sys.stderr.
    with contextlib.suppress(OSError, ValueError):
        if sys.__stderr__:
            print(*lines, sep="\n", file=sys.__stderr__, flush=True)


def _report(found: dict[str, str], root: str | None) -> Report:
    snapshot = _at_interrupt(live_snapshot(pipestats.default_aggregator()))
    report = diagnose(snapshot, root if root in snapshot else None)
    # Where the script reads on a thread, the diagnosis finds no root by itself.
    if report.root is None and (read := [tag for tag in found if tag in snapshot]):
        return diagnose(snapshot, max(read, key=lambda tag: snapshot[tag].latency_seconds.sum))
    return report


def _at_interrupt(snapshot: Snapshot) -> Snapshot:
    """With the calls that Ctrl-C ended in flight again, unless their threads went on."""
    calls = [
        call
        for file in pipestats.default_aggregator()._store.read(tags=())
        for call in file.interrupted
        if all(
            a.last < call.started + call.seconds for a in snapshot.lanes if a.owner == call.owner
        )
    ]
    return replace(snapshot, in_flight=(*snapshot.in_flight, *calls))


def _remarks(report: Report, found: dict[str, str], root: str | None) -> Iterator[str]:
    if root is not None and root not in report.snapshot:
        yield f"--root names no stage: {text.quoted(root)}."
    for tag, what in found.items() if len(found) > 1 else ():
        sentence = f"{text.quoted(tag)} is {what}."
        if tag != report.root and tag in report.snapshot:
            own = pipestats.report(replace(report.snapshot, in_flight=()), root=tag)
            cause = f", at {text.quoted(own.bottleneck)}" if own.bottleneck else ""
            sentence += "" if own.verdict == "unknown" else f" It is {own.verdict}{cause}."
        yield sentence


def _rank() -> str | None:
    """Under torchrun, srun or mpirun, each rank runs this command."""
    rank = launched_rank()
    return str(rank.number) if rank and rank.one_of_several else None


def _own(path: str | None) -> str | None:
    """Each rank's own file."""
    stem, suffix = os.path.splitext(path or "")
    return f"{stem}.{_rank()}{suffix}" if path and _rank() else path
