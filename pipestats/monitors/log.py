"""LogMonitor: one line of progress every N steps."""

from __future__ import annotations

import logging
import sys
from typing import Any

from pipestats.aggregators.memory import poll
from pipestats.monitors.rates import RateMonitor
from pipestats.monitors.recorder import number
from pipestats.stats import text
from pipestats.stats.progress import Progress

logger = logging.getLogger("pipestats")

_RATES = ("tag", "elements_per_second", "rows_per_second", "bytes_per_second", "wait_fraction")


class LogMonitor(RateMonitor):
    """Logs rates, the wait share and the logged values at INFO, on the logger "pipestats".

    Each record has the figures as attributes too. Where logging isn't set up, the line goes to
    standard error.
    """

    def __init__(self, every_n_steps: int = 100, *, every_n_seconds: float | None = None) -> None:
        super().__init__(every_n_steps, every_n_seconds=every_n_seconds)

    def every_n_step_end(self, step: int, outputs: dict[str, Any]) -> bool:
        parts: list[str] = []
        fields: dict[str, Any] = {"mode": self._mode, "step": step}
        if rates := self._rates(step):
            parts.append(f"{text.amount(rates.steps_per_second)} steps/s")
            fields["steps_per_second"] = rates.steps_per_second
            if rates.tag:
                parts.append(f"{text.amount(rates.rows_per_second)} rows/s")
                if rates.bytes_per_second is not None:
                    parts.append(f"{text.size(rates.bytes_per_second)}/s")
                parts.append(f"wait {text.percent(rates.wait_fraction)}")
                fields |= {name: getattr(rates, name) for name in _RATES}
                if progress := Progress.of(poll(self._source(), [rates.tag])[rates.tag]):
                    parts.append(str(progress))
                    fields |= progress._asdict()
        # Arrays may hold the user's data.
        scalars = {str(name): number(value) for name, value in (outputs or {}).items()}
        fields["values"] = values = {name: n for name, n in scalars.items() if n is not None}
        parts += [f"{text.printable(name)}={scalar:.6g}" for name, scalar in values.items()]
        line = f"{self._mode} step {step}{': ' if parts else ''}{', '.join(parts)}"
        if not logger.hasHandlers():
            print(line, file=sys.stderr)
        elif logger.isEnabledFor(logging.INFO):
            record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, "%s", (line,), None)
            # `extra=` would raise where the program's record factory has set one of these names.
            vars(record).update(fields | vars(record))
            logger.handle(record)
        return False
