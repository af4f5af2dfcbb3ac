import gc
import importlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import pipestats as ps

# Every module that reads the clock must be loaded before a test replaces it.
importlib.import_module("pipestats.adapters.tables")
importlib.import_module("pipestats.monitors")
importlib.import_module("pipestats.wrap.lines.timer")


def pytest_configure():
    # Without bytecode, each of the hundreds of programs that the tests start compiles the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # OpenBLAS's threads spin as numpy is imported, which would double the cost of that import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Under nohup those programs would inherit an ignored SIGHUP. They don't inherit a handler.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(hookwrapper=True)
def pytest_collection():
    """Otherwise each full garbage collection would walk all that torch and pandas have imported."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


class Clock:
    """Time that passes only when a test says so."""

    def __init__(self):
        self.time = 1000.0
        self.cpu = self.starved = 1.0

    def __call__(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def starve(self, seconds):
        self.time += seconds
        self.starved += seconds

    def burn(self, seconds):
        self.time += seconds
        self.cpu += seconds

    def paced(self, seconds, items):
        """The items, each after a sleep."""
        for item in items:
            self.sleep(seconds)
            yield item


def use_clock(monkeypatch, fake):
    for name, module in list(sys.modules.items()):
        if name.startswith("pipestats.") and getattr(module, "now", None) is time.perf_counter:
            monkeypatch.setattr(module, "now", fake)
    for module in ("call", "lines.trace", "lines.timer"):
        monkeypatch.setattr(f"pipestats.wrap.{module}.cpu_now", lambda: fake.cpu)
    for module in ("call", "lines.trace"):
        monkeypatch.setattr(f"pipestats.wrap.{module}.starved_seconds", lambda: fake.starved)
    monkeypatch.setattr("pipestats.wrap.call.process_cpu_now", lambda: fake.cpu)
    return fake


@pytest.fixture
def tmp_path(tmp_path_factory):
    """A short one, since multiprocessing puts sockets in it, whose paths have 107 bytes at most."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def clock(monkeypatch):
    return use_clock(monkeypatch, Clock())


@pytest.fixture
def fresh_backlogs(monkeypatch):
    """Each snapshot waits for a reading, however busy the machine or jumpy the clock."""
    monkeypatch.setattr("pipestats.wrap.consumers.backlog._PATIENCE_SECONDS", 30)
    monkeypatch.setattr("pipestats.wrap.consumers.backlog._QUICK_SECONDS", 1e9)
    monkeypatch.setattr("pipestats.wrap.consumers.backlog._LONGEST_REST", -1e9)


@pytest.fixture
def agg(request):
    if "clock" in request.fixturenames:  # Its start would otherwise depend on the machine's uptime.
        request.getfixturevalue("clock")
    return ps.InMemoryAggregator()


@pytest.fixture
def watch(agg):
    return lambda source, tag="s", **options: ps.watch(source, tag, aggregator=agg, **options)


@pytest.fixture
def stats(agg):
    return lambda tag="s": agg.snapshot()[tag]


@pytest.fixture
def quick_torch(monkeypatch):
    """The programs and spawned workers of a test start with startup/sitecustomize.py."""
    monkeypatch.setenv("PYTHONPATH", os.path.join(os.path.dirname(__file__), "startup"), os.pathsep)


@pytest.fixture
def script(tmp_path):
    """Runs source as a program of its own, with `tmp_path / "tmp"` as its temporary directory."""

    def run(source, *arguments, check=True, env=(), timeout=180):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(source))
        (tmp_path / "tmp").mkdir(exist_ok=True)
        done = subprocess.run(
            [sys.executable, str(path), *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path / "tmp"), **dict(env)},
            timeout=timeout,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def tool(name):
    """The path of a program. Without it the test is skipped, which under CI is a failure."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return path


def eventually(condition, seconds=30):
    """Wait for another thread or process to make `condition()` true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value
