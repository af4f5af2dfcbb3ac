"""The side of the workers, and of the scheduler."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import zlib
from typing import Any

from pipestats.aggregators.remote import InTransit
from pipestats.integrations import _engine
from pipestats.integrations._engine import EngineRelay, joined, stores
from pipestats.notices import PipestatsWarning, private_api
from pipestats.process import is_main_process
from pipestats.store import Store
from pipestats.wrap import resources

# The commands that start workers apart from the client: `dask`, `dask-worker`, `python -m dask`.
_COMMAND = re.compile(r"(^|/)dask(-[\w-]+)?$|/dask/__main__\.py$|/distributed/cli/")

_expected = False  # Whether a driver collects this process's default aggregator.


class DaskRelay(EngineRelay):
    def __call__(self) -> Store | None:
        known = stores.get(self.token)
        # The scheduler unpickles each graph, and pickles its tasks again for the workers.
        return InTransit(self) if known is None and _running("Scheduler") else known


def _running(kind: str) -> bool:
    with private_api("Dask", "some of its workers' stages may not reach the driver"):
        return "distributed" in sys.modules and bool(
            getattr(sys.modules["distributed"], kind)._instances
        )
    return False


def start(worker: Any, token: str, default: bool) -> None:
    """The directory is the nanny's, so a restarted worker finds what its predecessor wrote."""
    global _expected
    _expected |= default
    resources.leave_out()  # A Dask worker grows by design, since it keeps its tasks' results.
    name = f"pipestats-{token}-{zlib.crc32((worker.nanny or worker.address).encode()):08x}"
    path = os.path.join(os.path.dirname(worker.local_directory), name)
    DaskRelay(token, default).join(path, worker.ip)


def answer(token: str) -> dict[str, Any]:
    """A worker in the driver's own process has joined nothing, since it has the driver's store."""
    host = joined.get(token)
    return {"files": host.readings(), "displaced": host.displaced} if host else {}


def stop(worker: Any, token: str, topic: str) -> None:
    """The worker is closing, or the driver has left."""
    if worker.status.name == "closing":
        worker.log_event(topic, {**answer(token), "address": worker.address})
    if host := joined.pop(token, None):
        del stores[token]
        host.store.join(None, None)
        shutil.rmtree(host.path, ignore_errors=True)


def warn_if_apart() -> None:
    """Called as the default store is made. A LocalCluster's workers share the client's."""
    if _expected or not _running("Worker") or os.environ.get("PIPESTATS_JOB"):
        return
    is_alone = is_main_process() and not (_running("Client") or _running("Scheduler"))
    if is_alone or _COMMAND.search(sys.argv[0]):
        with contextlib.suppress(Exception):  # This shows it in the clients too.
            message = _engine.not_collected("Dask", "client")
            sys.modules["distributed"].warn(message, PipestatsWarning)
