"""ThroughputMonitor: acts when data comes too slowly."""

from __future__ import annotations

from typing import Any

from pipestats.diagnosis import services
from pipestats.diagnosis.speed.pace import INPUT_BOUND
from pipestats.monitors.base import Action, check_action
from pipestats.monitors.rates import RateMonitor, Rates
from pipestats.monitors.usual import Usual
from pipestats.notices import check_name, check_number, warn
from pipestats.stats import text

_MOST_RATELESS = 3


class ThroughputError(RuntimeError):
    """Throughput fell below a floor, or too far below its usual rate. `rates` has the figures."""

    def __init__(self, message: str = "", rates: Rates | None = None) -> None:
        super().__init__(message)
        self.rates = rates


class ThroughputMonitor(RateMonitor):
    """Checks the rates since the last poll against floors, or against the run's usual rate.

    `tag=None` is the stage that the loop consumes. `max_slowdown=2` acts below half of the usual
    rows per second. A callable `action` gets the `ThroughputError`, and stops the run by returning
    True. `rates` holds the latest figures.
    """

    run_on_all_workers = True
    _warned = False
    _rateless = 0  # training polls in a row that gave no rate
    _usual: Usual | None = None
    _PER_MODE = (*RateMonitor._PER_MODE, "_usual")

    def __init__(
        self,
        tag: str | None = None,
        every_n_steps: int = 100,
        min_elements_per_second: float | None = None,
        min_rows_per_second: float | None = None,
        min_bytes_per_second: float | None = None,
        max_slowdown: float | None = None,
        action: Action = "warn",
        *,
        every_n_seconds: float | None = None,
    ) -> None:
        super().__init__(every_n_steps, every_n_seconds=every_n_seconds)
        self._tag = None if tag is None else check_name("tag", tag)
        floors = {
            "elements": min_elements_per_second,
            "rows": min_rows_per_second,
            "bytes": min_bytes_per_second,
        }
        self._floors = {
            unit: check_number(f"min_{unit}_per_second", floor)
            for unit, floor in floors.items()
            if floor is not None
        }
        self._slowdown = (
            None if max_slowdown is None else check_number("max_slowdown", max_slowdown, 1)
        )
        self._action = check_action(action)
        self.rates: Rates | None = None

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._rateless = 0
        if not self._off():
            self._event("slow", 0)
            self._notice_suspensions(self._source())

    def every_n_step_end(self, step: int, outputs: dict[str, Any]) -> bool:
        if self._off():
            return False
        rates = self._rates(step)
        fallen: list[str] = []
        if self._slowdown:
            self._usual = self._usual or Usual()
            fallen = self._usual.check(step, self._source().snapshot(), rates, self._slowdown)
        if self._mode == "train":
            self._rateless = 0 if rates else self._rateless + 1
            if self._rateless > _MOST_RATELESS:
                self._warn("ThroughputMonitor has no rate to check: each loop takes one step only.")
        if rates is None:
            return False
        # The floors are training's. They hold for another mode only in a run that doesn't train.
        idle = not rates.elements_per_second
        if self._mode != "train" and self.run and (self.run.global_step or idle):
            return False
        problems = self._below_floors(rates) + fallen
        self.rates = rates
        if not problems or self._lacks_work(rates):
            return False
        # The loop's stage only counts the steps: the time may well be another's.
        name = f"the loop over {text.quoted(rates.tag)}" if rates.tag else "the loop"
        name = text.quoted(self._tag) if self._tag else name
        error = ThroughputError(f"{name} is slow at step {step}: {'; '.join(problems)}", rates)
        return self._act(self._action, "slow", error, error)

    def _lacks_work(self, rates: Rates) -> bool:
        """A consumer that has waited for an empty queue is not slow."""
        if rates.tag is None or rates.wait_fraction < INPUT_BOUND:
            return False
        if not (path := services.queue_of(taken := self._source().snapshot(), rates.tag)):
            return False
        since = services.waiting_since(services.readings(taken, path[0]))
        return since is None or taken.end - since < rates.seconds

    def _below_floors(self, rates: Rates) -> list[str]:
        idle = not rates.elements_per_second
        if self._tag and idle and self._tag not in self._source().snapshot():
            raise ValueError(f"ThroughputMonitor's tag {text.quoted(self._tag)} names no stage")
        problems = []
        for unit, floor in self._floors.items():
            rate = getattr(rates, f"{unit}_per_second")
            if rate is None or (unit == "rows" and rates.tag is None):
                self._cannot_check(unit)
            elif rate < floor:
                problems.append(f"{text.amount(rate)} {unit}/s, below {text.amount(floor)}")
        return problems

    def _cannot_check(self, unit: str) -> None:
        """Raise at the first check, where it is a set-up mistake. Later, warn and keep the job."""
        message = (
            f"ThroughputMonitor can't check min_{unit}_per_second. It needs the loop's iterable "
            "wrapped with watch(), with the Run's aggregator"
            + (", and elements that have a size." if unit == "bytes" else ".")
        )
        if self.rates is None and self._action != "warn":
            raise ValueError(message)
        self._warn(message)

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"pipestats: {message}")
