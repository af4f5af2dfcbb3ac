"""`pipestats run` against the `python` command itself, without torch."""

import json
import re
import signal
import socket
import sys
import zipfile
from pathlib import Path

import pytest

import pipestats as ps
from tests.cli.conftest import PIPESTATS, execute, write

SURROUNDINGS = """
    import atexit, json, sys, threading
    def show():
        main = sys.modules["__main__"]
        assert main.show is show
        spec = __spec__ and __spec__.name
        print(json.dumps([sys.argv, sys.path, __name__, __package__, spec, names, place, text]))
    names = sorted(name for name in globals() if name not in ("__annotations__", "__cached__"))
    place, text = __file__, input()
    atexit.register(show)
    print("torch" in sys.modules, "rich" in sys.modules, threading.active_count())
    sys.exit(7)
"""

SLOW = """
    import time, pipestats as ps
    slow = ps.stage(lambda x: time.sleep(0.02) or x, "slow")
    for x in ps.watch(map(slow, range(5)), "train"):
        pass
"""


@pytest.mark.parametrize(
    "program", [("app/job.py",), ("-m", "app.job"), ("-m", "app"), ("app",), ("app.zip",)]
)
def test_the_program_sees_what_it_would_under_python(home, program):
    write(home / "app" / "job.py", SURROUNDINGS)
    write(home / "app" / "__main__.py", SURROUNDINGS)
    with zipfile.ZipFile(home / "app.zip", "w") as archive:
        archive.write(home / "app" / "__main__.py", "__main__.py")
    arguments = (*program, "--save", "x", "--", "-m", "--help", "a b")
    plain = execute(sys.executable, *arguments, stdin="typed\n")
    measured = execute(*PIPESTATS, "run", *arguments, stdin="typed\n")
    assert json.loads(plain.stdout.splitlines()[1])[0][1:3] == ["--save", "x"]
    assert (measured.returncode, measured.stdout) == (7, plain.stdout)
    assert "nothing was measured" in measured.stderr
    assert not (home / "x").exists()


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("{}['missing']", 1),
        ("raise SystemExit('bye')", 1),
        # A shell's background job starts with SIGINT ignored, so the handler is set first.
        (
            "import signal as s; s.signal(2, s.default_int_handler); s.raise_signal(2)",
            -signal.SIGINT,
        ),
        ("raise BrokenPipeError", 1),
    ],
)
def test_a_failure_looks_as_under_python_and_the_report_follows(home, ending, code):
    write(home / "job.py", f"{SLOW}    {ending}\n")
    plain = execute(sys.executable, "job.py")
    measured = execute(*PIPESTATS, "run", "job.py")
    assert measured.returncode == plain.returncode == code
    crashed = code == 1 and "Traceback" in plain.stderr
    first = "ERROR: The run crashed with" if crashed else "INPUT-BOUND"
    assert measured.stderr.startswith(f"{plain.stderr}\n{first}")


def test_a_syntax_error_is_shown_as_python_shows_it(home):
    write(home / "job.py", "x = (\n")
    measured = execute(*PIPESTATS, "run", "job.py")
    assert measured.returncode == 1
    assert measured.stderr.startswith(execute(sys.executable, "job.py").stderr)


def test_one_report_comes_last_whatever_the_script_does_to_its_process(home):
    rest = """
    import atexit, os, sys, threading
    if not os.fork():
        sys.exit()
    os.wait()
    os.chdir("tmp")
    sys.stderr = open(os.devnull, "w")
    late = lambda: threading.main_thread().join() or list(ps.watch(range(3), "thread"))
    threading.Thread(target=late).start()
    atexit.register(lambda: list(ps.watch(range(2), "hook")))
    """
    write(home / "job.py", SLOW + rest)
    done = execute(*PIPESTATS, "run", "--save", "run.json", "--html", "run.html", "job.py")
    assert (done.returncode, done.stdout, done.stderr.count("INPUT-BOUND")) == (0, "", 1)
    snapshot = ps.Snapshot.from_json((home / "run.json").read_bytes())
    counts = {tag: stage.elements for tag, stage in snapshot.items()}
    assert counts == {"slow": 5, "train": 5, "thread": 3, "hook": 2}
    assert (home / "run.html").read_text("utf-8") == ps.report(snapshot).to_html()
    assert not list((home / "tmp").iterdir())


def test_port_and_watchdog(home):
    source = """
    import logging, re, threading, urllib.request, pipestats as ps
    logged = threading.Event()
    logging.getLogger("pipestats").addFilter(lambda record: logged.set() or True)
    ps.stage(lambda: logged.wait(120), "stuck")()
    address = re.search(r"http://127.0.0.1\\S+", open("errors").read())[0]
    print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read())
    """
    write(home / "job.py", source)
    options = ("--port", "0", "--watchdog", "0.1")
    done = execute("sh", "-c", '"$@" 2>errors', "sh", *PIPESTATS, "run", *options, "job.py")
    assert 'pipestats_elements_total{tag="stuck"} 1' in done.stdout
    stack = (home / "errors").read_text().partition('"stuck" has been blocked')[2].splitlines()
    assert 'job.py", line' in stack[1]


