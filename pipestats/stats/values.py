"""Small values: one element's measurement, a finding, a call in flight, a run's figures."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipestats.stats.codec import AnyFloat
from pipestats.stats.counters import since, summed
from pipestats.stats.text import place, printable, quoted
from pipestats.stats.worker import Worker

LOOP_BLOCKED = "  Its event loop is blocked by other code:\n"  # a line in an awaited call's stack


@dataclass(frozen=True)
class Finding:
    """Where a NaN or Inf was seen. It never holds the element's contents."""

    tag: str
    index: int | str | None  # a map-style dataset's index, else the position in the worker's pass
    key: int | str | None  # what the stage's `key=` function returned
    path: str  # within the element, such as `meta.w[3]`; empty for a bare number
    kind: str  # "nan" or "inf"
    worker: str
    time: float = 0.0  # seconds since the epoch

    @property
    def place(self) -> str:
        """Such as `meta.w[3] of img/0137.png (element 137, worker 0)`."""
        element = place(self.key, self.index, self.worker)
        return f"{printable(self.path)} of {element}" if self.path else element

    @property
    def label(self) -> str:
        return "NaN" if self.kind == "nan" else "Inf"

    def __str__(self) -> str:
        return f"{self.label} in {quoted(self.tag)}: {self.place}"


class NonFiniteError(ValueError):
    """A NaN or Inf was found. `finding` says where, unless a DataLoader rebuilt the error."""

    # torch rebuilds a worker's exception from its message alone.
    def __init__(self, message: str = "", finding: Finding | None = None) -> None:
        super().__init__(message)
        self.finding = finding


@dataclass(slots=True)
class Measurement:
    """One element, as an aggregator's `record` gets it."""

    tag: str
    size_bytes: int | None = None  # None if sizes are off, or the element is `unsized`
    latency_seconds: float = 0.0  # upstream included
    self_seconds: float = 0.0  # less the stages nested in it
    rows: int = 1
    nan: int = 0
    inf: int = 0
    nulls: int = 0
    unsized: bool = False
    scanned: bool = False  # whether the stage looks for NaN and Inf
    unscanned: bool = False  # whether that scan could not cover this element
    failures: int = 0  # how many of the user's functions and aggregators raised on it
    group: str | None = None
    finding: Finding | None = None
    skipped: bool = False  # It is `unsized` because the measuring budget left it out.


@dataclass(frozen=True)
class InFlight:
    """A call into a stage that has not returned."""

    tag: str
    worker: str
    owner: Worker
    index: int | None
    started: float  # seconds since the epoch
    seconds: float
    caller: str | None = None
    consumer: str | None = None
    dead: bool = False  # its process ended inside the call
    pid: int = 0
    thread: int = 0  # the kernel's id for it
    stack: str | None = None
    key: str | None = None  # the file that its dataset lists at `index`

    seat = property(lambda self: f"{self.owner.process}/{self.owner.thread}")  # A released name.


@dataclass(frozen=True)
class RunStats:
    """What a `Run` left in the aggregator."""

    root: str | None = None  # the stage that its loop consumes
    steps: dict[str, int] = field(default_factory=dict)  # by mode
    values: dict[str, dict[str, AnyFloat]] = field(default_factory=dict)  # latest, by mode, name
    events: dict[str, dict[str, int]] = field(default_factory=dict)  # by monitor, event

    def combined(self, other: RunStats, sign: int = 1) -> RunStats:
        """The sum, or with a `sign` of -1 the difference. This one's root and values win."""
        join = since if sign < 0 else lambda *both: summed(both)
        events = {
            name: join(self.events.get(name, {}), other.events.get(name, {}))
            for name in {**self.events, **other.events}
        }
        values = {
            mode: {**other.values.get(mode, {}), **self.values.get(mode, {})}
            for mode in {**self.values, **other.values}
        }
        return RunStats(self.root or other.root, join(self.steps, other.steps), values, events)
