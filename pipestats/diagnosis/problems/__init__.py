"""Everything that is wrong, other than speed and stalls. Each kind has a file."""

from __future__ import annotations

from pipestats.diagnosis.problems import duplicates, errors, nonfinite, randomness
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot

__all__ = ["Problem", "problems"]

_KINDS = (errors, nonfinite, duplicates, randomness)  # The gravest comes first.


def problems(snapshot: Snapshot) -> tuple[Problem, ...]:
    return tuple(problem for kind in _KINDS for problem in kind.problems(snapshot))
