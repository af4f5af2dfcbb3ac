"""Who ran a stage, and what kind of stage it is. Logic goes by these, and never by a name."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class _Text(str, Enum):
    __str__ = str.__str__


class Kind(_Text):
    ITERATOR = "iterator"
    LOADER = "loader"
    PREFETCH = "prefetch"
    ITEM = "item"  # Its elements are read by index.
    CALL = "call"
    SPAN = "span"
    SAMPLER = "sampler"  # It picks a loader's indices, in the loader's own process.
    PIN = "pin"  # It pins a loader's batches.

    @property
    def makes_data(self) -> bool:
        """Whether its elements are new input for the stage that it runs for."""
        return self not in (Kind.SPAN, Kind.SAMPLER, Kind.PIN)


STREAMS = (Kind.ITERATOR, Kind.LOADER, Kind.PREFETCH)  # These are read in passes.


class Role(_Text):
    MAIN = "main"  # It is the main thread of the program's main process.
    LOADER = "loader"  # It is the main thread of a loader's worker process.
    OTHER = "other"


class Worker(NamedTuple):
    """One thread of one process. A finished one's successor takes over its ids."""

    host: str = ""  # It is set where the snapshots of several loops are merged.
    rank: int | None = None  # It is set there too, and in a job.
    process: str = ""
    thread: str = ""
    role: Role = Role.OTHER

    @property
    def origin(self) -> str:
        """The rank or host. The workers of one origin serve one loop."""
        return self.host if self.rank is None else f"rank {self.rank}"

    @property
    def id(self) -> tuple[object, ...]:
        """What stays the same from one snapshot to the next. A successor's role may differ."""
        # A process on this host may get its rank after its first element.
        return self.host, self.rank if self.host else None, self.process, self.thread
