"""The statistics of one stage: in all, by group and by worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from pipestats.stats.counters import COUNTERS, LaneCounters, StageCounters, since, summed
from pipestats.stats.fields import Fields, FieldStats
from pipestats.stats.histogram import NANO, Histogram
from pipestats.stats.sections import Findings, Section, Touched
from pipestats.stats.slowest import SlowElement, Slowest
from pipestats.stats.text import quoted
from pipestats.stats.values import Finding
from pipestats.stats.worker import Kind, Worker

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_GROUPS = 100
OTHER_GROUP = "other"
RECENT = 256  # A snapshot keeps this many elements of each lane, for the timeline.
_NO_SIZES, _NO_LATENCIES = Histogram(), Histogram(NANO)

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class GroupStats:
    elements: int = 0
    rows: int = 0
    size_bytes: int = 0

    def __add__(self, other: GroupStats) -> GroupStats:
        return GroupStats(**summed((vars(self), vars(other))))

    def __sub__(self, earlier: GroupStats) -> GroupStats:
        return GroupStats(**since(vars(self), vars(earlier)))


@dataclass(frozen=True)
class Buffer:
    """A prefetch queue."""

    size: int = 0  # elements waiting in it now
    capacity: int = 0
    found: int = 0  # the sum of its sizes, and of its capacities, when the consumer came
    room: int = 0

    @property
    def utilization(self) -> float:
        """Near 0: the producer can't keep up. Near 1: the consumer is the limit."""
        return self.found / self.room if self.room else 0.0


@dataclass(frozen=True, init=False)
class Lane(LaneCounters):
    """How one worker ran one stage for one caller: the evidence that a report rests on."""

    tag: str
    owner: Worker
    worker: str  # The owner's name for people: "main", "worker 0", a thread's or a process's name.
    kind: Kind
    caller: str | None  # The stage that it ran inside, on the same thread or task.
    consumer: str | None  # The stage that its thread or task works for, where that is known.
    task: bool  # It ran under asyncio, so its calls may overlap.
    first: float  # When its first element was ready, in seconds since the epoch.
    last: float
    recent: bytes = field(repr=False)  # The latest elements' starts and ends, as float64.

    # fmt: off
    def __init__(
        self, tag: str, owner: Worker, worker: str, kind: Kind, caller: str | None = None,
        consumer: str | None = None, task: bool = False, first: float = 0.0, last: float = 0.0,
        recent: bytes = b"", counts: Mapping[str, int] | None = None, **counters: int,
    ) -> None:
        self._fill(
            counts, counters, tag=tag, owner=owner, worker=worker, kind=Kind(kind), caller=caller,
            consumer=consumer, task=task, first=first, last=last, recent=recent,
        )
    # fmt: on

    seat = property(lambda self: f"{self.owner.process}/{self.owner.thread}")  # A released name.

    @property
    def host(self) -> str:
        return self.owner.origin

    @property
    def identity(self) -> tuple[object, ...]:
        return self.owner.id, self.kind, self.caller, self.consumer, self.task

    @property
    def timeline(self) -> NDArray[np.float64]:
        """The latest elements' start and end, a row each."""
        return np.frombuffer(self.recent, np.float64).reshape(-1, 2)

    def __add__(self, other: Lane) -> Lane:
        early, late = sorted((self, other), key=lambda lane: (bool(lane.elements), lane.last))
        return replace(
            late,
            counts=summed((self.counts, other.counts)),
            first=min(early.first, late.first) if early.elements else late.first,
            recent=(early.recent + late.recent)[-16 * RECENT :],
        )

    def __sub__(self, earlier: Lane) -> Lane:
        timeline = self.timeline
        new = timeline.compress(timeline[:, 1] > earlier.last, 0)
        counts, first = since(self.counts, earlier.counts), max(self.first, earlier.last)
        return replace(self, counts=counts, first=first, recent=new.tobytes())


