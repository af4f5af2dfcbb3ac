"""Everything that is wrong, other than speed and stalls. Each of `_KINDS` has a file."""

from __future__ import annotations

from pipestats.diagnosis.problems import (
    backlog,
    data,
    dropped,
    duplicates,
    errors,
    idle_workers,
    memory,
    nonfinite,
    randomness,
    slowdown,
    threads,
    uneven,
)
from pipestats.diagnosis.problems.problem import Problem
from pipestats.diagnosis.problems.suspects import with_suspect
from pipestats.stats import Snapshot

__all__ = ["Problem", "problems"]

# The gravest comes first.
_KINDS = (
    errors,
    uneven,
    nonfinite,
    duplicates,
    randomness,
    data,
    dropped,
    backlog,
    slowdown,
    memory,
    idle_workers,
    threads,
)


def problems(snapshot: Snapshot) -> tuple[Problem, ...]:
    found = [problem for kind in _KINDS for problem in kind.problems(snapshot)]
    return tuple(with_suspect(snapshot, found))
