"""Periodic sending from a thread, so that no sink can hold up the pipeline."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.util import Finalize

from pipestats import process
from pipestats.exporters.outcome import being_handled, of_block, of_close, of_program, script_frame
from pipestats.notices import disabled, warn
from pipestats.stats.text import printable

logger = logging.getLogger("pipestats")

_publishers: dict[str, Publisher] = {}  # the open ones, by destination


class Publisher(AbstractContextManager["Publisher"]):
    """What `push`, `write_textfile` and `export` return. It is a context manager."""

    def __init__(
        self,
        send: Callable[[str], None],
        destination: str,
        action: str,
        every_seconds: float,
        timeout_seconds: float,
        at_once: bool = True,
    ) -> None:
        """`send("running")` is called now and periodically, and then with the job's outcome."""
        self._send, self._destination = send, destination
        self._action, self._timeout = printable(action), timeout_seconds
        self._closing = threading.Event()
        self._delivered = self._warned = False
        self._outcome: str | None = None
        self._handling = being_handled()
        self._finish: Callable[[], object] | None = None
        # A worker that imports the main module again must leave its parent's group or file alone.
        if disabled() or process.is_bootstrapping():
            return
        if previous := _publishers.get(destination):
            previous.close()
        _publishers[destination], self._script = self, script_frame()
        # One thread sends everything, so that old totals never overtake newer ones.
        self._thread = threading.Thread(
            target=self._run, args=(every_seconds, at_once), name="pipestats publisher", daemon=True
        )
        self._thread.start()
        # It runs once and in this process only: at exit, after the workers have been joined
        # and before the store is removed.
        self._finish = Finalize(None, self._wait, exitpriority=-50)

    def close(self) -> bool:
        """Send the final totals, waiting no longer than the timeout. True if they arrived."""
        return self._end(of_close(self._handling))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(of_block(error))

    def _end(self, outcome: str | None) -> bool:
        self._outcome = self._outcome or outcome
        if self._finish:
            self._finish()
        return self._delivered

    def _run(self, every_seconds: float, at_once: bool) -> None:
        if at_once and not self._closing.is_set():
            self._publish("running")
        while not self._closing.wait(min(every_seconds, threading.TIMEOUT_MAX)):
            self._publish("running")
        self._delivered = self._publish(self._outcome or "running")

    def _publish(self, outcome: str) -> bool:
        try:
            self._send(outcome)
        except (Exception, SystemExit) as error:
            self._failed(f"{type(error).__name__}: {error}")
            return False
        return True

    def _wait(self) -> None:
        self._outcome = self._outcome or of_program(self._script)
        self._script = None  # It would keep the program's globals from being finalized.
        _publishers.pop(self._destination, None)
        self._closing.set()
        # A socket's own timeout is for each operation, so it doesn't bound a trickling answer.
        self._thread.join(self._timeout)
        if self._thread.is_alive():
            self._failed(f"not done after {self._timeout:g} s")

    def _failed(self, cause: str) -> None:
        message = f"pipestats can't {self._action} ({printable(cause)})."
        logger.debug("%s", message)
        if not self._warned:
            self._warned = True
            warn(f"{message} Counting goes on, and any later try that succeeds has all the totals.")
