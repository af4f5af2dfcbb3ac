"""`pipestats run`: a script or any command as without it, and then the report.

The script may set `OMP_NUM_THREADS` and the like on its first line. So nothing here imports numpy,
or the rest of pipestats, before the script has.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import mmap
import multiprocessing.util  # noqa: F401 (its exit hook leaves the job, and must run after ours)
import os
import shlex
import shutil
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from pipestats import __version__, process
from pipestats.adapters import following
from pipestats.adapters.block import stage_options
from pipestats.cli import files, live, nothing, script
from pipestats.cli.files import CommandError, Request, say
from pipestats.cli.supervisor import Ending, Supervisor, end_as
from pipestats.disk import directory, job
from pipestats.hooks import adapters
from pipestats.notices import disabled

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_HINTS: dict[int | None, str] = {
    errno.ENOEXEC: '; put "sh" before it, or give it a #! line',
    errno.EACCES: '; put "sh" before it, or make it executable',
}
_AFTER_KILL = (
    "import sys, time; sys.path[:0] = {path!r}; from pipestats.cli import summary as s; "
    "s.write_after(s.{request!r}, s.Ending(-9, False, time.time()))"
)


def main(arguments: Namespace) -> int:
    """The functions that lie under the script's frames are kept short.

    TensorFlow finds each frame's line for each operation, by reading the function from its start.
    """
    if isinstance(started := _start(arguments), int):
        return started
    with started[1]:
        started[0]()
    return 0


def _start(arguments: Namespace) -> int | tuple[Callable[[], None], AbstractContextManager[None]]:
    """An exit code, or else the script that this process is to run, and what to run it in."""
    argv = arguments.program[arguments.program[:1] == ["--"] :]
    if not argv:
        raise CommandError("run needs a script, a command, or -m and a module")
    is_command = not arguments.module and script.is_command(argv[0])
    program = None if is_command else script.prepare(argv, arguments.module)
    if is_command and os.path.isfile(argv[0]) and not shutil.which(argv[0]):
        argv[0] = os.path.join(os.curdir, argv[0]) if os.sep not in argv[0] else argv[0]
    save, html = files.outputs(_own(arguments.save), _own(arguments.html), sources=argv[:1])
    if disabled():
        say("PIPESTATS_DISABLE is set, so nothing is measured or written")
        return (program, contextlib.nullcontext()) if program else _alone(argv)
    options = stage_options(check=arguments.check, nan=arguments.nan, exact=arguments.exact)
    if _rank() and (launch := os.environ.get("TORCHELASTIC_RUN_ID")) and not job.path():
        # The ranks that one torchrun has started share a job, since a hang shows only beside them.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        os.environ[job.NAME] = f"{job.BY_RUN}{launch}-{os.getppid()}-{attempt}"
    # Ranks that each run this command in one job would otherwise each save all of it.
    own_rank = bool(job.path() and _rank())
    folder, variables = _open_job()
    variables |= following.variables(__version__, options)
    request = Request(folder, arguments.root, _rank(), own_rank, save, html)
    supervisor = Supervisor() if hasattr(os, "fork") else None
    is_reported = mmap.mmap(-1, 1)  # A forked child shares it.
    if program and (not supervisor or supervisor.fork()):
        process.become_main()
        os.environ.update(variables)
        job.extend_lineage()
        for adapter in adapters:
            adapter.install(options)
        is_reported[0] = True
        live.start(arguments.port, arguments.watchdog, folder, own_rank)
        return program, _report_at_exit(request, is_reported)
    if not program:
        with _undone_on_error(folder, supervisor):
            live.start(arguments.port, arguments.watchdog, folder, own_rank)
            with _starting(argv):
                if not supervisor:
                    return _finish(request, Ending(_call(argv, variables), False, time.time()))
                supervisor.spawn(argv, {**os.environ, **variables})
    assert supervisor
    job.note_launchers(folder, os.getpid(), supervisor.pid)
    code = _AFTER_KILL.format(path=list(map(os.path.abspath, sys.path)), request=request)
    with nothing.said_early(folder):
        ending = supervisor.wait(
            f"{job.NAME}= exec {shlex.join([sys.executable, '-c', code])}",
            lambda: directory.mark(folder, f"{directory.INTERRUPTED}{time.time()}"),
        )
    return _finish(request, ending, bool(is_reported[0]))


def _open_job() -> tuple[str, dict[str, str]]:
    """The store's directory, and the variables that lead the program's processes to it."""
    os.environ[job.NAME] = os.environ.get(job.NAME) or f"{job.BY_RUN}{os.urandom(12).hex()}"
    os.environ[job.FOLDER] = folder = job.path() or ""
    with contextlib.suppress(OSError):  # The program's first write reports it.
        job.join(folder, leaves=not hasattr(os, "fork"))
    paths = filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
    return folder, {"PYTHONPATH": os.pathsep.join(paths)}


def _finish(request: Request, ending: Ending, is_reported: bool = False) -> int:
    live.silence()
    try:
        if not is_reported:
            from pipestats.cli import summary

            summary.write_after(request, ending)
    except Exception as error:
        say(f"there is no report, since making it raised {error!r}")
    # What a killed program has left stays for `pipestats report PID`.
    if ending.code >= 0 or ending.code == -signal.SIGINT:
        job.leave(request.folder)
        if job.is_by_run() and not request.own_rank:  # A worker that is still ending won't do it.
            directory.mark(request.folder, directory.ENDED)
    return end_as(ending)


@contextlib.contextmanager
def _undone_on_error(folder: str, supervisor: Supervisor | None) -> Iterator[None]:
    try:
        yield
    except CommandError:
        job.leave(folder)
        if supervisor:
            supervisor.release()
        raise


@contextlib.contextmanager
def _starting(argv: list[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = _HINTS.get(error.errno, "")
        raise CommandError(f"can't run {argv[0]}: {error.strerror}{hint}") from None


def _alone(argv: list[str]) -> int:
    with _starting(argv):
        if hasattr(os, "fork"):
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself.
                signal.signal(number, signal.SIG_DFL)
            os.execvp(argv[0], argv)
        return _call(argv, {})


def _call(argv: list[str], variables: dict[str, str]) -> int:
    """Run a command on Windows, where the console gives it Ctrl-C."""
    import subprocess

    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(argv, env={**os.environ, **variables})


@contextlib.contextmanager
def _report_at_exit(request: Request, is_reported: mmap.mmap) -> Iterator[None]:
    """The script's own process knows most, such as a `reset()` and the stacks of its threads.

    Exit hooks run last to first: the script's, then the report, then the job's end.
    """
    pid, is_reported[0] = os.getpid(), False
    writers: list[Callable[[Request], None]] = []

    def report() -> None:
        for write in writers if os.getpid() == pid else ():
            write(request)
            is_reported[0] = True

    atexit.register(report)
    try:
        yield
    finally:
        # A class made in an exit hook would make Python forget that Ctrl-C ended the script.
        try:
            if os.getpid() == pid:  # A child that the script has forked may come this way too.
                with script.own_imports():
                    from pipestats.cli import summary

                    summary.prepare(sys.exc_info()[1])
                writers.append(summary.write)
        except Exception as error:  # The script may have left no descriptor, for one.
            if not hasattr(os, "fork"):  # Elsewhere the supervisor writes it.
                say(f"there is no report, since loading it raised {error!r}")


def _rank() -> str | None:
    """Under torchrun, srun or mpirun, each rank runs this command."""
    rank = process.launched_rank()
    return str(rank.number) if rank and rank.one_of_several else None


def _own(path: str | None) -> str | None:
    """Each rank's own file."""
    stem, suffix = os.path.splitext(path or "")
    return f"{stem}.{_rank()}{suffix}" if path and _rank() else path
