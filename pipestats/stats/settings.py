"""What a run was given: a loader's settings, and the cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipestats.stats.sections import Section


@dataclass(frozen=True)
class LoaderSettings(Section, name="loader_settings"):
    """Those of a loader's latest pass. None stands for what is unknown or doesn't apply."""

    workers: int | None = None
    batch_size: int | None = None
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    pin_memory: bool = False
    iterable: bool = False  # Its dataset is a stream.
    shards: int | None = None  # the stream's, where its library tells
    varied: bool = False  # Loaders with different numbers of workers have shared the tag.
    gpu: bool = False  # The process was using a GPU when the pass began.

    @classmethod
    def merged(cls, parts: Sequence[LoaderSettings]) -> LoaderSettings:
        varied = any(part.varied or part.workers != parts[-1].workers for part in parts)
        return replace(parts[-1], varied=varied) if parts else cls()


@dataclass(frozen=True)
class Tuning(Section, name="tuning"):
    """What a stage's library offers against its being slow, in whole sentences."""

    waiting: str = ""  # how to add workers where the stage waits
    computing: str = ""  # and where it is CPU-bound
    instead: str = ""  # It replaces all other advice, where the work can't be seen.

    @classmethod
    def merged(cls, parts: Sequence[Tuning]) -> Tuning:
        return parts[-1] if parts else cls()


@dataclass(frozen=True)
class Cores(Section, name="cores"):
    """The cores that the program may use on a host. Its processes share them. 0 is unknown."""

    count: float = 0.0

    @classmethod
    def merged(cls, parts: Sequence[Cores]) -> Cores:
        return cls(max((part.count for part in parts), default=0.0))
