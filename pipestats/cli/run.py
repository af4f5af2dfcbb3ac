"""`pipestats run`: a script as under python, and then the report.

The script may set `OMP_NUM_THREADS` and the like on its first line. So nothing here imports numpy,
or the rest of pipestats, before the script has.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util  # noqa: F401 (its exit hook removes the store, and must run after ours)
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator

from pipestats.adapters.block import stage_options
from pipestats.cli import files, script
from pipestats.cli.files import CommandError, say
from pipestats.hooks import adapters, on_default_store
from pipestats.notices import disabled
from pipestats.process import launched_rank


def main(arguments: Namespace) -> int:
    argv = arguments.program[arguments.program[:1] == ["--"] :]
    if not argv:
        raise CommandError("run needs a script, or -m and a module")
    program = script.prepare(argv, arguments.module)
    save, html = files.outputs(_own(arguments.save), _own(arguments.html), source=argv[0])
    if disabled():
        say("PIPESTATS_DISABLE is set, so nothing is measured or written")
        program()
        return 0
    if arguments.port is not None:
        _serve(arguments.port)
    for adapter in adapters:
        adapter.install(
            stage_options(check=arguments.check, nan=arguments.nan, exact=arguments.exact)
        )
    with _report_at_exit(arguments.root, save, html):
        if arguments.watchdog:
            _once_recording(lambda: _start_watchdog(arguments.watchdog))
        program()
    return 0


@contextlib.contextmanager
def _report_at_exit(root: str | None, save: str | None, html: str | None) -> Iterator[None]:
    """Exit hooks run last to first: the script's, then the report, then the store's removal."""
    pid, rank = os.getpid(), _rank()
    writers: list[Callable[..., None]] = []
    atexit.register(
        lambda: [write(root, rank, save, html) for write in writers if os.getpid() == pid]
    )
    try:
        yield
    finally:
        # A class made in an exit hook would make Python forget that Ctrl-C ended the script.
        try:
            if os.getpid() == pid:  # A child that the script has forked may come this way too.
                with script.own_imports():
                    from pipestats.cli import summary

                    summary.prepare(sys.exc_info()[1])
                writers.append(summary.write)
        except Exception as error:  # The script may have left no descriptor, for one.
            say(f"there is no report, since loading it raised {error!r}")


def _once_recording(start: Callable[[], None]) -> None:
    """Call it when this process, and not a child of it, makes the default aggregator."""
    pid = os.getpid()

    def guarded() -> None:
        try:
            if os.getpid() == pid:
                start()
        except Exception as error:  # It runs inside the script's first wrapper.
            say(f"--port or --watchdog is off, since starting it raised {error!r}")

    on_default_store.append(guarded)


def _serve(port: int) -> None:
    from pipestats.export.server import listen

    sources: list[Callable[[], bytes]] = [lambda: b"pipestats_running 1.0\n"]

    def export() -> None:
        from pipestats.export.prometheus.aggregator import exporter_of

        sources.append(exporter_of(None, None).text)

    try:
        server = listen(port, "127.0.0.1", lambda: sources[-1]())
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise CommandError(f"can't serve on port {port}: {cause}") from None
    _once_recording(export)
    say(f"metrics at http://127.0.0.1:{server.port}/metrics")


def _start_watchdog(seconds: float) -> None:
    from pipestats.monitors import Watchdog

    watchdog = Watchdog(seconds)
    watchdog.begin()
    atexit.register(watchdog.end)


def _rank() -> str | None:
    """Under torchrun, srun or mpirun, each rank runs this command."""
    rank = launched_rank()
    return str(rank.number) if rank and rank.one_of_several else None


def _own(path: str | None) -> str | None:
    """Each rank's own file."""
    stem, suffix = os.path.splitext(path or "")
    return f"{stem}.{_rank()}{suffix}" if path and _rank() else path
