"""The statistics of one stage: in all, by group and by worker."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pipestats.stats.histogram import NANO, Histogram
from pipestats.stats.values import Finding

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_GROUPS = 100
OTHER_GROUP = "other"
RECENT = 256  # elements of each lane that a snapshot keeps for the timeline
FINDINGS = 16  # the latest findings that a stage keeps, beside its first

T = TypeVar("T")


@dataclass(frozen=True)
class GroupStats:
    elements: int = 0
    rows: int = 0
    size_bytes: int = 0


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


@dataclass(slots=True)
class Lane:
    """How one worker ran one stage for one caller: the evidence that a report rests on."""

    tag: str
    seat: str  # a thread's id; the successor of a finished thread or process takes it over
    worker: str  # a name for people: "main", "worker 0", a thread's or process's name
    kind: str  # "iterator", "loader", "prefetch", "item", "call" or "span"
    caller: str | None = None  # the stage that it ran inside, on the same thread or task
    consumer: str | None = None  # the stage that its thread or task works for, where known
    task: bool = False  # ran under asyncio, so calls may overlap
    host: str = ""  # set where several hosts' snapshots are merged
    first: float = 0.0  # when its first element was ready, in seconds since the epoch
    last: float = 0.0
    recent: bytes = field(default=b"", repr=False)  # float64 start and end of the latest elements
    elements: int = 0
    busy_ns: int = 0  # in the stage, upstream included
    covered_ns: int = 0  # the same, with overlapping calls counted once
    self_ns: int = 0
    gap_ns: int = 0  # between elements of a pass: the consumer's time
    passes: int = 0
    startup_ns: int = 0  # the part of `busy_ns` before each pass's first element
    startup_self_ns: int = 0  # the part of `self_ns` before the outermost stage's first element
    startup_elements: int = 0  # the elements that this part went into
    closing_ns: int = 0  # the part of `busy_ns` after each pass's last element
    samples: int = 0  # calls whose CPU time was read, their self time, and the CPU's part of it
    sampled_ns: int = 0
    cpu_ns: int = 0
    thread_ns: int = 0  # from one sample to the next, in stages or not, and the CPU's part of it
    thread_cpu_ns: int = 0
    thread_starved_ns: int = 0  # the part in which the thread was ready to run, but had no core
    measuring_ns: int = 0

    @property
    def identity(self) -> tuple[object, ...]:
        return self.host, self.seat, self.kind, self.caller, self.consumer, self.task

    @property
    def timeline(self) -> NDArray[np.float64]:
        """The latest elements' start and end, a row each."""
        return np.frombuffer(self.recent, np.float64).reshape(-1, 2)

    def __add__(self, other: Lane) -> Lane:
        if not other.elements or not self.elements:
            return _combined(self if self.elements else other, (self, other), _LANE_COUNTERS)
        early, late = sorted((self, other), key=lambda lane: lane.last)
        recent = (early.recent + late.recent)[-16 * RECENT :]
        first = min(self.first, other.first)
        return _combined(late, (self, other), _LANE_COUNTERS, first=first, recent=recent)

    def __sub__(self, earlier: Lane) -> Lane:
        new = self.timeline[self.timeline[:, 1] > earlier.last]
        first = max(self.first, earlier.last)
        return _less(self, earlier, _LANE_COUNTERS, first=first, recent=new.tobytes())


