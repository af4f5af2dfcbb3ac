"""Waits for the program, so that a report can follow whatever ends it.

The report has to be written before the pid that the scheduler knows has gone, since a container
or a batch job ends with that process. So that process stays, passes signals on, and ends as the
program did.

The program stays in the same process group, so the terminal treats it as before. A signal to the
whole group, such as Ctrl-C, must then not be passed on. Nothing in a signal tells whom else it went
to, so a *sentinel* waits in the group: if the signal has hit it too, the program has had it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

_SETTLE_SECONDS = 0.05  # A scheduler that signals each process in turn has done so by then.

# A line dismisses it. The end of its input means that the supervisor was killed, which was meant
# for the program. Its arguments hold no name, so that `pkill -f` doesn't pick it.
_SENTINEL = 'ulimit -c 0; read line || { kill -9 "$PROGRAM" 2>/dev/null; cd /; eval "$THEN"; }'


class Ending(NamedTuple):
    code: int  # It is minus the signal's number, if one ended the program.
    was_asked: bool  # A signal asked it to stop.
    time: float

    @property
    def is_sudden(self) -> bool:
        """Whether the program was killed or crashed natively, perhaps by what a stage did."""
        names = "SIGKILL", "SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE"
        return -self.code in [getattr(signal, name, None) for name in names]


class Supervisor:
    """It holds back every signal from when it is made, also in the threads that start later."""

    def __init__(self) -> None:
        self._signals = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        self._stops = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        # While SIGCHLD is ignored, the system discards the program's exit code.
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.pid = 0

    def fork(self) -> bool:
        """Returns whether this is the child, which goes on as the program."""
        self.pid = os.fork()
        if not self.pid:
            self.release()
        return not self.pid

    def spawn(self, argv: list[str], environment: dict[str, str]) -> None:
        defaults = signal.SIGPIPE, signal.SIGXFSZ  # Python ignores these for itself.
        self.pid = os.posix_spawnp(
            argv[0], argv, environment, setsigmask=self._mask, setsigdef=defaults
        )

    def release(self) -> None:
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait(self, if_killed: str, on_interrupt: Callable[[], object]) -> Ending:
        """`if_killed` is a shell command, which runs if this process is killed meanwhile."""
        with open(os.devnull, "r+b") as nothing:  # A pipe must close when the program closes it.
            for number in {0, 1} - {nothing.fileno()}:
                os.dup2(nothing.fileno(), number)
        # The sentinel can't tell of these, and a second one does no harm.
        harmless = {signal.SIGCHLD, signal.SIGCONT, signal.SIGWINCH, signal.SIGURG}
        sentinel, was_asked = self._sentinel(if_killed), False
        stop, is_stopped = None, False
        to_group: set[int] = set()
        while True:
            number, sender = self._next_signal()
            if number == signal.SIGINT:
                on_interrupt()
            if number in self._stops:  # One without a sender is the terminal's, to the group.
                to_group |= set() if sender else {number}
            elif number not in harmless:
                earlier, sentinel = sentinel, self._sentinel(if_killed)
                time.sleep(_SETTLE_SECONDS)
                to_group |= {earlier()} & {number, *signal.sigpending()}
            if number != signal.SIGCHLD and not (number in to_group and self._is_in_group()):
                # What the program sends to its parent is meant for the one that started us.
                target = os.getppid() if sender == self.pid else self.pid
                with contextlib.suppress(OSError):
                    os.kill(target, number) if target else None
            to_group.discard(number)
            was_asked |= number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
            stop = number if number in self._stops else None if number == signal.SIGCONT else stop
            while (change := os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                is_stopped = os.WIFSTOPPED(change[1])
                if not (is_stopped or os.WIFCONTINUED(change[1])):
                    sentinel()
                    return Ending(os.waitstatus_to_exitcode(change[1]), was_asked, time.time())
            if stop and is_stopped:  # The shell waits for this process to stop.
                _take(stop)
                stop = None

    def _next_signal(self) -> tuple[int, int]:
        """Its number, and the sender's pid where the system tells."""
        if sys.platform == "darwin":
            return signal.sigwait(self._signals), 0
        received = signal.sigwaitinfo(self._signals)
        return received.si_signo, received.si_pid

    def _is_in_group(self) -> bool:
        with contextlib.suppress(OSError):
            return os.getpgid(self.pid) == os.getpgrp()
        return True

    def _sentinel(self, if_killed: str) -> Callable[[], int]:
        """Start one. The result dismisses it, and gives the signal that had hit it, or 0."""
        read, write = os.pipe()
        try:
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _SENTINEL],
                {**os.environ, "PROGRAM": str(self.pid), "THEN": if_killed},
                file_actions=[(os.POSIX_SPAWN_DUP2, read, 0)],
                # A child that is stopped before its exec would keep this call from returning.
                setsigmask=self._stops,
                setsigdef=self._signals,
            )
        except OSError:
            os.close(write)
            return lambda: 0
        finally:
            os.close(read)

        def dismiss() -> int:
            with contextlib.suppress(OSError), open(write, "wb", buffering=0) as pipe:
                pipe.write(b"\n")
            if signal.SIGPIPE in signal.sigpending():  # It comes of writing to a dead sentinel.
                signal.sigwait({signal.SIGPIPE})
            status = os.waitpid(pid, os.WUNTRACED)[1]
            if os.WIFSTOPPED(status):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                return os.WSTOPSIG(status)
            return -os.waitstatus_to_exitcode(status)

        return dismiss


def end_as(ending: Ending) -> int:
    """Die of the program's signal, or return its exit code."""
    if ending.code >= 0 or sys.platform == "win32":
        return ending.code
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the program's core dump.
    _take(-ending.code)
    return 128 - ending.code  # A container's first process can't be killed from inside.


def _take(number: int) -> None:
    """Let a signal have its default effect on this process."""
    with contextlib.suppress(OSError):  # SIGKILL has no other.
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})
