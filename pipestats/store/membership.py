"""How this process belongs to a store: as part of the one program that has it, or of a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from pipestats.disk import directory, job, system
from pipestats.store import family
from pipestats.store.file import File
from pipestats.store.parse import Contents


class Membership:
    """Outside a job, a process has no rank, and all of the store's files are its program's."""

    def __init__(self) -> None:
        self.in_job = False
        self.rank: int | None = None
        self._directory: system.Held | None = None

    @property
    def _among_programs(self) -> bool:
        """`pipestats run` puts programs into one job that would otherwise not see each other."""
        return self.in_job and job.is_by_run()

    def enter(self, path: str, create: bool, owner: bool) -> None:
        """Make sure of the store's directory, and keep it from being removed."""
        if self.in_job:
            job.join(path)
        directory.ensure(path, create)
        if owner and not self.in_job and os.name == "posix":
            # systemd-tmpfiles spares a directory that is locked.
            self._directory = system.Held(path)
            system.lock(self._directory.fileno(), shared=True)

    def after_fork(self) -> None:
        self._directory = None

    def update_rank(self, files: Iterable[File | None]) -> None:
        """A process may get its rank late, and its files must then say so."""
        if self.in_job and (rank := family.rank()) != self.rank:
            self.rank = rank
            for file in filter(None, files):
                file.write_json(("process",), file.read_json(("process",), {}) | {"rank": rank})

    @property
    def family(self) -> str:
        """The name of this program's processes, where other programs share the store."""
        return job.family() if self._among_programs else ""

    def note(self) -> dict[str, Any]:
        """What this process's file must say, for the other members' `of_this_program`."""
        kin = {"family": self.family, "lineage": " ".join(job.lineage())} if self.family else {}
        return {"rank": self.rank, **kin}

    def of_this_program(self, files: list[Contents]) -> list[Contents]:
        """What this process would see without `pipestats run`, and the programs that it started.

        The other ranks are left out even where this one has started them, as under Lightning.
        """
        if not self._among_programs:
            return files
        own, last, rank = job.family(), " ".join(job.lineage()[-1:]), self.rank
        return [
            file
            for file in files
            if file.process.get("family", own) == own
            or (last in file.process["lineage"] and (rank is None or file.rank in (None, rank)))
        ]

    def of_this_rank(self, files: list[Contents]) -> list[Contents]:
        """Rank 0 takes the processes without a rank, so that the ranks' parts add up."""
        return [file for file in files if self.rank in (None, file.rank or 0)]
