"""How a job has ended. Python tells exit hooks nothing of `sys.exit`, so it may be unknown."""

from __future__ import annotations

import dis
import sys
import threading
import traceback
from types import FrameType

OUTCOMES = ("running", "succeeded", "failed", "unknown")


def of_block(error: BaseException | None) -> str:
    is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
    return "succeeded" if error is None or is_clean_exit else "failed"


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
