"""Pure functions from a Snapshot to a Report: why it is slow, where it is stuck, what was bad."""

from pipestats.diagnosis.diagnose import diagnose
from pipestats.diagnosis.problems import Problem
from pipestats.diagnosis.report import Report
from pipestats.diagnosis.stalls import Stall

__all__ = ["Problem", "Report", "Stall", "diagnose"]
