import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import pipestats as ps
from pipestats.cli import main

PIPESTATS = (sys.executable, "-m", "pipestats")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working directory, with a temporary one in which only this test's programs show."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def cli(home, capsys):
    """Runs a command in this process. Not for `run`, which takes the process over."""

    def call(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))


def execute(*command, stdin="", env=()):
    environment = {**os.environ, **dict(env)}
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=240, env=environment
    )


@pytest.fixture
def start(home):
    """Starts a program, and returns once it has printed a line."""
    started = []

    def run(source):
        write(home / "job.py", source)
        started.append(subprocess.Popen([sys.executable, "job.py"], stdout=subprocess.PIPE))
        assert started[-1].stdout.readline()
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def saved(home, clock):
    """Saves a run whose elements each take 1 ms to read, `decode` to decode and 4 ms to use."""

    def run(name, decode=0.015, rows=1, tags=("decode", "train"), eager=0.0):
        def source():
            clock.sleep(eager)
            yield from clock.paced(0.001, [b"1234"] * 20)

        agg = ps.InMemoryAggregator()
        stage = ps.stage(lambda x: clock.sleep(decode) or x, tags[0], aggregator=agg)
        for _ in ps.watch(map(stage, source()), tags[1], aggregator=agg, rows=lambda _: rows):
            clock.sleep(0.004)
        (home / name).write_text(agg.snapshot().to_json())
        return name

    return run
