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

Reader = Callable[[], object]
Listener = Callable[[Exception], None]


class Fate:
    """One thread's, job's or task's. Each stream that it reads has one listener."""

    def __init__(self, owner: Any) -> None:
        self._owner, self.has_failed = weakref.ref(owner), False
        self._is_hooked = False
        # A thread may outlive many aggregators, and must not keep their files open.
        self._listeners: weakref.WeakKeyDictionary[object, Listener] = weakref.WeakKeyDictionary()

    def is_over(self, threads: Container[threading.Thread]) -> bool:
        """`threads` are those that are running."""
        owner: Any = self._owner()
        return owner.done() if _is_future(owner) else owner not in threads

    def listen(self, stream: object, listener: Listener) -> None:
        self._listeners[stream] = listener
        if self._is_hooked or (owner := self._owner()) is None:
            return
        self._is_hooked = True
        # A copy of a task's context would keep its values alive.
        if _is_future(owner) and hasattr(owner, "get_loop"):
            owner.add_done_callback(self._future_done, context=contextvars.Context())
        elif _is_future(owner):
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


def _is_future(owner: Any) -> bool:
    """A thread can't be told by its class, since gevent replaces that."""
    return hasattr(owner, "add_done_callback") and not hasattr(owner, "daemon")


_fates: weakref.WeakKeyDictionary[Any, Fate] = weakref.WeakKeyDictionary()
after_fork(_fates.clear)


def fate_here(task: Any) -> Fate:
    owner = task or _pool_job() or threading.current_thread()
    return _fates.get(owner) or _fates.setdefault(owner, Fate(owner))


def _pool_job() -> Any:
    """The future of the ThreadPoolExecutor's job that is running here."""
    for frame in callers.frames():
        is_job = (callers.module_of(frame), frame.f_code.co_name) == _POOL_JOB
        if is_job and (future := getattr(callers.arguments_of(frame)[0], "future", None)):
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
        is_plain = type(function) is FunctionType
        if not is_plain or function.__defaults__ or function.__kwdefaults__:
            return weakref.ref(function)
        if not function.__closure__:
            return lambda: function
        # Any other variable may be given a new value, which a copy of the function would miss.
        if function.__code__.co_freevars != ("self",):
            return weakref.ref(function)
        reference = weakref.ref(function.__closure__[0].cell_contents)
        return functools.partial(_with_self, function.__code__, function.__globals__, reference)
    except (TypeError, ValueError, AttributeError):  # Not every object takes a weak reference.
        return lambda: None


def _with_self(code: Any, names: dict[str, Any], reference: Callable[[], Any]) -> Reader | None:
    owner = reference()
    return None if owner is None else FunctionType(code, names, closure=(CellType(owner),))
