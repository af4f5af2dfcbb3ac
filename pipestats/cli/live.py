"""`--port` and `--watchdog`, which start once the program records and so has loaded numpy."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pipestats.cli.files import CommandError, say
from pipestats.disk import directory
from pipestats.hooks import on_default_store

if TYPE_CHECKING:
    from pipestats.aggregators import StatsAggregator

_LOOK_SECONDS = 0.2

Start = Callable[["StatsAggregator"], None]

_watching = contextlib.ExitStack()


def start(port: int | None, watchdog: float | None, folder: str, own_rank: bool) -> None:
    starts = [] if port is None else [_serve(port)]
    if watchdog:
        starts.append(lambda source: _watch(watchdog, source))
    if not starts:
        return
    pid, loading = os.getpid(), threading.RLock()

    def once() -> None:
        try:
            while starts and os.getpid() == pid:
                from pipestats.aggregators.memory import default_aggregator, steady

                source = steady(default_aggregator(), whole=True, own_rank=own_rank)
                with contextlib.suppress(IndexError):  # Making the aggregator leads here again.
                    starts.pop()(source)
        except Exception as error:  # It may run inside the script's first wrapper.
            say(f"--port or --watchdog is off, since starting it raised {error!r}")

    def wait_for_children() -> None:
        with contextlib.suppress(OSError):
            while starts and not directory.files(folder):
                time.sleep(_LOOK_SECONDS)
            with loading:
                once()

    on_default_store.append(once)
    if hasattr(os, "register_at_fork"):  # A child would inherit a half-imported module's lock.
        acquire, release = loading.acquire, loading.release
        os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)
    threading.Thread(target=wait_for_children, name="pipestats run", daemon=True).start()


def silence() -> None:
    """The program has ended, so the watchdog would complain of deaths and of removed files."""
    if logging := sys.modules.get("logging"):
        logging.getLogger("pipestats").disabled = True
    _watching.close()


def _serve(port: int) -> Start:
    from pipestats.exporters.server import listen

    texts: list[Callable[[], bytes]] = [lambda: b"pipestats_running 1.0\n"]

    def export(source: StatsAggregator) -> None:
        from pipestats.exporters.prometheus.exporter import Exporter

        texts.append(Exporter(source.snapshot, {}).text)

    try:
        server = listen(port, "127.0.0.1", lambda: texts[-1]())
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise CommandError(f"can't serve on port {port}: {cause}") from None
    say(f"metrics at http://127.0.0.1:{server.port}/metrics")
    return export


def _watch(seconds: float, source: StatsAggregator) -> None:
    from pipestats.monitors import Watchdog

    watchdog = Watchdog(seconds, aggregator=source)
    watchdog.begin()
    _watching.callback(watchdog.end)
    atexit.register(_watching.close)
