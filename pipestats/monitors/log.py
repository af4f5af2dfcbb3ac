"""LogMonitor: one line of progress every N steps."""

from __future__ import annotations

import logging
import sys
from typing import Any

from pipestats.monitors.rates import RateMonitor
from pipestats.monitors.recorder import number
from pipestats.stats import text

logger = logging.getLogger("pipestats")


class LogMonitor(RateMonitor):
    """Logs rates, the wait share and the logged values at INFO, on the logger "pipestats".

    Where logging isn't set up, the line goes to standard error.
    """

    def __init__(self, every_n_steps: int = 100) -> None:
        super().__init__(every_n_steps)

    def every_n_step_end(self, step: int, outputs: dict[str, Any]) -> bool:
        parts = []
        if rates := self._rates(step):
            parts.append(f"{text.amount(rates.steps_per_second)} steps/s")
            if rates.tag:
                parts.append(f"{text.amount(rates.rows_per_second)} rows/s")
                if rates.bytes_per_second is not None:
                    parts.append(f"{text.size(rates.bytes_per_second)}/s")
                parts.append(f"wait {text.percent(rates.wait_fraction)}")
        for name, value in (outputs or {}).items():
            if (scalar := number(value)) is not None:  # Arrays may hold the user's data.
                parts.append(f"{text.printable(str(name))}={scalar:.6g}")
        line = f"{self._mode} step {step}{': ' if parts else ''}{', '.join(parts)}"
        if logger.hasHandlers():
            logger.info("%s", line)
        else:
            print(line, file=sys.stderr)
        return False
