"""Learns that a thread, a pool's job or a task has ended with an exception, and changes nothing."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from pipestats import callers
from pipestats.process import after_fork

_POOL_JOB = "concurrent.futures.thread", "run"
_PLAIN = str, bytes, int, float, type(None)  # Keeping such a value alive changes nothing.

Reader = Callable[[], object]


class Fate:
    """One thread's, job's or task's. Each stream that it reads has one listener."""

    def __init__(self, owner: Any) -> None:
        self._owner, self.has_failed = weakref.ref(owner), False
        self._listeners: dict[object, Callable[[Exception], None]] = {}

    def is_over(self, threads: Container[threading.Thread]) -> bool:
        """`threads` are those that are running."""
        owner = self._owner()
        if isinstance(owner, threading.Thread):
            return owner not in threads
        return owner is None or owner.done()

    def listen(self, stream: object, listener: Callable[[Exception], None]) -> None:
        owner, is_first = self._owner(), not self._listeners
        self._listeners[stream] = listener
        if not is_first or owner is None:
            return
        if hasattr(owner, "get_loop"):  # A copy of the task's context would keep its values alive.
            owner.add_done_callback(self._future_done, context=contextvars.Context())
        elif not isinstance(owner, threading.Thread):
            owner.add_done_callback(self._future_done)
        # The thread's own hook is wrapped, since `threading.excepthook` is the program's to set.
        elif hook := vars(owner).get("_invoke_excepthook"):
            vars(owner)["_invoke_excepthook"] = functools.partial(self._thread_failed, hook)

    def _future_done(self, future: Any) -> None:
        # A task's `exception()` would silence asyncio's warning that nobody has retrieved it.
        self._tell(getattr(future, "_exception", None))

    def _thread_failed(self, hook: Callable[[Any], None], thread: Any) -> None:
        self._tell(sys.exc_info()[1])
        hook(thread)

    def _tell(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self.has_failed = True
            for listener in list(self._listeners.values()):
                with contextlib.suppress(Exception):  # At exit, no thread can be started.
                    listener(error)


_fates: weakref.WeakKeyDictionary[Any, Fate] = weakref.WeakKeyDictionary()
after_fork(_fates.clear)


def fate_here(task: Any) -> Fate:
    owner = task or _pool_job() or threading.current_thread()
    return _fates.get(owner) or _fates.setdefault(owner, Fate(owner))


def _pool_job() -> Any:
    """The future of the ThreadPoolExecutor's job that is running here."""
    for frame in callers.frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _POOL_JOB:
            variables = frame.f_locals
            future = getattr(variables.get("self"), "future", None)
            if type(variables) is dict:  # Before Python 3.13 it is a copy, which the frame keeps.
                variables.clear()
            if future:
                return future
    return None


def weakly(function: Any) -> Callable[[], Reader | None]:
    """Gives the function for as long as the program itself keeps all that it reads.

    A queue that we kept alive might go on filling, as one in a weak set of subscribers would.
    """
    try:
        if type(function) is MethodType:
            return weakref.WeakMethod(function)
        owner = getattr(function, "__self__", None)
        if owner is not None and not isinstance(owner, ModuleType):  # a built-in type's method
            reference, name = weakref.ref(owner), function.__name__
            return lambda: getattr(reference(), name, None)
        if type(function) is not FunctionType or function.__kwdefaults__:
            return weakref.ref(function)
        defaults = list(map(_reference, function.__defaults__ or ()))
        cells = [_reference(cell.cell_contents) for cell in function.__closure__ or ()]
        return functools.partial(_rebuilt, function.__code__, function.__globals__, defaults, cells)
    except (TypeError, ValueError, AttributeError):  # A list, for one, takes no weak reference.
        return lambda: None


def _reference(value: object) -> object:
    return value if isinstance(value, _PLAIN) else weakref.ref(value)


def _rebuilt(code: Any, names: dict[str, Any], *kept: list[Any]) -> Reader | None:
    found = [[one() if callable(one) else one for one in part] for part in kept]
    if any(callable(one) and one() is None for part in kept for one in part):
        return None
    return FunctionType(code, names, None, tuple(found[0]), tuple(map(CellType, found[1])))
