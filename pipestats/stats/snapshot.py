"""What an aggregator held at one moment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipestats.stats.stage import Lane, StageStats
from pipestats.stats.table import table
from pipestats.stats.text import quoted
from pipestats.stats.values import InFlight, RunStats


@dataclass(frozen=True, repr=False)
class Snapshot(Mapping[str, StageStats]):
    """A read-only mapping from tag to `StageStats`. `a + b` merges; `b - a` is the window."""

    _stages: dict[str, StageStats] = field(default_factory=dict)
    start: float = 0.0  # seconds since the epoch
    end: float = 0.0
    in_flight: tuple[InFlight, ...] = ()
    live_workers: int = 0  # processes that record here, beside the main one
    run: RunStats = field(default_factory=RunStats)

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
        )

    def on_host(self, host: str) -> Snapshot:
        """The snapshot with `host` before each worker's name, to merge with other hosts'."""
        stages = {
            tag: replace(
                stage,
                lanes=tuple(
                    replace(a, host=host, worker=f"{host}/{a.worker}") for a in stage.lanes
                ),
                findings=tuple(replace(f, worker=f"{host}/{f.worker}") for f in stage.findings),
            )
            for tag, stage in self.items()
        }
        # A pid means nothing on another host.
        calls = (replace(c, worker=f"{host}/{c.worker}", pid=0, thread=0) for c in self.in_flight)
        return replace(self, _stages=stages, in_flight=tuple(calls))

    def __add__(self, other: Snapshot) -> Snapshot:
        return self.merged([self, other]) if isinstance(other, Snapshot) else NotImplemented

    def __sub__(self, earlier: Snapshot) -> Snapshot:
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        stages = dict(self._stages)
        for tag, before in earlier.items():
            try:
                stages[tag] = self.get(tag, StageStats()) - before
            except ValueError as error:
                raise ValueError(
                    "`later - earlier` needs two snapshots of one aggregator, in that order: "
                    f"under {quoted(tag)}, {error}"
                ) from None
        buried = {(call.seat, call.started) for call in earlier.in_flight if call.dead}
        calls = tuple(c for c in self.in_flight if (c.seat, c.started) not in buried)
        run = self.run.combined(earlier.run, -1)
        start = min(max(earlier.end, self.start), self.end)
        return Snapshot(stages, start, self.end, calls, self.live_workers, run)

    def to_json(self) -> str:
        from pipestats.stats import codec

        return codec.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Snapshot:
        """Read what `to_json` wrote. Anything else is a ValueError that names the cause."""
        from pipestats.stats import codec

        snapshot = codec.loads(text, cls)
        for tag, stage in snapshot.items():
            if {part.tag for part in stage.lanes} | {f.tag for f in stage.findings} not in (
                set(),
                {tag},
            ):
                raise ValueError(
                    f"the snapshot is damaged: {quoted(tag)} holds another tag's figures"
                )
        return snapshot

    def __str__(self) -> str:
        return table(self)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} stages over {self.seconds:.3g} s: {list(self)}>"
