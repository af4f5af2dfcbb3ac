"""Finds this user's programs, running or killed, by their stores. It only reads."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from pipestats.cli.files import CommandError, say
from pipestats.disk import directory, job
from pipestats.stats import Role, Snapshot, text
from pipestats.store import Reader, assemble


class ProgramStore:
    """One aggregator of a program. They aren't merged, since a stage may record into several."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.problems: dict[str, str] = {}  # by file
        self._reader = Reader(self.problems.__setitem__)
        self.refresh()

    def refresh(self) -> None:
        files = self._reader.read(self.path)
        known = [file for file in files if file.process]
        owners = [file for file in known if not file.process.get("worker")]
        owners.sort(key=lambda file: (not file.cells, file.rank or 0))
        launchers = job.launchers(self.path)
        # Where only workers have recorded, their parent stands for the program.
        process = (owners or known)[0].process if known else {}
        self.pid: int = process.get("pid" if owners else "parent", 0)
        self.pids = {self.pid, *launchers, *(file.process.get("pid") for file in known)}
        self.name = text.printable(str(process.get("program") or "python"))
        self.alive = any(file.alive for file in owners or known) or any(launchers.values())
        if known and not owners and not self.alive:  # it may be between two sets of workers
            self.alive = _exists(self.pid)
        self.pid_of = {file.token: file.process.get("pid", 0) for file in known if file.alive}
        self.snapshot = assemble(files, None)
        if not self.alive:
            self.snapshot = _ended(self.snapshot)

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except (OSError, AttributeError):
        return False
    return True


def _ended(snapshot: Snapshot) -> Snapshot:
    """The time since a program's death is no part of its run."""
    moments = [lane.last for lane in snapshot.lanes] + [c.started for c in snapshot.in_flight]
    return replace(snapshot, end=max([snapshot.start, *moments]))


def loop_at_end(snapshot: Snapshot) -> str:
    """A further sentence on a program that died between two reads. Nothing tells of a `break`."""
    busy = {call.owner for call in snapshot.in_flight}
    loops = [a for a in snapshot.lanes if a.position and a.owner.role == Role.MAIN]
    if not loops or any(lane.owner in busy for lane in loops):
        return ""
    last = max(loops, key=lambda lane: lane.last)
    return (
        f" It was in the body of the loop over {text.quoted(last.tag)}, with element "
        f"{last.position - 1} ({text.printable(last.worker)}), unless it had left that loop."
    )


def readable_stores(skip: Iterable[str] | None = None) -> list[ProgramStore]:
    """Oldest first. It says why a store is unreadable, unless it is given `skip`."""
    found = [ProgramStore(path) for path in set(directory.stores()).difference(skip or ())]
    for one in found:
        if skip is None and one.problems and not one.pid:
            say(next(iter(one.problems.values())))
    return sorted((one for one in found if one.pid), key=lambda one: one.snapshot.start)


def of_program(pid: int) -> list[ProgramStore]:
    """The stores of the program that this process is, or works for."""
    everything = readable_stores(skip=())
    matches = [source for source in everything if pid in source.pids]
    if not matches:
        readable_stores()  # Only now may it matter why some can't be read.
        raise CommandError(
            f"no statistics for process {pid}: it has wrapped nothing yet, has ended normally, or "
            "has another user or TMPDIR. `pipestats report` lists the programs."
        )
    # Pids are reused, so a running program comes before a dead one.
    best = max(matches, key=lambda source: (source.alive, source.snapshot.end))
    return [s for s in everything if (s.pid, s.name, s.alive) == (best.pid, best.name, best.alive)]
