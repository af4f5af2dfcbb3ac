"""The Run: it owns the open step and epoch, and calls the monitors."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pipestats.aggregators import Aggregators, resolve, snapshot
from pipestats.aggregators.seats import current_seat
from pipestats.monitors import ranks
from pipestats.monitors.base import BaseMonitor
from pipestats.monitors.board import Board
from pipestats.monitors.clock import StepClock
from pipestats.notices import check_choice, check_integer, check_name
from pipestats.stats import Snapshot
from pipestats.wrap.proxy import is_wrapper
from pipestats.wrap.watch import check_iterable

logger = logging.getLogger("pipestats")

T = TypeVar("T")

MODES = ("train", "eval", "test", "infer")
_DRAWN = 32  # the latest calls among which the loop's source is looked for


class _Step:
    __slots__ = ("ds_id", "left", "mode", "number", "outputs", "uncharged")

    def __init__(self, mode: str, ds_id: str | None, number: int, uncharged: float | None) -> None:
        self.mode, self.ds_id, self.number = mode, ds_id, number
        self.outputs: dict[str, Any] = {}
        self.left = False  # its loop was left by `break`, and it waits to be closed
        self.uncharged = uncharged  # the mode's seconds, if it is to be left out of rates


class Run:
    """Drives monitors through a loop. Use it in a `with` block.

    Under torch.distributed the ranks agree, after each training step, on whether to stop; pass
    `sync_ranks=False` where not every rank has a Run.
    """

    def __init__(
        self,
        monitors: Iterable[BaseMonitor] = (),
        aggregator: Aggregators = None,
        max_steps: int | None = None,
        *,
        sync_ranks: bool = True,
    ) -> None:
        given = list(monitors) if isinstance(monitors, Iterable) else None
        if given is None or not all(isinstance(monitor, BaseMonitor) for monitor in given):
            raise TypeError("monitors must be a list of BaseMonitor instances")
        resolve(aggregator)
        self.monitors, self.aggregator = given, aggregator
        self.max_steps = None if max_steps is None else check_integer("max_steps", max_steps, 0)
        self._sync_ranks, self._entered = sync_ranks, False
        self._reset()

    def _reset(self) -> None:
        self.stop_reason: str | None = None
        self.mode = "train"  # of the step that monitors are being called for, or the latest
        self.ds_id: str | None = None
        self._active: list[BaseMonitor] = []
        self._board = Board(self.aggregator)
        self._steps: list[_Step] = []
        self._counts = dict.fromkeys(MODES, 0)
        self._epoch: int | None = None
        self._epoch_outputs: dict[tuple[str, str | None], dict[str, Any]] = {}
        self._roots: dict[str, str] = {}  # the stage that each mode's loop consumes
        self._streams: dict[str, str] = {}
        self._clock = StepClock(MODES)
        self._wish: str | None = None  # a stop, and an error, that have yet to take effect
        self._error: Exception | None = None
        self._ranks = ranks.Agreement() if self._sync_ranks else None

    @property
    def global_step(self) -> int:
        """How many training steps have begun."""
        return self._counts["train"]

    @property
    def should_stop(self) -> bool:
        """For a loop that uses `step()`: a monitor asked to stop, or `max_steps` is reached."""
        return self.stop_reason is not None or self._counts["train"] == self.max_steps

    def snapshot(self) -> Snapshot:
        return snapshot(self.aggregator)

    def __enter__(self) -> Run:
        if self._entered:
            raise RuntimeError("this Run is already open")
        self._reset()
        self._entered, chief = True, ranks.rank() == 0
        current_seat().finished = deque(maxlen=_DRAWN)  # for a loop that uses `step()`
        try:
            for monitor in self.monitors:
                if chief or monitor.run_on_all_workers:
                    monitor.run, monitor._reason = self, None
                    monitor.begin(self.max_steps)
                    self._active.append(monitor)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._ranks = None  # the others may be waiting for us in an all-reduce of their own
        try:
            for close in (self._close_steps, self._close_epoch, self._leave):
                try:
                    close()
                except Exception as raised:
                    self._error = self._error or raised
        finally:
            self._switch("train" if self._counts["train"] else self.mode)
            self._tell("end", self)
            self._entered, self._active, current_seat().finished = False, [], None
        raised_here, self._error = self._error, None
        self.stop_reason = self.stop_reason or self._wish
        if raised_here and error is None:
            raise raised_here
        if raised_here and not isinstance(raised_here, type(error)):
            logger.warning("pipestats: on the way out, a monitor raised %r", raised_here)

    def _leave(self) -> None:
        self._settle(ranks.LEAVE)

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """Yields 0 to `n - 1`, or without end, until the run stops."""
        self._check_open()
        return self._epochs(itertools.count() if n is None else range(check_integer("n", n, 0)))

    def _epochs(self, numbers: Iterable[int]) -> Iterator[int]:
        for epoch in numbers:
            self._close_steps()
            self._close_epoch()
            if self.should_stop or not self._entered:
                return
            self._begin_epoch(epoch)
            yield epoch
            self._close_steps()
            self._close_epoch()

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._clock.stop()
        self._clock.skip("train")
        self._tell("epoch_begin", epoch)
        self._settle(None)

    def _close_epoch(self) -> None:
        epoch, self._epoch = self._epoch, None
        self._clock.stop()
        if epoch is not None:
            self._tell("epoch_end", epoch)
            self._epoch_outputs = {}
            self._settle(ranks.EPOCH)

    def steps(
        self, iterable: Iterable[T], mode: str = "train", ds_id: str | None = None
    ) -> Iterator[T]:
        """Yields the iterable's elements, each as a step, until the run stops."""
        self._check_step(mode, ds_id)
        check_iterable(iterable, ("__iter__", "__getitem__"))
        return self._loop(iterable, mode, ds_id)

    def _loop(self, iterable: Iterable[T], mode: str, ds_id: str | None) -> Iterator[T]:
        self._make_way(mode)
        self._check_loose_values(mode)
        if self.stop_reason is not None or (mode == "train" and self.should_stop):
            return
        self._clock.pause(self._open_mode())
        self._switch(mode)
        self._clock.skip(mode)
        seat, step = current_seat(), None
        seat.finished = None
        if is_wrapper(iterable) and (probe := iterable._pipestats.probe):  # type: ignore[attr-defined]
            self._consumes(mode, probe.tag)
        else:  # through `enumerate` or a progress bar, the first fetch shows what it draws on
            seat.finished = deque(maxlen=_DRAWN)
        try:
            for element in iterable:
                if seat.finished is not None:
                    self._drew_on(mode, seat.finished)
                    seat.finished = None
                step = self._open(mode, ds_id)
                yield element
                del element  # or it would stay in memory while the next is fetched
                self._close(step)
                if self.stop_reason is not None or (mode == "train" and self.should_stop):
                    return
                if not self._entered:
                    return
            if mode == "train" and self._ranks:
                self._ranks.loop_ended()
        finally:
            # This may be a finalizer, where a monitor's exception would be lost.
            seat.finished = None
            if step in self._steps:
                self._clock.pause(self._open_mode())
                self._clock.rest(mode)
                step.left = True
            else:
                self._clock.resume(self._open_mode())

    def _drew_on(self, mode: str, probes: deque[Any]) -> None:
        # Calls on the hot path don't show, so a stream that was seen before keeps its root.
        stream = next((probe.tag for probe in reversed(probes) if probe.kind != "call"), None)
        if probes and (mode not in self._roots or stream not in (None, self._streams.get(mode))):
            self._streams[mode] = stream or ""
            self._consumes(mode, probes[-1].tag)

    def _check_loose_values(self, mode: str) -> None:
        """Without epochs, what is logged between steps would be overwritten unseen."""
        if self._epoch is None and self._epoch_outputs:
            self._tell("_between_steps", mode)
            self._epoch_outputs = {}
            self._settle(None)

    def _consumes(self, mode: str, tag: str) -> None:
        if self._roots.get(mode) != tag and (mode == "train" or "train" not in self._roots):
            self._board.root(tag)
        self._roots[mode] = tag

    @contextlib.contextmanager
    def step(self, mode: str = "train", ds_id: str | None = None) -> Iterator[int]:
        """One step of a loop that someone else owns, which should heed `should_stop`."""
        self._check_step(mode, ds_id)
        if mode == "train" and self._counts[mode] == self.max_steps:
            raise ValueError(f"a step would pass max_steps={self.max_steps}: check run.should_stop")
        self._check_loose_values(mode)
        if mode == "train" and (seat := current_seat()).finished is not None:
            self._drew_on(mode, seat.finished)
            seat.finished = None
        step = self._open(mode, ds_id)
        try:
            yield step.number
        except BaseException:
            step.left = True
            raise
        self._close(step)

    def log(self, /, **values: Any) -> None:
        """Add to the open step's outputs or, between steps, to the epoch's."""
        self._check_open()
        steps = self._steps
        if steps and steps[-1].left:
            self._make_way(None)
        if steps:
            mode, outputs = steps[-1].mode, steps[-1].outputs
        else:
            mode, outputs = self.mode, self._epoch_outputs.setdefault((self.mode, self.ds_id), {})
        outputs.update(values)
        for name in values:
            self._board.value(mode, name, values[name])

    def _check_open(self) -> None:
        if not self._entered:
            raise RuntimeError("the Run isn't open: use it as `with Run(...) as run:`")

    def _check_step(self, mode: str, ds_id: str | None) -> None:
        self._check_open()
        check_choice("mode", mode, MODES)
        if ds_id is not None:
            check_name("ds_id", ds_id)

    def _make_way(self, mode: str | None) -> None:
        """Close the steps that a new one of this mode can't be nested in."""
        for step in self._steps:
            if step.left or step.mode == mode:
                self._close(step)
                return

    def _close_steps(self) -> None:
        if self._steps:
            self._close(self._steps[0])

    def _open(self, mode: str, ds_id: str | None) -> _Step:
        if self._steps:
            self._make_way(mode)
        uncharged = self._clock.begin_step(mode, self._open_mode())
        if self.mode != mode:
            self._switch(mode)
        self.ds_id = ds_id
        number = self._counts[mode] = self._counts[mode] + 1
        step = _Step(mode, ds_id, number, uncharged)
        self._steps.append(step)
        for monitor in self._active:
            try:
                monitor.step_begin(number)
            except Exception as error:
                self._error = self._error or error
        if self._error:
            step.left = True
            self._settle(None)
            step.left = False
        return step

    def _close(self, step: _Step) -> None:
        steps = self._steps
        if step not in steps:
            return
        while steps[-1] is not step:
            self._close(steps[-1])
        mode, number = step.mode, step.number
        self._clock.end_step(mode, step.uncharged, step.left)
        if self.mode != mode:
            self._switch(mode)
        self.ds_id, step.left = step.ds_id, False
        self._board.step(mode)
        try:
            # Written out, since `_tell` would double the cost of a step.
            for monitor in self._active:
                try:
                    if monitor.step_end(number, step.outputs):
                        self._stop_for(monitor)
                except Exception as error:
                    self._error = self._error or error
            for monitor in self._active:
                try:
                    if monitor.post_step(number, self):
                        self._stop_for(monitor)
                except Exception as error:
                    self._error = self._error or error
        finally:
            steps.pop()
        self._settle(ranks.STEP if mode == "train" else None)

    def _open_mode(self) -> str | None:
        return self._steps[-1].mode if self._steps else None

    def _switch(self, mode: str) -> None:
        if mode != self.mode:
            if self._open_mode() == self.mode and not self._steps[-1].left:
                self._clock.rest(self.mode)
            self.mode = mode
            self._tell("_switch", mode)

    def _tell(self, hook: str, argument: object) -> None:
        """Call every monitor, whatever another raises."""
        for monitor in self._active:
            try:
                answer = getattr(monitor, hook)(argument)
                if (hook == "epoch_end" and answer) or monitor._reason:
                    self._stop_for(monitor)
            except Exception as error:
                self._error = self._error or error

    def _stop_for(self, monitor: BaseMonitor) -> None:
        reason = monitor._reason or f"asked to stop at {self.mode} step {self._counts[self.mode]}"
        monitor._reason = None
        if self._wish is None:
            self._wish = f"{type(monitor).__name__}: {reason}"
            logger.warning("pipestats: stopping. %s", self._wish)

    def _settle(self, occasion: int | None) -> None:
        """Let a stop or an error take effect. Among ranks, only where they all can hear of it."""
        if self._ranks and self.stop_reason is None and self._ranks.needed():
            if occasion is None:
                return
            error = f"{type(self._error).__name__}: {self._error}" if self._error else None
            self.stop_reason = self._ranks.agree(occasion, self._wish or error)
            if self.stop_reason is None:  # they may have agreed on a later step
                return
        elif self._wish:
            self.stop_reason = self.stop_reason or self._wish
        if self._error:
            raised, self._error = self._error, None
            raise raised
