"""TensorBoard: `SummarySaver(logdir)` is a monitor that writes the histograms and rates."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from pipestats.exporters.windows import Windows
from pipestats.monitors import Run
from pipestats.monitors.rates import RateMonitor
from pipestats.monitors.recorder import number
from pipestats.notices import warn
from pipestats.stats import Histogram
from pipestats.stats.text import printable

__all__ = ["SummarySaver"]


class SummarySaver(RateMonitor):
    """Writes every stage's histograms and rates, the loop's, and the logged values, to `logdir`.

    Histograms hold everything so far, and rates the time since the last write. Both are written
    at training's steps or, in a run that doesn't train, at its other steps.
    """

    _PER_MODE = (*RateMonitor._PER_MODE, "_outputs")
    _outputs: dict[str, Any] | None = None

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        every_n_steps: int = 100,
        *,
        every_n_seconds: float | None = None,
    ) -> None:
        super().__init__(every_n_steps, every_n_seconds=every_n_seconds)
        if not isinstance(logdir, str | os.PathLike):
            raise TypeError(f"logdir must be a path, not {type(logdir).__name__}")
        if not os.fspath(logdir):
            raise ValueError("logdir must not be empty")
        self._logdir = os.fspath(logdir)
        self._writer: Any = None

    def begin(self, max_steps: int | None = None) -> None:
        os.makedirs(self._logdir, exist_ok=True)
        super().begin(max_steps)
        # Not SummaryWriter: once a write has failed in its thread, its queue blocks the caller.
        prefix, suffix = os.path.join(self._logdir, "events"), f".{os.urandom(4).hex()}"
        self._writer, self._windows = EventsWriter(prefix, suffix), Windows()

    def step_end(self, step: int, outputs: dict[str, Any]) -> bool | None:
        self._outputs = outputs  # any step may be the last, which `end` writes
        return super().step_end(step, outputs)

    def every_n_post_step(self, step: int, session: Run | None) -> bool:
        if self._writer is None or (self._mode != "train" and self.run and self.run.global_step):
            return False
        values = [*self._loop(step), *(() if self._off() else self._stages())]
        try:
            summary = Summary(value=values)
            self._writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
            self._writer.flush()
        except OSError as error:
            self._close()
            warn(
                f"pipestats: SummarySaver can't write to {printable(self._logdir)} "
                f"({error.strerror}), and writes no more."
            )
        return False

    def end(self, session: Run | None = None) -> None:
        try:
            super().end(session)
        finally:
            self._close()

    def _close(self) -> None:
        writer, self._writer, self._outputs = self._writer, None, None
        if writer:
            with contextlib.suppress(OSError):
                writer.close()

    def _loop(self, step: int) -> Iterator[Any]:
        if rates := self._rates(step):
            yield _scalar("loop/steps_per_second", rates.steps_per_second)
            if rates.tag:
                yield _scalar("loop/wait_fraction", rates.wait_fraction)
        for name, value in (self._outputs or {}).items():
            if (scalar := number(value)) is not None:
                yield _scalar(f"logged/{printable(str(name))}", scalar)

    def _stages(self) -> Iterator[Any]:
        snapshot = self._source().snapshot()
        window = self._windows.last(0, snapshot) if self._windows.kept[-1].end else None
        self._windows.keep(snapshot)
        for tag, stage in snapshot.items():
            for name in ("size_bytes", "latency_seconds"):
                if (histogram := getattr(stage, name)).count:
                    yield Summary.Value(tag=f"{tag}/{name}", histo=_proto(histogram))
            if stage.scans:
                yield _scalar(f"{tag}/nonfinite_values", stage.nan + stage.inf)
            if window is not None and window.seconds > 0:
                new = window[tag]
                yield _scalar(f"{tag}/elements_per_second", new.elements / window.seconds)
                yield _scalar(f"{tag}/rows_per_second", new.rows / window.seconds)
                if stage.size_bytes.count:
                    mean = (new if new.size_bytes.count else stage).size_bytes.mean
                    size = new.size_bytes.sum + new.skipped * mean
                    yield _scalar(f"{tag}/bytes_per_second", size / window.seconds)


def _scalar(tag: str, value: float) -> Any:
    return Summary.Value(tag=tag, simple_value=value)


def _proto(histogram: Histogram) -> Any:
    """TensorBoard spreads a count from the limit before it, so each gap needs an empty bucket."""
    limits: list[float] = []
    counts: list[int] = []
    dense = histogram.dense()
    for bucket in np.flatnonzero(dense).tolist():
        low, high = histogram.bounds(bucket)
        if limits and not dense[bucket - 1]:
            limits.append((low - 1) / histogram.scale)
            counts.append(0)
        limits.append(high / histogram.scale)
        counts.append(int(dense[bucket]))
    return HistogramProto(
        min=histogram.min,
        max=histogram.max,
        num=histogram.count,
        sum=histogram.sum,
        sum_squares=histogram.sum_squares,
        bucket_limit=limits,
        bucket=counts,
    )
