"""`memory`: a worker's private memory keeps growing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot, text
from pipestats.stats.resources import Life, Resources

_LEAST_BYTES = 64 << 20  # Allocators and imports account for less.
_LEAST_SHARE = 0.25  # of the private memory that the worker had before
_LEAST_SECONDS, _LEAST_READINGS = 3, 5  # A shorter life may be all warm-up.
_PARTS = 6  # A life is cut into so many parts. The first is warm-up, and each other must grow
_STEADY = 1 / 3  # by this share of their mean.
_NEARLY_ALL = 0.95  # The rate of copying is taken until this share was copied.


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    for tag, stage in snapshot.items():
        lives = stage.section(Resources).lives
        copying = {life: found for life in lives if (found := _copied(life))}
        # One worker alone is no evidence: a page also becomes its own when the parent writes to it.
        if len({life.worker for life in copying}) > 1:
            cause = (
                "it copies what it shared with the main process. Usually that is a large list or "
                "dict of Python objects, which reading alone copies: hold them in a numpy or Arrow "
                "array."
            )
            yield _problem(tag, copying, cause)
        elif growing := {life: found for life in lives if (found := _allocated(life))}:
            cause = (
                "it has not levelled off. Look for a cache with no limit, or a list that gains "
                "something with each element."
            )
            yield _problem(tag, growing, cause)


def _problem(tag: str, growth: dict[Life, tuple[float, float]], cause: str) -> Problem:
    life = max(growth, key=growth.__getitem__)
    (size, seconds), count = growth[life], len({life.worker for life in growth})
    others = f", like {text.plural(count - 1, 'other worker')}" if count > 1 else ""
    message = (
        f"In {text.quoted(tag)}, {text.printable(life.worker)} gained {text.size(size)} of private "
        f"memory at {text.size(size / seconds)}/s{others}: {cause}"
    )
    return Problem("memory", message, tag, worker=life.worker, count=count, time=life.start)


def _allocated(life: Life) -> tuple[float, float] | None:
    """The bytes and seconds of steady growth after warm-up."""
    seconds = life.end - life.start
    if len(life.readings) < _LEAST_READINGS or seconds < _LEAST_SECONDS:
        return None
    # What the allocator holds free, or what a collection gives back later, is no growth.
    first = life.readings[0].free_bytes
    used = [one.allocated_bytes - max(one.free_bytes - first, 0) for one in life.readings]
    kept = np.minimum.accumulate(used[::-1])[::-1]
    moments = np.linspace(life.start, life.end, _PARTS + 1)[1:]
    gains = np.diff(np.interp(moments, [one.time for one in life.readings], kept))
    least = max(_LEAST_BYTES, _LEAST_SHARE * life.readings[0].private_bytes)
    # Readings may be sparser than the parts, and one jump between two of them is no trend.
    is_gradual = gains.sum() > 2 * np.diff(kept)[1:].max()
    if gains.sum() < least or gains.min() < _STEADY * gains.mean() or not is_gradual:
        return None
    return float(gains.sum()), float(moments[-1] - moments[0])


def _copied(life: Life) -> tuple[float, float] | None:
    """The bytes and seconds of copying. It counts if it has ended too, as all is copied by then."""
    shared = np.array([one.shared_bytes for one in life.readings])
    gained = life.readings[-1].private_bytes - life.readings[0].private_bytes
    copied = min(shared[0] - shared[-1], gained)
    # A full garbage collection copies the libraries' objects, in one step.
    if copied < _LEAST_BYTES or copied + np.diff(shared).min() < _LEAST_BYTES:
        return None
    done = int(np.argmax(shared[0] - shared >= _NEARLY_ALL * copied))
    return float(copied), life.readings[done].time - life.start
