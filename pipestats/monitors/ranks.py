"""How the ranks of a torch.distributed job agree to stop at the same step."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import sys
from typing import Any

from pipestats.notices import warn

STEP, LOOP_END, EPOCH, LEAVE = range(1, 5)
_MEETING = datetime.timedelta(seconds=30)

_runs = itertools.count()


def _distributed() -> Any:
    """torch.distributed, if this process is one of several ranks."""
    dist = sys.modules.get("torch.distributed")
    ready = dist and getattr(dist, "is_initialized", bool)() and dist.get_world_size() > 1
    return dist if ready else None


def rank() -> int:
    if dist := _distributed():
        return int(dist.get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() else 0


class Agreement:
    """One small all-reduce per training step, on a CPU group of its own.

    It never touches the job's own groups. Where the ranks turn out not to keep step, it steps
    aside with a warning rather than hang them.
    """

    def __init__(self) -> None:
        self._group: Any = None
        self._pending: Any = None
        self._active: bool | None = None  # unknown until the first step has ended

    def needed(self) -> bool:
        return self._active is not False and (self._active or _distributed() is not None)

    def agree(self, occasion: int, reason: str | None) -> str | None:
        """Tell the others our reason to stop, if any. Returns the lowest rank's."""
        try:
            if self._active is None and (occasion != STEP or not self._meet()):
                return reason
            if self._pending and not self._in_step(*self._pending):
                return reason
            self._pending = None
            if reason is not None:
                self._store.set(f"reason {self._rank}", reason.encode(errors="replace"))
            work, vote = self._vote(occasion, reason is not None)
            in_step = self._in_step(work, vote)
            if not int(vote[2]) or not in_step:
                return reason
            first = self._size - int(vote[2])
            return f"rank {first}: {self._store.get(f'reason {first}').decode()}"
        except RuntimeError as error:
            self._step_aside(f"their connection failed ({type(error).__name__})")
            return reason

    def loop_ended(self) -> None:
        """Doesn't wait: with uneven inputs, the others may need this rank elsewhere."""
        if self._active and not self._pending:
            with contextlib.suppress(RuntimeError):
                self._pending = self._vote(LOOP_END, False)

    def _meet(self) -> bool:
        dist = _distributed()
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        shared = dist.distributed_c10d._get_default_store()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = self._store = dist.PrefixStore(f"pipestats/{attempt}/{next(_runs)}", shared)
        if store.add("present", 1) == self._size:
            store.compare_set("all", "", "yes")
        with contextlib.suppress(RuntimeError):
            store.wait(["all"], _MEETING)
        if store.compare_set("all", "", "no") != b"yes":
            self._step_aside("not every rank has a Run (pass sync_ranks=False if that is meant)")
            return False
        self._group = dist.ProcessGroupGloo(store, self._rank, self._size)
        self._active = True
        return True

    def _vote(self, occasion: int, stop: bool) -> tuple[Any, Any]:
        torch = sys.modules["torch"]
        vote = torch.tensor([occasion, -occasion, stop * (self._size - self._rank)], device="cpu")
        options = torch.distributed.AllreduceOptions()
        options.reduceOp = torch.distributed.ReduceOp.MAX
        return self._group.allreduce([vote], options), vote

    def _in_step(self, work: Any, vote: Any) -> bool:
        work.wait()
        if int(vote[0]) != -int(vote[1]):
            self._step_aside("they take different numbers of steps")
        return bool(self._active)

    def _step_aside(self, cause: str) -> None:
        self._active = False
        warn(f"pipestats: ranks no longer stop together, because {cause}.")
