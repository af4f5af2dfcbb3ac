"""`pipestats run`: a script as under python, and then the report."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys
from argparse import Namespace

import pipestats
from pipestats.cli import files, script
from pipestats.cli.files import CommandError, say
from pipestats.cli.loaders import Loaders
from pipestats.notices import disabled
from pipestats.stats import text

_NOTHING = (
    "nothing was measured: the script read no torch DataLoader in its own process. "
    "Wrap any other iterable with pipestats.watch()."
)


def main(arguments: Namespace) -> int:
    argv = arguments.program[arguments.program[:1] == ["--"] :]
    if not argv:
        raise CommandError("run needs a script, or -m and a module")
    program = script.prepare(argv, arguments.module)
    save, html = files.outputs(arguments.save, arguments.html, source=argv[0])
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
    importlib.import_module("pipestats.monitors")
    importlib.import_module("pipestats.diagnosis.html")
    if arguments.port is not None:
        try:
            server = pipestats.serve(port=arguments.port)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise CommandError(f"can't serve on port {arguments.port}: {cause}") from None
        say(f"metrics at http://127.0.0.1:{server.port}/metrics")
    loaders = Loaders({"on_nonfinite": "count" if arguments.nan else "off"})
    loaders.install()
    atexit.register(_finish, os.getpid(), loaders, save, html)
    if arguments.watchdog:
        watchdog = pipestats.Watchdog(arguments.watchdog)
        watchdog.begin()
        atexit.register(watchdog.end)


def _finish(pid: int, loaders: Loaders, save: str | None, html: str | None) -> None:
    if os.getpid() != pid:  # a child that the script forked
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    report = pipestats.report()
    lines = ["", str(report)] if report.snapshot else text.wrap(f"pipestats: {_NOTHING}", "  ")
    for known in loaders.known if len(loaders.known) > 1 else ():
        lines += text.wrap(
            f"{text.quoted(known.tag)} is {text.printable(known.description)}.", "  "
        )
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
