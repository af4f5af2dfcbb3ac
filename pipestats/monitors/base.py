"""The monitor protocol, after tf.contrib.learn's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipestats.aggregators import InMemoryAggregator, StatsAggregator, readable
from pipestats.aggregators.memory import steady
from pipestats.clock import now
from pipestats.notices import check_choice, check_integer, check_name, check_number, disabled, warn

if TYPE_CHECKING:
    from pipestats.monitors.run import Run

Action = str | Callable[[Any], object]


class BaseMonitor:
    """Hooks that a `Run` calls, or that you call by hand. An override calls `super()`.

    Returning True from `step_end`, `post_step` or `epoch_end` stops the run.
    """

    run_on_all_workers = False  # else it runs on rank 0 only
    run: Run | None = None

    # Class-level, so that a subclass needn't call `__init__`.
    _begun = False
    _max_steps: int | None = None
    _epoch: int | None = None
    _step: int | None = None
    _mode = "train"
    _reason: str | None = None
    _said_off = False
    _kept_source: StatsAggregator | None = None
    _PER_MODE: tuple[str, ...] = ("_step",)  # what each mode has for itself

    def begin(self, max_steps: int | None = None) -> None:
        if self._begun:
            raise ValueError("begin() was called twice without end()")
        self._forget()
        self._kept_source = None
        self._modes: dict[str, dict[str, Any]] = {}
        self._begun, self._max_steps, self._epoch, self._mode = True, max_steps, None, "train"

    def end(self, session: Run | None = None) -> None:
        if not self._begun:
            raise ValueError("end() was called without begin()")
        self._begun, self._max_steps = False, None
        if witness := vars(self).pop("_witness", None):
            witness.stop()

    def epoch_begin(self, epoch: int) -> None:
        if self._epoch is not None:
            raise ValueError(f"epoch_begin({epoch}) was called while epoch {self._epoch} is open")
        if epoch < 0:
            raise ValueError(f"epoch must not be negative, not {epoch}")
        self._epoch = epoch

    def epoch_end(self, epoch: int) -> bool | None:
        if self._epoch != epoch:
            raise ValueError(f"epoch_end({epoch}) was called, but the open epoch is {self._epoch}")
        self._epoch = None
        return False

    def step_begin(self, step: int) -> Sequence[str] | None:
        """Returns the names of the outputs that the monitor wants."""
        if step < 0 or (self._max_steps is not None and step > self._max_steps):
            raise ValueError(f"step must be from 0 to max_steps ({self._max_steps}), not {step}")
        self._step = step
        return []

    def step_end(self, step: int, outputs: dict[str, Any]) -> bool | None:
        if self._step != step:
            raise ValueError(f"step_end({step}) was called, but the open step is {self._step}")
        self._step = None
        return False

    def post_step(self, step: int, session: Run | None) -> bool | None:
        return False

    def _forget(self) -> dict[str, Any]:
        state = vars(self)
        return {name: state.pop(name) for name in (*self._PER_MODE, "_max_steps") if name in state}

    def _switch(self, mode: str) -> None:
        """Put one mode's state aside and take up another's, so that their steps can nest."""
        modes = vars(self).setdefault("_modes", {})
        modes[self._mode], self._mode = self._forget(), mode
        vars(self).update(modes.pop(mode, {}))

    def _between_steps(self, mode: str) -> None:
        """A step of this mode comes next, and values were logged in no step and no epoch."""

    def _source(self) -> StatsAggregator:
        """It is kept from `begin` on, since counts that fell would read as a change."""
        if self._kept_source is None:
            self._kept_source = steady(readable(self.run.aggregator if self.run else None))
        return self._kept_source

    def _notice_suspensions(self, source: StatsAggregator) -> None:
        """Until `end`, time for which the process is suspended counts for nobody."""
        if isinstance(source, InMemoryAggregator):
            self._witness = source._store.witness()

    def _off(self) -> bool:
        """Whether there are no statistics to look at, which it says once."""
        if disabled() and not self._said_off:
            self._said_off = True
            warn(f"pipestats: {type(self).__name__} is off, because PIPESTATS_DISABLE is set.")
        return disabled()

    def _event(self, name: str, count: int = 1) -> None:
        if self.run:
            self.run._recorder.event(type(self).__name__, name, count)

    def _act(self, action: Action, event: str, error: Exception, argument: object) -> bool:
        """Do what `action=` asks. Returns whether to stop."""
        self._event(event)
        if action == "raise":
            raise error
        if action == "warn":
            warn(f"pipestats: {error}")
        answer = action(argument) if callable(action) else action == "stop"
        stop = isinstance(answer, bool | np.bool_) and bool(answer)  # not what `write` returns
        self._reason = str(error) if stop else None
        return stop


def check_action(action: Action) -> Action:
    if not callable(action):
        check_choice("action", action, ("warn", "stop", "raise"), " or a callable")
    return action


def check_names(argument: str, given: str | Iterable[str] | None) -> frozenset[str] | None:
    if given is None:
        return None
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    names = frozenset(check_name(argument, name) for name in (given if many else [given]))
    if not names:
        raise ValueError(f"{argument} must be None, a name or a non-empty list of names")
    return names


class EveryN(BaseMonitor):
    """Calls its `every_n_` hooks on the first steps, every N steps after, and at `max_steps`.

    The defaults fire at steps 1, 101, 201. Each mode keeps its own cadence. With
    `every_n_seconds`, a step also fires if that long has passed since the last one that did.
    """

    _every_n_steps = 100
    _first_n_steps = 1
    _every_n_seconds: float | None = None
    _fired: int | None = None
    _fired_at: float | None = None
    _firing = False
    _finished: int | None = None
    _PER_MODE = (*BaseMonitor._PER_MODE, "_fired", "_fired_at", "_firing", "_finished")

    def __init__(
        self,
        every_n_steps: int = 100,
        first_n_steps: int = 1,
        *,
        every_n_seconds: float | None = None,
    ) -> None:
        if every_n_seconds is not None:
            self._every_n_seconds = check_number("every_n_seconds", every_n_seconds)
        self._every_n_steps = check_integer("every_n_steps", every_n_steps, 1)
        self._first_n_steps = check_integer("first_n_steps", first_n_steps)

    def every_n_step_begin(self, step: int) -> Sequence[str] | None:
        return []

    def every_n_step_end(self, step: int, outputs: dict[str, Any]) -> bool | None:
        return False

    def every_n_post_step(self, step: int, session: Run | None) -> bool | None:
        """Also called by `end()` for the last step, unless that step fired."""
        return False

    def step_begin(self, step: int) -> Sequence[str] | None:
        super().step_begin(step)
        self._firing = (
            step >= (self._fired or 0) + self._every_n_steps
            or step <= self._first_n_steps
            or step == self._max_steps
        )
        if self._every_n_seconds:
            moment = now() if self._fired_at is None else self._fired_at
            self._firing |= now() - moment >= self._every_n_seconds
            self._fired_at = now() if self._firing else moment
        if not self._firing:
            return []
        self._fired = step
        return self.every_n_step_begin(step)

    def step_end(self, step: int, outputs: dict[str, Any]) -> bool | None:
        super().step_end(step, outputs)
        return self._firing and self.every_n_step_end(step, outputs)

    def post_step(self, step: int, session: Run | None) -> bool | None:
        firing, self._firing, self._finished = self._firing, False, step
        return firing and self.every_n_post_step(step, session)

    def end(self, session: Run | None = None) -> None:
        super().end(session)
        if self._finished is not None and self._finished != self._fired:
            self.every_n_post_step(self._finished, session)
