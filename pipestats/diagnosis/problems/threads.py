"""`threads`: the workers' native thread pools crowd the cores."""

from __future__ import annotations

from collections.abc import Iterator

from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot, text
from pipestats.stats.resources import Life, Resources
from pipestats.stats.settings import Cores

_LEAST_SECONDS = 1  # A new pool spins for a moment, even if it gets no work.
_CROWDED = 1.5  # The workers' threads want this many times the cores that there are,
_NATIVE_SHARE = 1 / 3  # and the pools' threads make up this share of that.


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    cores = snapshot.program.section(Cores).count
    for tag, stage in snapshot.items():
        lives = [a for a in stage.section(Resources).lives if a.end - a.start >= _LEAST_SECONDS]
        for life in lives if cores else ():
            peers = [other for other in lives if _is_beside(other, life)]
            python, native = map(sum, zip(*map(_wanted, peers), strict=True))
            wanted = python + native
            if wanted > _CROWDED * max(cores, 1) and native > _NATIVE_SHARE * wanted:
                threads = sum(one.readings[-1].native_threads for one in peers)
                message = (
                    f"In {text.quoted(tag)}, {text.plural(len(peers), 'worker')} with "
                    f"{text.plural(threads, 'thread')} in native pools, such as those of BLAS, "
                    f"OpenMP or OpenCV, would keep {wanted:.1f} cores busy, where the program may "
                    f"use {cores:g}. Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1 before it "
                    "starts, or call cv2.setNumThreads(0) in each worker."
                )
                yield Problem("threads", message, tag, count=len(peers), time=life.start)
                break


def _is_beside(other: Life, life: Life) -> bool:
    """Whether it ran on the same host or rank, in the middle of that life."""
    same_place = other.worker.rpartition("/")[0] == life.worker.rpartition("/")[0]
    return same_place and other.start <= (life.start + life.end) / 2 <= other.end


def _wanted(life: Life) -> tuple[float, float]:
    """The cores that its Python threads and its native ones ran on or waited for, on average."""
    first, last, seconds = life.readings[0], life.readings[-1], life.end - life.start
    spent = last.python_seconds - first.python_seconds, last.native_seconds - first.native_seconds
    return max(spent[0], 0) / seconds, max(spent[1], 0) / seconds