@dataclass(frozen=True, init=False)
class StageStats(StageCounters):
    """Everything recorded under one tag. Its counters, such as `rows`, are attributes too."""

    size_bytes: Histogram
    latency_seconds: Histogram
    scans: bool  # Whether `nan`, `inf` and `nulls` are being counted.
    groups: dict[str, GroupStats]
    sections: dict[str, Section]
    lanes: tuple[Lane, ...] = field(repr=False)

    # fmt: off
    def __init__(
        self, *ordered: int, size_bytes: Histogram = _NO_SIZES,
        latency_seconds: Histogram = _NO_LATENCIES, scans: bool = False,
        groups: dict[str, GroupStats] | None = None,
        sections: dict[str, Section] | None = None, lanes: tuple[Lane, ...] = (),
        findings: tuple[Finding, ...] | None = None, touched: tuple[str, ...] | None = None,
        buffer: Buffer | None = None, counts: Mapping[str, int] | None = None, **counters: int,
    ) -> None:
        counters.update(zip(COUNTERS, ordered, strict=False))
        sections = dict(sections or {})
        if findings is not None:
            sections[Findings.name] = Findings(findings)
        if touched is not None:
            sections[Touched.name] = Touched(touched)
        if buffer:
            counters |= {f"buffer_{name}": count for name, count in vars(buffer).items()}
        self._fill(
            counts, counters, size_bytes=size_bytes, latency_seconds=latency_seconds, scans=scans,
            groups=groups or {}, sections=sections, lanes=lanes,
        )
    # fmt: on

    def section(self, cls: type[S]) -> S:
        """The stage's section of this class, or an empty one."""
        found = self.sections.get(cls.name)
        return found if isinstance(found, cls) else cls.empty()

    @property
    def elements(self) -> int:
        return self.latency_seconds.count

    @property
    def self_seconds(self) -> float:
        """Time in the stage less that of stages nested in it, failed and final calls included."""
        return sum(lane.self_ns for lane in self.lanes) / NANO

    @property
    def buffer(self) -> Buffer | None:
        queue = Buffer(self.buffer_size, self.buffer_capacity, self.buffer_found, self.buffer_room)
        # A library's own queue gives elements without telling how full it was.
        prefetches = not self.elements and any(lane.kind == Kind.PREFETCH for lane in self.lanes)
        return queue if prefetches or queue != Buffer() else None

    @property
    def fields(self) -> dict[str, FieldStats]:
        """By path, where the stage has `fields=True`."""
        return self.section(Fields).by_path or {}  # The empty section's dict is shared.

    @property
    def slowest(self) -> tuple[SlowElement, ...]:
        """The slowest few elements, the slowest first."""
        return self.section(Slowest).items

    @property
    def touched(self) -> tuple[str, ...]:
        return self.section(Touched).names

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.section(Findings).items

    @property
    def first_nonfinite(self) -> Finding | None:
        return self.findings[0] if self.findings else None

    @property
    def last_nonfinite(self) -> Finding | None:
        return self.findings[-1] if self.findings else None

    @classmethod
    def merged(cls, parts: Sequence[StageStats]) -> StageStats:
        if len(parts) == 1:
            return parts[0]
        lanes: dict[object, Lane] = {}
        groups: dict[str, GroupStats] = {}
        sections: dict[str, list[Section]] = {}
        for part in parts:
            for lane in part.lanes:
                known = lanes.get(lane.identity)
                lanes[lane.identity] = known + lane if known else lane
            for name, group in part.groups.items():
                groups[name] = groups.get(name, GroupStats()) + group
            for name, section in part.sections.items():
                sections.setdefault(name, []).append(section)
        return cls(
            counts=summed(part.counts for part in parts),
            size_bytes=Histogram.merged([part.size_bytes for part in parts], 1),
            latency_seconds=Histogram.merged([part.latency_seconds for part in parts], NANO),
            scans=any(part.scans for part in parts),
            groups=groups,
            sections={name: found[0].merged(found) for name, found in sections.items()},
            lanes=tuple(lanes.values()),
        )

    def __add__(self, other: StageStats) -> StageStats:
        return self.merged([self, other])

    def __sub__(self, earlier: StageStats) -> StageStats:
        old = {lane.identity: lane for lane in earlier.lanes}
        sections = {
            name: section.since(earlier.sections[name]) if name in earlier.sections else section
            for name, section in self.sections.items()
        }
        # A finding is written just before its counts, and belongs to the window that has those.
        if self.nan + self.inf <= earlier.nan + earlier.inf:
            sections.pop(Findings.name, None)
        return replace(
            self,
            counts=since(self.counts, earlier.counts),
            size_bytes=self.size_bytes - earlier.size_bytes,
            latency_seconds=self.latency_seconds - earlier.latency_seconds,
            groups={n: g - earlier.groups.get(n, GroupStats()) for n, g in self.groups.items()},
            sections=sections,
            lanes=tuple(a - old[a.identity] if a.identity in old else a for a in self.lanes),
        )

    def check(self, tag: str) -> None:
        """Raise a ValueError if its parts contradict each other, as a damaged file's may."""
        if (self.size_bytes.check().scale, self.latency_seconds.check().scale) != (1, NANO):
            raise ValueError(f"{quoted(tag)} has a histogram in the wrong unit")
        if ({lane.tag for lane in self.lanes} | {f.tag for f in self.findings}) - {tag}:
            raise ValueError(f"{quoted(tag)} holds another tag's figures")
        if any(len(lane.recent) % 16 for lane in self.lanes):
            raise ValueError(f"{quoted(tag)} has a recent element with a start and no end")