def test_a_port_that_is_taken_stops_it_before_the_script(home):
    write(home / "job.py", "print('ran')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = execute(*PIPESTATS, "run", "--port", str(taken.getsockname()[1]), "job.py")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "in use" in done.stderr


def test_the_off_switch_runs_the_script_alone(home):
    write(home / "job.py", SLOW + "    print('ran')")
    done = execute(*PIPESTATS, "run", "--save", "a", "job.py", env={"PIPESTATS_DISABLE": "1"})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "ran\n", 1)
    assert not (home / "a").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "needs a script"),
        (("absent.py",), "No such file"),
        (("no-such-command", "job.py"), "No such file"),
        (("--save", "nowhere/run.json", "job.py"), "can't write nowhere/run.json"),
        (("--html", "tmp", "job.py"), "Is a directory"),
        (("--save", "job.py", "job.py"), "uses that file already"),
        (("--watchdog", "nan", "job.py"), "above 0"),
        (("--port", "70000", "job.py"), "0 to 65535"),
    ],
)
def test_a_mistake_stops_it_before_the_script(cli, home, arguments, cause):
    write(home / "job.py", "print('ran')")
    done = cli("run", *arguments)
    assert (done.code, done.out) == (2, "")
    assert cause in done.err.splitlines()[-1]


def test_version_and_help(cli):
    assert cli("--version").out == f"pipestats {ps.__version__}\n"
    assert "exit codes" in cli("--help").out
    for command in ("run", "top", "report", "diff"):
        assert cli(command, "--help").out.startswith(f"usage: pipestats {command}")
    assert cli().code == 2


def test_importing_pipestats_loads_neither_rich_nor_the_html():
    modules = execute(
        sys.executable, "-c", "import sys, pipestats; pipestats.report; print(*sys.modules)"
    ).stdout
    assert "pipestats.diagnosis" in modules.split()
    assert not {"rich", "pipestats.render.html", "pipestats.cli"} & set(modules.split())


def test_ctrl_c_leaves_the_hang_in_the_report(home):
    source = """
    import signal, time, pipestats as ps
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    def load(n):
        if n == 40:
            signal.setitimer(signal.ITIMER_REAL, 1.2)
            time.sleep(100)
    list(ps.watch(map(ps.stage(load, "load"), range(50)), "train"))
    """
    write(home / "job.py", source)
    done = execute(*PIPESTATS, "run", "job.py")
    assert re.search(r'STALLED: "load" has been blocked for \S+ s at element 40', done.stderr)


def test_the_scripts_own_module_comes_before_one_that_pipestats_imported(home):
    write(home / "html.py", "MINE = 7")
    write(home / "job.py", SLOW + "    import html; print(html.MINE)")
    done = execute(*PIPESTATS, "run", "--html", "run.html", "job.py")
    assert (done.returncode, done.stdout, (home / "run.html").exists()) == (0, "7\n", True)


def test_each_rank_has_its_own_file_and_heading_and_root_chooses_the_loop(home):
    write(home / "job.py", SLOW + '    list(ps.watch(range(9), "other"))')
    options = "--save", "run.json", "--root", "other"
    done = execute(*PIPESTATS, "run", *options, "job.py", env={"RANK": "1", "WORLD_SIZE": "2"})
    assert re.match(r'\nrank 1:\n\S+ the loop over "other" waits', done.stderr)
    assert [path.name for path in home.glob("*.json")] == ["run.1.json"]


@pytest.mark.parametrize("options", [(), ("--port", "0", "--watchdog", "60", "--nan")])
@pytest.mark.parametrize(
    "command", [PIPESTATS, (str(Path(sys.executable).with_name("pipestats")),)]
)
def test_the_script_starts_with_no_numerical_library_loaded(home, command, options):
    source = """
    import sys, pipestats as ps
    assert not {"numpy", "pyarrow", "torch"} & set(sys.modules)
    list(ps.watch(range(3), "read"))
    """
    write(home / "job.py", source)
    done = execute(*command, "run", *options, "job.py")
    assert done.returncode == 0 and re.search(r"read +main +3", done.stderr), done.stderr


def test_the_report_runs_none_of_the_scripts_own_modules(home):
    write(home / "html.py", "print('ran')")
    write(home / "job.py", SLOW)
    done = execute(*PIPESTATS, "run", "--html", "run.html", "job.py")
    assert (done.returncode, done.stdout, (home / "run.html").exists()) == (0, "", True)
