"""Sections that show whether workers, ranks or epochs repeat each other. They hold only hashes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from pipestats.stats.sections import Section

SKETCH_SIZE = 128
ORDERED = 8  # A sketch keeps the order of this many. Fewer could agree by chance.
CHECKED_PASSES = 3  # A fault of this kind shows in a loader's first passes, or never.

T = TypeVar("T", "Sketch", "Draws", "Order")


def _latest(items: Sequence[T]) -> tuple[T, ...]:
    return tuple({item.identity: item for item in items}.values())


@dataclass(frozen=True)
class Sketch:
    """The least fingerprints of one worker's pass. Equal data gives equal ones in any order."""

    rank: int | None
    worker: int | None  # its number among the loader's workers
    pass_id: int
    source: str  # "samples", or "inputs" for what the first transform was given
    hashes: tuple[int, ...]
    counts: tuple[int, ...]
    first: tuple[int, ...] = ()  # the first few fingerprints, in order
    is_stream: bool = True
    resamples: bool = False  # The stream seems to draw its sources with replacement.

    def __post_init__(self) -> None:
        if len(self.hashes) != len(self.counts):
            raise ValueError("a sketch's hashes and counts differ in number")

    @property
    def identity(self) -> tuple[object, ...]:
        return self.rank, self.worker, self.pass_id, self.source


@dataclass(frozen=True)
class Draws:
    """A generator that one worker drew from in one pass, without seeding it anew."""

    rank: int | None
    worker: int
    pass_id: int
    tag: str  # the stage that owns it
    name: str  # such as `Noise.rng`
    states: tuple[int, ...]  # hashes of states that it passed through

    @property
    def identity(self) -> tuple[object, ...]:
        return self.rank, self.worker, self.pass_id, self.tag, self.name


@dataclass(frozen=True)
class Order:
    """The start of a pass that was long enough to be an epoch, and ran with gradients."""

    rank: int | None
    number: int  # It counts such passes from 1.
    pass_id: int | None = None  # that of its iterator's first pass
    seed: int | None = None  # a hash of its iterator's seed, which torch draws anew for each
    indices: int | None = None  # a hash of its first indices
    is_sharded: bool = False  # Its sampler knows of ranks.
    # What has a `set_epoch` but is still at epoch 0: "DistributedSampler", "sampler" or "dataset".
    untold: str | None = None
    trains: bool = True  # Its first steps built a graph for gradients.

    @property
    def identity(self) -> tuple[object, ...]:
        return self.rank, self.number


@dataclass(frozen=True)
class Repeats(Section, name="repeats"):
    sketches: tuple[Sketch, ...] = ()
    draws: tuple[Draws, ...] = ()
    orders: tuple[Order, ...] = ()
    time: float = 0.0  # when the first of these was recorded

    @classmethod
    def merged(cls, parts: Sequence[Repeats]) -> Repeats:
        return cls(
            _latest([one for part in parts for one in part.sketches]),
            _latest([one for part in parts for one in part.draws]),
            _latest([one for part in parts for one in part.orders]),
            min((part.time for part in parts if part.time), default=0.0),
        )

    def since(self, earlier: Repeats) -> Repeats:
        """Only the whole is evidence, so a window has all of it if any is new."""
        return Repeats() if self == earlier else self
