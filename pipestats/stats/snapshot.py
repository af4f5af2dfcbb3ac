"""What an aggregator held at one moment."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipestats.stats import codec, document
from pipestats.stats.flat import flat
from pipestats.stats.stage import Lane, StageStats
from pipestats.stats.table import table
from pipestats.stats.text import printable, quoted
from pipestats.stats.values import InFlight, RunStats
from pipestats.stats.worker import Worker

_RANKED = re.compile(r"rank \d+/")  # Sections know a worker only by its name.


@dataclass(frozen=True, repr=False)
class Snapshot(Mapping[str, StageStats]):
    """A read-only mapping from tag to `StageStats`. `a + b` merges; `b - a` is the window."""

    _stages: dict[str, StageStats] = field(default_factory=dict)
    start: float = 0.0  # seconds since the epoch
    end: float = 0.0
    in_flight: tuple[InFlight, ...] = ()
    live_workers: int = 0  # processes that record here, beside the main one
    run: RunStats = field(default_factory=RunStats)
    program: StageStats = field(default_factory=StageStats)  # the sections that no stage owns
    # Each of these runs of a loop's body is in flight, unless the loop has been left.
    turns: tuple[InFlight, ...] = ()

    def __getitem__(self, tag: str) -> StageStats:
        return self._stages[tag]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def lanes(self) -> list[Lane]:
        return [lane for stage in self._stages.values() for lane in stage.lanes]

    @property
    def feeds(self) -> set[tuple[str, str]]:
        """The (producer, consumer) pairs of tags that were seen directly."""
        pairs = {(lane.tag, lane.caller or lane.consumer) for lane in self.lanes}
        return {(tag, to) for tag, to in pairs if to in self._stages and to and to != tag}

    @classmethod
    def merged(cls, parts: Sequence[Snapshot]) -> Snapshot:
        stages: dict[str, list[StageStats]] = {}
        run = RunStats()
        for part in sorted(parts, key=lambda part: -part.start):  # the latest values win
            run = run.combined(part.run)
        for part in parts:
            for tag, stage in part._stages.items():
                stages.setdefault(tag, []).append(stage)
        return cls(
            {tag: StageStats.merged(found) for tag, found in stages.items()},
            min((part.start for part in parts if part.end), default=0.0),
            max((part.end for part in parts), default=0.0),
            tuple(call for part in parts for call in part.in_flight),
            sum(part.live_workers for part in parts),
            run,
            StageStats.merged([part.program for part in parts]),
            tuple(turn for part in parts for turn in part.turns),
        )

    def on_host(self, host: str, rank: int | None = None) -> Snapshot:
        """The snapshot as that of one host or rank, to merge with the others'.

        Workers that have a rank keep it.
        """
        origin = Worker(host, rank).origin

        def rename(worker: str) -> str:
            return worker if _RANKED.match(worker) else f"{origin}/{worker}"

        def move(part: Any, **more: Any) -> Any:
            known = part.owner.rank
            owner = part.owner._replace(host=host, rank=rank if known is None else known)
            return replace(part, owner=owner, worker=rename(part.worker), **more)

        def moved(stage: StageStats) -> StageStats:
            sections = {name: one.renamed(rename) for name, one in stage.sections.items()}
            return replace(stage, lanes=tuple(map(move, stage.lanes)), sections=sections)

        stages = {tag: moved(stage) for tag, stage in self.items()}
        # A pid means nothing on another host.
        calls = tuple(
            move(call, pid=0, thread=0) if host else move(call) for call in self.in_flight
        )
        turns = () if host else tuple(map(move, self.turns))
        program = moved(self.program)
        return replace(self, _stages=stages, in_flight=calls, program=program, turns=turns)

    def __add__(self, other: Snapshot) -> Snapshot:
        return self.merged([self, other]) if isinstance(other, Snapshot) else NotImplemented

    def __sub__(self, earlier: Snapshot) -> Snapshot:
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        stages = dict(self._stages)
        for tag, before in earlier.items():
            try:
                stages[tag] = (self[tag] if tag in stages else StageStats()) - before
            except ValueError as error:
                raise ValueError(
                    "`later - earlier` needs two snapshots of one aggregator, in that order: "
                    f"under {quoted(tag)}, {error}"
                ) from None
        old_deaths = {(call.owner.id, call.started) for call in earlier.in_flight if call.dead}
        calls = tuple(c for c in self.in_flight if (c.owner.id, c.started) not in old_deaths)
        run = self.run.combined(earlier.run, -1)
        start = min(max(earlier.end, self.start), self.end)
        return Snapshot(
            stages, start, self.end, calls, self.live_workers, run, self.program - earlier.program
        )

    def to_dict(self) -> dict[str, float]:
        """Flat names and finite numbers, such as `read/rows` and `read/rows_per_second`."""
        return flat(self)

    def to_json(self) -> str:
        return document.dumps(codec.encode(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Snapshot:
        """Read what `to_json` wrote. Anything else is a ValueError that names the cause."""
        body = document.loads(text)
        try:
            snapshot: Snapshot = codec.decode(body, cls, "snapshot")
            for tag, stage in snapshot.items():
                stage.check(tag)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"the snapshot is damaged: {printable(str(error))}") from None
        return snapshot

    def __str__(self) -> str:
        return table(self)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} stages over {self.seconds:.3g} s: {list(self)}>"
