"""The Run: it owns the open step and epoch, and calls the monitors."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pipestats.aggregators import Aggregators, resolve, snapshot
from pipestats.monitors import ranks
from pipestats.monitors.base import BaseMonitor
from pipestats.monitors.clock import StepClock
from pipestats.monitors.recorder import RunRecorder
from pipestats.notices import check_choice, check_integer, check_name
from pipestats.stats import Kind, Snapshot
from pipestats.store import this_thread
from pipestats.wrap.watch import check_iterable
from pipestats.wrap.wrapper import is_wrapper

logger = logging.getLogger("pipestats")

T = TypeVar("T")

MODES = ("train", "eval", "test", "infer")
_KEPT_CALLS = 32  # the latest calls among which the loop's source is looked for


class Step:
    __slots__ = ("ds_id", "left", "mode", "number", "outputs", "rewind_to")

    def __init__(self, mode: str, ds_id: str | None, number: int, rewind_to: float | None) -> None:
        self.mode, self.ds_id, self.number = mode, ds_id, number
        self.outputs: dict[str, Any] = {}
        self.left = False  # its loop was left by `break`, and it waits to be closed
        self.rewind_to = rewind_to  # the mode's seconds, if it is to be left out of rates


class Run:
    """Drives monitors through a loop. Use it in a `with` block.

    Under torch.distributed the ranks agree, after each training step, on whether to stop; pass
    `sync_ranks=False` where not every rank has a Run.

    A trainer's callback drives it with `open`, `close`, `begin_epoch`, `end_epoch`, `begin_step`,
    `end_step`, `log`, `log_epoch`, `consumes` and `is_open`.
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
        self._sync_ranks, self.is_open = sync_ranks, False
        self._reset()

    def _reset(self) -> None:
        self.stop_reason: str | None = None
        self.mode = "train"  # of the step that monitors are being called for, or the latest
        self.ds_id: str | None = None
        self._active: list[BaseMonitor] = []
        self._recorder = RunRecorder(self.aggregator)
        self._steps: list[Step] = []
        self._counts = dict.fromkeys(MODES, 0)
        self._epoch: int | None = None
        self._epoch_outputs: dict[tuple[str, str | None], dict[str, Any]] = {}
        self._roots: dict[str, str] = {}  # the stage that each mode's loop consumes
        self._streams: dict[str, str] = {}
        self._clock = StepClock(MODES)
        self._pending_stop: str | None = None  # a stop, and an error, that have yet to take effect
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
        return self.open()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def open(self, steps_done: int = 0) -> Run:
        """`steps_done` is the number of training steps before a checkpoint that is resumed."""
        if self.is_open:
            raise RuntimeError("this Run is already open")
        self._reset()
        self.is_open, chief = True, ranks.rank() == 0
        this_thread().finished = deque(maxlen=_KEPT_CALLS)  # for a loop that uses `step()`
        try:
            for monitor in self.monitors:
                if chief or monitor.run_on_all_workers:
                    monitor.run, monitor._reason = self, None
                    monitor.begin(self.max_steps)
                    self._active.append(monitor)
        except BaseException as error:
            self.close(error)
            raise
        self._counts["train"] = steps_done
        return self

    def close(self, error: BaseException | None = None) -> None:
        if isinstance(error, Exception) and error.__traceback__:
            self._recorder.crash(error)
        if error is not None:
            self._ranks = None  # the others may be waiting for us in an all-reduce of their own
        try:
            for close in (self._close_steps, self._close_epoch, lambda: self._settle(ranks.LEAVE)):
                try:
                    close()
                except Exception as raised:
                    self._error = self._error or raised
        finally:
            self._switch("train" if self._counts["train"] else self.mode)
            self._tell("end", self)
            self.is_open, self._active, this_thread().finished = False, [], None
        raised_here, self._error = self._error, None
        self.stop_reason = self.stop_reason or self._pending_stop
        if raised_here and error is None:
            raise raised_here
        if raised_here and not isinstance(raised_here, type(error)):
            logger.warning("pipestats: on the way out, a monitor raised %r", raised_here)

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """Yields 0 to `n - 1`, or without end, until the run stops."""
        self._check_open()
        return self._epochs(itertools.count() if n is None else range(check_integer("n", n, 0)))

    def _epochs(self, numbers: Iterable[int]) -> Iterator[int]:
        for epoch in numbers:
            self.end_epoch()
            if self.should_stop or not self.is_open:
                return
            self.begin_epoch(epoch)
            yield epoch
            self.end_epoch()

    def begin_epoch(self, epoch: int) -> None:
        self._close_epoch()
        self._epoch = epoch
        self._clock.stop()
        self._clock.skip("train")
        self._tell("epoch_begin", epoch)
        self._settle(None)

    def end_epoch(self) -> None:
        self._close_steps()
        self._close_epoch()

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
        self._close_blocking_steps(mode)
        self._check_loose_values(mode)
        if self.stop_reason is not None or (mode == "train" and self.should_stop):
            return
        self._clock.pause(self._open_mode())
        self._switch(mode)
        self._clock.skip(mode)
        state, step = this_thread(), None
        state.finished = None
        if is_wrapper(iterable) and (probe := iterable._pipestats.probe):  # type: ignore[attr-defined]
            self.consumes(mode, probe.tag)
        else:  # through `enumerate` or a progress bar, the first fetch shows what it draws on
            state.finished = deque(maxlen=_KEPT_CALLS)
        try:
            for element in iterable:
                if state.finished is not None:
                    self._find_root(mode, state.finished)
                    state.finished = None
                step = self.begin_step(mode, ds_id)
                yield element
                del element  # or it would stay in memory while the next is fetched
                self.end_step(step)
                if self.stop_reason is not None or (mode == "train" and self.should_stop):
                    return
                if not self.is_open:
                    return
            if mode == "train" and self._ranks:
                self._ranks.loop_ended()
        finally:
            # This may be a finalizer, where a monitor's exception would be lost.
            state.finished = None
            if step in self._steps:
                self._clock.pause(self._open_mode())
                self._clock.rest(mode)
                step.left = True
            else:
                self._clock.resume(self._open_mode())

    def _find_root(self, mode: str, probes: deque[Any]) -> None:
        # The hot path doesn't list its calls, so the root changes only when a new stream appears.
        stream = next((probe.tag for probe in reversed(probes) if probe.kind != Kind.CALL), None)
        if probes and (mode not in self._roots or stream not in (None, self._streams.get(mode))):
            self._streams[mode] = stream or ""
            self.consumes(mode, probes[-1].tag)

    def _check_loose_values(self, mode: str) -> None:
        """Without epochs, what is logged between steps would be overwritten unseen."""
        if self._epoch is None and self._epoch_outputs:
            self._tell("_between_steps", mode)
            self._epoch_outputs = {}
            self._settle(None)

    def consumes(self, mode: str, tag: str) -> None:
        """Note that the loop of this mode reads the stage `tag`."""
        if self._roots.get(mode) != tag and (mode == "train" or "train" not in self._roots):
            self._recorder.root(tag)
        self._roots[mode] = tag

    @contextlib.contextmanager
    def step(self, mode: str = "train", ds_id: str | None = None) -> Iterator[int]:
        """One step of a loop that someone else owns, which should heed `should_stop`."""
        self._check_step(mode, ds_id)
        if mode == "train" and self._counts[mode] == self.max_steps:
            raise ValueError(f"a step would pass max_steps={self.max_steps}: check run.should_stop")
        self._check_loose_values(mode)
        if mode == "train" and (state := this_thread()).finished is not None:
            self._find_root(mode, state.finished)
            state.finished = None
        step = self.begin_step(mode, ds_id)
        try:
            yield step.number
        except BaseException:
            step.left = True
            raise
        self.end_step(step)

    def log(self, /, **values: Any) -> None:
        """Add to the open step's outputs or, between steps, to the epoch's."""
        self._check_open()
        steps = self._steps
        if steps and steps[-1].left:
            self._close_blocking_steps(None)
        if steps:
            mode, outputs = steps[-1].mode, steps[-1].outputs
        else:
            mode, outputs = self.mode, self._epoch_outputs.setdefault((self.mode, self.ds_id), {})
        outputs.update(values)
        for name in values:
            self._recorder.value(mode, name, values[name])

    def log_epoch(self, mode: str, values: Mapping[str, Any]) -> None:
        """End the open steps, and add to the epoch's outputs for this mode."""
        self._close_steps()
        self._switch(mode)
        self.ds_id = None
        self.log(**values)

    def _check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("the Run isn't open: use it as `with Run(...) as run:`")

    def _check_step(self, mode: str, ds_id: str | None) -> None:
        self._check_open()
        check_choice("mode", mode, MODES)
        if ds_id is not None:
            check_name("ds_id", ds_id)

    def _close_blocking_steps(self, mode: str | None) -> None:
        """Close the steps that a new one of this mode can't be nested in."""
        for step in self._steps:
            if step.left or step.mode == mode:
                self.end_step(step)
                return

    def _close_steps(self) -> None:
        if self._steps:
            self.end_step(self._steps[0])

    def begin_step(self, mode: str, ds_id: str | None) -> Step:
        if self._steps:
            self._close_blocking_steps(mode)
        rewind_to = self._clock.begin_step(mode, self._open_mode())
        if self.mode != mode:
            self._switch(mode)
        self.ds_id = ds_id
        number = self._counts[mode] = self._counts[mode] + 1
        step = Step(mode, ds_id, number, rewind_to)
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

    def end_step(self, step: Step) -> None:
        steps = self._steps
        if step not in steps:
            return
        while steps[-1] is not step:
            self.end_step(steps[-1])
        mode, number = step.mode, step.number
        self._clock.end_step(mode, step.rewind_to, step.left)
        if self.mode != mode:
            self._switch(mode)
        self.ds_id, step.left = step.ds_id, False
        self._recorder.step(mode)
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
        if self._pending_stop is None:
            self._pending_stop = f"{type(monitor).__name__}: {reason}"
            logger.warning("pipestats: stopping. %s", self._pending_stop)

    def _settle(self, occasion: int | None) -> None:
        """Let a stop or an error take effect. With several ranks, wait until all have agreed."""
        if self._ranks and self.stop_reason is None and self._ranks.needed():
            if occasion is None:
                return
            error = f"{type(self._error).__name__}: {self._error}" if self._error else None
            self.stop_reason = self._ranks.agree(occasion, self._pending_stop or error)
            if self.stop_reason is None:  # they may have agreed on a later step
                return
        elif self._pending_stop:
            self.stop_reason = self.stop_reason or self._pending_stop
        if self._error:
            raised, self._error = self._error, None
            raise raised
