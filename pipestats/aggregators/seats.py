"""Per-thread state. A finished thread's seat goes to its successor, so the store stays small."""

from __future__ import annotations

import itertools
import os
import re
import sys
import threading
import weakref
from collections import deque
from typing import Any

_SPARE_SEATS = 32  # kept for threads of their own role before any thread may take them
_MOST_SITES = 10_000


class Site:
    """A stage as called from one place on one thread. It holds nothing of any store."""

    __slots__ = (
        "__weakref__",
        "callees",
        "in_loop",
        "index",
        "kind",
        "lasting",
        "sampling",
        "tag",
        "twin",
    )

    def __init__(self, tag: str | None, kind: str = "", lasting: bool = True) -> None:
        self.tag = tag
        self.kind = kind
        self.lasting = lasting  # whether later calls will come with this same object
        self.in_loop = False  # whether its latest call was made under a running event loop
        self.index = 0  # a function stage's next position
        self.callees: weakref.WeakSet[Site] = weakref.WeakSet()
        self.sampling = False
        self.twin: Site | None = None

    def restart_callees(self) -> None:
        """A new pass begins, also for the functions that it calls, and those that they call."""
        found = list(self.callees)
        for site in found:
            site.index = 0
            found += [callee for callee in site.callees if callee not in found]

    def sampled(self) -> Site:
        """What stands for the site while a call samples CPU time, so that nested ones do too."""
        if self.twin is None:
            twin = Site(self.tag, self.kind, self.lasting)
            twin.callees, twin.sampling, self.twin = self.callees, True, twin
            return twin
        return self.twin


class Seat:
    """What the stages on one thread share."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.id = f"{role}#{next(_numbers.setdefault(role, itertools.count()))}"
        self.root = Site(None)
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        # Not a set, which another thread couldn't read while this one adds to it.
        self._lanes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.generation = 0
        self.occupy()

    def occupy(self) -> None:
        self.site = self.root  # the innermost open stage
        self.billed = 0.0  # running totals, so that a call can tell what ran inside it
        self.idle = 0.0
        # At the latest sample: the clock, the CPU clock, and the time waited for a core.
        self.mark: tuple[float, float, float | None] = (0.0, 0.0, None)
        self.starting = False  # inside the outermost stage's first element
        self.abandoned = False
        self.item: Any = None  # the open call into a map-style dataset
        self.spans: list[Any] = []
        self.finished: deque[Any] | None = None  # outermost calls' probes, while a Run asks
        self._sites: dict[tuple[str, str, str | None], Site] = {}
        self.generation += 1
        thread = threading.current_thread()
        main = thread is threading.main_thread()
        self.consumer: str | None = _process_consumer if main else None
        process = process_name()
        self.worker = process if main else f"{process}/{thread.name}".removeprefix("main/")
        self.thread = threading.get_native_id()
        for handle in list(self.handles):
            handle.quick.clear()

    def abandon(self, abandoned: bool) -> None:
        """While nobody waits for the thread, its calls are no stalls. A finalizer may say so."""
        self.abandoned = abandoned
        for lane in self._live_lanes():
            lane.abandoned[0] = abandoned

    def skip(self, start: float, end: float) -> None:
        """The thread was between epochs, or in an eval: its stages' consumer took no step."""
        for lane in self._live_lanes():
            if not lane.nested:
                lane.skip(start, end)

    def add_lane(self, lane: object) -> None:
        self._lanes[id(lane)] = lane

    def _live_lanes(self) -> list[Any]:
        return [lane for reference in self._lanes.valuerefs() if (lane := reference())]

    def site_without_lane(self, tag: str, kind: str, caller: str | None) -> Site:
        """For a stage that records only into a user's own aggregator."""
        if len(self._sites) > _MOST_SITES:
            self._sites.clear()
        key = tag, kind, caller
        return self._sites.get(key) or self._sites.setdefault(key, Site(tag, kind, lasting=False))


class _Lease:
    """Lives in the thread's local storage, and frees the seat when the thread ends."""

    def __init__(self, seat: Seat) -> None:
        self.seat, self.free = seat, _free

    def __del__(self) -> None:
        self.free.append(self.seat)


local = threading.local()
_free: list[Seat] = []
_numbers: dict[str, itertools.count[int]] = {}
_process_consumer: str | None = None
_forked = False


def role_of(name: str) -> str:
    """A name without the numbers that tell one pool's members apart."""
    return re.sub(r"\d+", "", name)[:100]


def current_seat() -> Seat:
    try:
        seat: Seat = local.seat
    except AttributeError:
        seat = _take_seat()
        local.lease, local.seat = _Lease(seat), seat
    return seat


def _take_seat() -> Seat:
    thread = threading.current_thread()
    role = "main" if thread is threading.main_thread() else role_of(thread.name)
    spare = list(_free)
    fitting = [seat for seat in spare if seat.role == role]
    for seat in fitting or (spare if len(spare) > _SPARE_SEATS and role != "main" else ()):
        try:
            _free.remove(seat)
        except ValueError:  # another thread was quicker
            continue
        seat.occupy()
        return seat
    return Seat(role)


def is_bootstrapping() -> bool:
    """Whether this is a spawned worker that is still importing and unpickling."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def is_main_process() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return not (_forked or is_bootstrapping() or (process and process.parent_process()))


def loader_worker() -> int | None:
    """This process's number among a DataLoader's workers."""
    data = sys.modules.get("torch.utils.data")
    info = getattr(data, "get_worker_info", lambda: None)()
    return None if info is None else int(info.id)


def process_name() -> str:
    if (number := loader_worker()) is not None:
        return f"worker {number}"
    if is_main_process():
        return "main"
    process = sys.modules.get("multiprocessing.process")
    name: str = process.current_process().name if process else "MainProcess"
    return f"process {os.getpid()}" if name == "MainProcess" else name


def open_stage() -> str | None:
    """The stage that a process started now would work for."""
    site = getattr(getattr(local, "seat", None), "site", None)
    return site and ((site.kind != "span" and site.tag) or local.seat.consumer)


def work_for(consumer: str | None) -> None:
    global _process_consumer
    _process_consumer = consumer


def _after_fork() -> None:
    global _forked, _free
    work_for(open_stage())
    vars(local).clear()
    _forked, _free = True, []
    _numbers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
