"""How a job has ended. Python tells exit hooks nothing of `sys.exit`, so it may be unknown."""

from __future__ import annotations

import dis
import inspect
import sys
import threading
import traceback
from types import FrameType

from pipestats import callers
from pipestats.notices import has_interrupted
from pipestats.wrap.errors import identity_of

OUTCOMES = ("running", "succeeded", "failed", "unknown")


def of_block(error: BaseException | None) -> str:
    is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
    return "succeeded" if error is None or is_clean_exit else "failed"


def being_handled() -> object:
    """What tells the exception that is being handled from any other. None if there is none."""
    error = sys.exc_info()[1]
    return None if error is None else identity_of(error)


def of_close(earlier: object) -> str | None:
    """For a call of `close()`. None leaves the outcome to `of_program`.

    `earlier` is what `being_handled` gave as the job began. That exception is not the job's.
    """
    main = threading.main_thread()
    if threading.current_thread() is main and not main.is_alive():  # It is in an exit hook.
        return None
    if _in_signal_handler():
        return "unknown"  # A signal may cut a job short, or be a service's usual end.
    return of_block(None if being_handled() == earlier else sys.exc_info()[1])


def _in_signal_handler() -> bool:
    for frame in callers.frames():
        # Before Python 3.13, a frame keeps what `f_locals` has shown, so few frames are asked.
        could_be = frame.f_code.co_argcount >= 2 or frame.f_code.co_flags & inspect.CO_VARARGS
        if could_be and frame.f_back and has_interrupted(frame, frame.f_back):
            return True
        if (callers.module_of(frame), frame.f_code.co_name) == ("asyncio.events", "_run"):
            handle = callers.arguments_of(frame)[0]  # An event loop calls its handlers later.
            handlers = getattr(getattr(handle, "_loop", None), "_signal_handlers", {})
            return any(one is handle for one in handlers.values())
    return False


def script_frame() -> FrameType | None:
    """The frame that runs the main module, if it is still running."""
    names = getattr(sys.modules.get("__main__"), "__dict__", None)
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
    found = (a for a in reversed(frames) if a.f_globals is names and a.f_code.co_name == "<module>")
    return next(found, None)


def of_program(script: FrameType | None) -> str:
    """For an exit hook. `script` is what `script_frame` gave while the program ran."""
    # A worker of multiprocessing may get here while its exception is still on its way up.
    if error := sys.exc_info()[1]:
        return of_block(error)
    # A frame that has ended still shows its last instruction.
    if script and dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN_"):
        return "succeeded"
    uncaught = traceback.walk_tb(getattr(sys, "last_traceback", None))
    return "failed" if any(frame is script for frame, _ in uncaught) else "unknown"
