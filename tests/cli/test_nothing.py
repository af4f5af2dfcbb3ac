"""`pipestats run` says early, and only once, that nothing is measured."""

import subprocess
import sys

import pipestats as ps
from pipestats.aggregators.remote import RemoteSource
from pipestats.cli import nothing
from pipestats.disk import job
from tests.cli.conftest import write

SOON = "from pipestats.cli import main, nothing; nothing.SECONDS = 0.1; main(['run', 'job.py'])"


def test_it_is_said_while_the_program_runs_and_not_again(home):
    write(home / "job.py", "import threading; input(); print(threading.active_count())")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SOON], text=True, **pipes) as process:
        first = process.stderr.readline()
        threads, rest = process.communicate("\n")
    assert first.startswith("pipestats: nothing has been measured in 0.1 s.")
    assert (threads, "measured" in rest) == ("1\n", False)


def test_it_is_not_said_once_a_stage_has_recorded(agg, capsys):
    list(ps.watch(range(3), "numbers", aggregator=agg))
    nothing._say(agg._store.path)
    assert capsys.readouterr().err == ""


def test_it_is_not_said_where_an_engines_workers_may_be_recording(agg, capsys, monkeypatch):
    class Engine(RemoteSource):
        read = ps.Snapshot

    agg._store.address()  # It makes the directory, as `run` does.
    monkeypatch.setenv(job.NAME, job.BY_RUN + "1")
    Engine().attach(agg._store)
    nothing._say(agg._store.path)
    assert capsys.readouterr().err == ""