@dataclass(frozen=True)
class StageStats:
    """Everything recorded under one tag."""

    rows: int = 0
    errors: int = 0  # exceptions that the pipeline raised through the stage
    unsized: int = 0  # elements left out of `size_bytes` because a part could not be sized
    nan: int = 0
    inf: int = 0
    nulls: int = 0
    unscanned: int = 0  # elements that the scan could not cover whole
    failures: int = 0  # exceptions from `size=`, `rows=`, `key=`, `by=` or an aggregator
    size_bytes: Histogram = field(default_factory=Histogram)
    latency_seconds: Histogram = field(default_factory=lambda: Histogram(NANO))
    scans: bool = False  # whether `nan`, `inf` and `nulls` are being counted
    findings: tuple[Finding, ...] = ()  # the first and the latest, oldest first
    groups: dict[str, GroupStats] = field(default_factory=dict)
    buffer: Buffer | None = None
    lanes: tuple[Lane, ...] = field(default=(), repr=False)
    touched: tuple[str, ...] = ()  # attributes read from the wrapper before it saw an element

    @property
    def elements(self) -> int:
        return self.latency_seconds.count

    @property
    def self_seconds(self) -> float:
        """Time in the stage less that of stages nested in it, failed and final calls included."""
        return sum(lane.self_ns for lane in self.lanes) / NANO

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
        groups: dict[str, list[GroupStats]] = {}
        for part in parts:
            for lane in part.lanes:
                known = lanes.get(lane.identity)
                lanes[lane.identity] = known + lane if known else lane
            for name, group in part.groups.items():
                groups.setdefault(name, []).append(group)
        buffers = [part.buffer for part in parts if part.buffer]
        sums: list[Any] = [sum(column) for column in zip(*map(_stage_counters, parts), strict=True)]
        return cls(
            *sums,
            size_bytes=Histogram.merged([part.size_bytes for part in parts], 1),  # type: ignore[misc]
            latency_seconds=Histogram.merged([part.latency_seconds for part in parts], NANO),
            scans=any(part.scans for part in parts),
            findings=kept_findings(finding for part in parts for finding in part.findings),
            groups={name: _combined(g[0], g, _GROUP_COUNTERS) for name, g in groups.items()},
            buffer=_combined(buffers[0], buffers, _BUFFER_FIELDS) if buffers else None,
            lanes=tuple(lanes.values()),
            touched=tuple(dict.fromkeys(name for part in parts for name in part.touched)),
        )

    def __add__(self, other: StageStats) -> StageStats:
        return self.merged([self, other])

    def __sub__(self, earlier: StageStats) -> StageStats:
        old = {lane.identity: lane for lane in earlier.lanes}
        findings: tuple[Finding, ...] = ()
        if self.nan + self.inf > earlier.nan + earlier.inf:
            since = earlier.findings[-1].time if earlier.findings else -1.0
            findings = tuple(f for f in self.findings if f.time > since) or self.findings[-1:]
        return _less(
            self,
            earlier,
            _STAGE_COUNTERS,
            size_bytes=self.size_bytes - earlier.size_bytes,
            latency_seconds=self.latency_seconds - earlier.latency_seconds,
            findings=findings,
            groups={
                name: _less(group, earlier.groups.get(name, GroupStats()), _GROUP_COUNTERS)
                for name, group in self.groups.items()
            },
            buffer=self.buffer
            and _less(self.buffer, earlier.buffer or Buffer(), ("found", "room")),
            lanes=tuple(a - old[a.identity] if a.identity in old else a for a in self.lanes),
        )


def kept_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    ordered = sorted(dict.fromkeys(findings), key=lambda finding: finding.time)
    return (*ordered[:1], *ordered[1:][-FINDINGS:])


def _combined(base: T, parts: Sequence[T], counters: Sequence[str], **others: Any) -> T:
    sums = {name: sum([getattr(part, name) for part in parts]) for name in counters}
    return replace(base, **sums, **others)  # type: ignore[type-var]


def _less(later: T, earlier: T, counters: Sequence[str], **others: Any) -> T:
    changes = {name: getattr(later, name) - getattr(earlier, name) for name in counters}
    if min(changes.values()) < 0:
        raise ValueError("it holds counts that the later one lacks")
    return replace(later, **changes, **others)  # type: ignore[type-var]


def _counters(cls: type) -> tuple[str, ...]:
    return tuple(f.name for f in fields(cls) if f.type == "int")


_GROUP_COUNTERS, _BUFFER_FIELDS = _counters(GroupStats), _counters(Buffer)
_LANE_COUNTERS, _STAGE_COUNTERS = _counters(Lane), _counters(StageStats)
_stage_counters = operator.attrgetter(*_STAGE_COUNTERS)
