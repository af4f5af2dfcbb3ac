"""`write_textfile`: a file for node_exporter, which outlasts the job that writes it."""

from __future__ import annotations

import contextlib
import os

from pipestats.aggregators import Aggregators
from pipestats.clock import EPOCH, now
from pipestats.exporters.metrics import LAST_SUCCESS
from pipestats.exporters.periodic import Publisher
from pipestats.exporters.prometheus.aggregator import exporter_of
from pipestats.exporters.prometheus.exporter import Labels, rank_label
from pipestats.notices import check_number, disabled

_TIMEOUT_SECONDS = 10.0


def write_textfile(
    path: str | os.PathLike[str],
    *,
    every_seconds: float = 15,
    aggregator: Aggregators = None,
    labels: Labels | None = None,
    root: str | None = None,
) -> Publisher:
    """Keep a file for node_exporter current: now, periodically, and at `close()` or exit.

    Each write replaces the file atomically. Rank 3 of a job writes `name.3.prom`.
    """
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    name = os.path.abspath(name)  # the program may change its directory
    if not name.endswith(".prom"):
        raise ValueError(f"path must end in .prom for node_exporter to read it, not {name!r}")
    if not disabled() and not os.path.isdir(os.path.dirname(name)):
        raise ValueError(f"path must be in a directory that exists, not {name!r}")
    every_seconds = check_number("every_seconds", every_seconds)
    exporter = exporter_of(aggregator, labels, root)
    if rank := rank_label():
        name = f"{name.removesuffix('.prom')}.{rank['rank']}.prom"
        exporter.labels = {**rank, **exporter.labels}  # node_exporter refuses a series twice

    def send(outcome: str) -> None:
        moment, temporary = now() + EPOCH, f"{name}.{os.urandom(6).hex()}"
        success = moment if outcome == "succeeded" else _last_success_in(name)
        data = exporter.text(outcome=outcome, sent=moment, last_success=success)
        try:
            with open(temporary, "xb") as file:
                file.write(data)
            os.replace(temporary, name)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    return Publisher(send, name, f"write {name}", every_seconds, _TIMEOUT_SECONDS)


def _last_success_in(path: str) -> float | None:
    """An earlier run's, which outlasts this one unless it succeeds too."""
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        for line in file:
            if line.startswith(LAST_SUCCESS.encode()):
                return float(line.split()[-1])
    return None
