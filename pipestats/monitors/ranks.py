"""How the ranks of a torch.distributed job agree to stop at the same step.

The decision is one key in the job's key-value store, the *gate*. It holds the furthest position
that any rank has gone on from. A rank that wants to stop closes it, and every rank then stops at
its first position beyond. That needs no waiting, so it can't hang, however uneven the ranks are.

While the ranks keep step, they *vote* first, with a small all-reduce on a CPU group of their own.
Then nobody has gone on before the gate is closed, and in most steps nobody has to ask the store.
Both are needed: the gate alone would often train one more step after a NaN loss, and the vote alone
would fail where the ranks take different numbers of steps.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import sys
from typing import Any

from pipestats.notices import warn
from pipestats.process import launched_rank, process_group

STEP, EPOCH, LEAVE = range(3)

# The missing rank may be waiting for this one, in a collective of the job's own.
_PATIENCE = datetime.timedelta(seconds=10)
_EPOCH = 2**40  # a position is epochs * _EPOCH + steps, so uneven epochs still end alike
_LOOP_END, _LEFT = -1, -2
# Before 2.4, torch's `compare_set` makes its result without holding the GIL. Up to Python 3.11 that
# is safe for a value too long for Python's own allocator. On later Pythons it always crashes.
_GATE_BYTES = 512
_CRASHING_TORCH = ("2.2.", "2.3.") if sys.version_info >= (3, 12) else ()

_runs = itertools.count()


def distributed() -> Any:
    """torch.distributed, if this process is one of several ranks."""
    dist = process_group()
    return dist if dist and dist.get_world_size() > 1 else None


def rank() -> int:
    if dist := distributed():
        return int(dist.get_rank())
    return given.number if (given := launched_rank()) else 0


class Agreement:
    """One Run's side of the protocol. It never touches the job's own groups."""

    def __init__(self) -> None:
        self._gate: _Gate | None = None  # from the end of the first training step
        self._vote: _Vote | None = None
        self._position = 0
        self._failed = False

    def needed(self) -> bool:
        return not self._failed and (self._gate is not None or distributed() is not None)

    def agree(self, occasion: int, reason: str | None) -> str | None:
        """Takes this rank's reason to stop, if any. Returns the job's, once it is time to stop."""
        if self._gate is None and occasion != STEP:
            return reason  # a Run that doesn't train may well be on this rank alone
        if self._gate is None and sys.modules["torch"].__version__.startswith(_CRASHING_TORCH):
            self._failed = True
            warn("pipestats: ranks don't stop together, since on this Python that takes torch 2.4.")
            return reason
        try:
            reason = self._decide(self._gate or self._meet(), occasion, reason)
        except (RuntimeError, AttributeError) as error:  # torch's way to its store is private.
            self._failed = True
            if occasion != LEAVE:  # by then the rank that serves the store may have finished
                warn(
                    "pipestats: ranks no longer stop together, because the job's store failed "
                    f"({type(error).__name__})."
                )
        if reason is not None or occasion == LEAVE:
            self._vote = None  # frees the group's threads and sockets
        return reason

    def _decide(self, gate: _Gate, occasion: int, reason: str | None) -> str | None:
        before = self._position
        self._position = before + 1 if occasion == STEP else (before // _EPOCH + 1) * _EPOCH
        if reason is not None:
            gate.close(before, f"rank {self._rank}: {reason}")
        position = _LEFT if occasion == LEAVE else self._position
        if self._vote and self._vote.all_go_on(position, gate.reason is not None):
            return None
        return gate.look() if occasion == LEAVE else gate.go_on(position)

    def loop_ended(self) -> None:
        if self._vote:
            self._vote.loop_ended()

    def _meet(self) -> _Gate:
        dist = distributed()
        self._rank = dist.get_rank()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        shared = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(f"pipestats/{attempt}/{next(_runs)}", shared)
        self._gate, size = _Gate(store), dist.get_world_size()
        store.add("present", 1)
        try:
            self._vote = _Vote(dist.ProcessGroupGloo(store, self._rank, size, _PATIENCE))
        except (RuntimeError, AttributeError):  # torch may be built without gloo
            if (present := store.add("present", 0)) < size:
                warn(
                    f"pipestats: only {present} of {size} ranks have ended a Run's first step. A "
                    "rank without a Run can't hear of a stop; pass sync_ranks=False if that is "
                    "meant."
                )
        return self._gate


class _Gate:
    """The key's value is a position and, once the gate is closed, the reason."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._value = ""  # which is what `compare_set` expects of a missing key
        self._position = 0
        self.reason: str | None = None

    def _propose(self, value: str) -> None:
        """Set it, unless another rank has changed it. Either way, learn what it holds."""
        padded = value.zfill(_GATE_BYTES)
        self._value = self._store.compare_set("gate", self._value, padded).decode()
        position, closed, reason = self._value.partition(" ")
        self._position, self.reason = int(position), reason if closed else None

    def close(self, passed: int, reason: str) -> None:
        text = reason.encode(errors="replace").decode()
        while self.reason is None:
            self._propose(f"{max(self._position, passed)} {text}")

    def go_on(self, position: int) -> str | None:
        """Move the gate up to `position`. Returns the reason to stop, if it closed before that."""
        while self.reason is None and self._position < position:
            self._propose(str(position))
        return self.reason if position > self._position else None

    def look(self) -> str | None:
        if self.reason is None:
            self._propose(str(self._position))
        return self.reason


class _Vote:
    """It ends for good when a rank is late, gone or at another position: the gate is enough."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._pending: tuple[Any, Any] | None = None

    def all_go_on(self, position: int, stop: bool) -> bool:
        """Whether all ranks are known to be at this position, with no wish to stop."""
        pending, self._pending = self._pending, None
        try:
            if self._group and (pending is None or self._in_step(*pending)):
                work, ballot = self._cast(position, stop)
                if self._in_step(work, ballot):
                    return not ballot[2].item()
        except RuntimeError:
            pass
        self._group = None
        return False

    def loop_ended(self) -> None:
        """Tells longer loops not to wait. Doesn't wait either: DDP's join needs this rank."""
        if self._group and not self._pending:
            with contextlib.suppress(RuntimeError):
                self._pending = self._cast(_LOOP_END, False)

    def _cast(self, position: int, stop: bool) -> tuple[Any, Any]:
        torch = sys.modules["torch"]
        ballot = torch.tensor([position, -position, int(stop)], device="cpu")
        options = torch.distributed.AllreduceOptions()
        options.reduceOp = torch.distributed.ReduceOp.MAX
        return self._group.allreduce([ballot], options), ballot

    @staticmethod
    def _in_step(work: Any, ballot: Any) -> bool:
        work.wait()
        highest, lowest, _ = ballot.tolist()
        return bool(highest == -lowest)
