"""Which of a run's time belongs to each mode's steps, for rates and for reports."""

from __future__ import annotations

from collections.abc import Iterable

from pipestats.clock import now
from pipestats.store import this_thread


class StepClock:
    """`open_mode` is always that of the innermost open step, or None."""

    def __init__(self, modes: Iterable[str]) -> None:
        self.seconds = dict.fromkeys(modes, 0.0)  # in each mode's steps and their fetches
        self.untimed = dict.fromkeys(self.seconds, 0)  # steps with no timed fetch: a loop's first
        self._timed: str | None = None  # whose time is running, and since when
        self._mark = 0.0
        self._rested: dict[str, float] = {}  # since when each mode has been out of its steps

    def stop(self) -> None:
        self._timed = None

    def pause(self, open_mode: str | None) -> None:
        """What passed since the last step belongs to no step, unless one is still open."""
        moment = now()
        if open_mode and open_mode == self._timed:
            self.seconds[open_mode] += moment - self._mark
        self._timed, self._mark = None, moment

    def resume(self, open_mode: str | None) -> None:
        self._timed, self._mark = open_mode, now()

    def begin_step(self, mode: str, open_mode: str | None) -> float | None:
        """If the step is to be left out of rates, the mode's seconds to go back to at its end."""
        if self._timed == mode:
            return None
        self.pause(open_mode)
        self._timed = mode
        return self.seconds[mode]

    def end_step(self, mode: str, rewind_to: float | None, left: bool) -> None:
        """The time of a step that was `left` by a `break` has been added already."""
        moment = now()
        if rewind_to is not None:
            self.seconds[mode] = rewind_to
            self.untimed[mode] += 1
        elif not left:
            self.seconds[mode] += moment - self._mark
        self._timed, self._mark = mode, moment
        if not left:
            self._rested[mode] = moment
        if mode != "train":
            self.skip("train")

    def rest(self, mode: str) -> None:
        self._rested[mode] = now()

    def skip(self, mode: str) -> None:
        """Tell the stages to leave the mode's rest out of the time between their elements."""
        if mode in self._rested:
            this_thread().skip(self._rested[mode], now())
