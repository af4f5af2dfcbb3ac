"""`pipestats run` with any command, its children and its signals, without torch."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import urllib.request

import pytest

import pipestats as ps
from tests.cli.conftest import PIPESTATS, execute, write

RANK = """
    import os, sys, time, pipestats as ps
    assert "numpy" not in sys.modules
    read = ps.stage(lambda x: time.sleep(0.04 * int(os.environ["RANK"])), "read")
    for _ in ps.watch(map(read, range(12)), "train"):
        time.sleep(0.004)
"""

WAITING = """
    import os, sys, time, pipestats as ps
    def load(n):
        if n == 12:
            print(os.getpid(), flush=True)
            sys.stdin.readline()
        time.sleep(0.01)
    list(ps.watch(map(ps.stage(load, "load"), range(13)), "train"))
"""

COUNTING = """
    import os, select, signal, sys
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.write(1, b"<%d>\\n" % number))
    print("<ready>", os.tcgetpgrp(0) == os.getpgrp(), flush=True)
    # Python puts off the handler of a signal that comes just before a blocking call until its end.
    while not select.select([0], [], [], 0.02)[0]:
        pass
    sys.exit(int(input()))
"""

# It gives the command a terminal and a process group, and continues it, as a shell would.
SHELL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
if not (pid := os.fork()):
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
    for number in (signal.SIGTTOU, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)
    print(f"<pid {os.getpid()}>", flush=True)
    os.execv(sys.argv[1], sys.argv[1:])
while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
    os.killpg(pid, signal.SIGCONT)
    print(f"<stopped {os.WSTOPSIG(status)}>", flush=True)
print(f"<exit {os.waitstatus_to_exitcode(status)}>", flush=True)
"""


def loaded(path):
    return ps.Snapshot.from_json(path.read_bytes())


@pytest.fixture
def launch(home):
    """Starts `pipestats run`, and returns once the program has printed its pid."""
    started = []

    def run(source, *arguments):
        write(home / "job.py", source)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([*PIPESTATS, "run", *arguments], text=True, **pipes))
        return started[-1], int(started[-1].stdout.readline())

    yield run
    for process in started:
        process.stdin.close()
        process.wait()


def test_a_shell_scripts_ranks_give_one_report_by_the_slowest(home):
    write(home / "job.py", RANK)
    line = f"WORLD_SIZE=2 RANK=$n TMPDIR=. {sys.executable} job.py"
    write(home / "ranks", f"#!/bin/sh\nfor n in 0 1; do {line} & done; wait; exit 5\n")
    (home / "ranks").chmod(0o755)
    done = execute(
        *PIPESTATS, "run", "--save", "a.json", "--html", "a.html", "--root", "train", "ranks"
    )
    assert (done.returncode, done.stderr.count("-BOUND")) == (5, 1), done.stderr
    report = ps.report(loaded(home / "a.json"))
    assert (report.verdict, report.straggler, report.bottleneck) == (
        "input-bound",
        "rank 1",
        "read",
    )
    assert report.snapshot["train"].elements == 24 and "(rows)" not in done.stderr
    assert (home / "a.html").exists() and not list((home / "tmp").iterdir())


def test_a_scripts_subprocess_counts_and_its_crash_is_reported(home):
    source = """
    import subprocess, sys, pipestats as ps
    if sys.argv[1:]:
        list(ps.watch(range(100), "load"))
        raise KeyError
    code = subprocess.call([sys.executable, __file__, "worker"])
    print(ps.snapshot()["load"].elements)
    sys.exit(code)
    """
    write(home / "job.py", source)
    done = execute(*PIPESTATS, "run", "job.py")
    assert (done.returncode, done.stdout) == (1, "100\n")
    assert "crashed with KeyError at job.py:5" in " ".join(done.stderr.split())


def test_other_pythons_are_as_without_it(home):
    write(home / "own" / "sitecustomize.py", "print('own')")
    write(home / "own" / "pipestats.py", "raise RuntimeError('another version')")
    write(home / "own" / "torch" / "__init__.py", "")
    write(home / "own" / "torch" / "autograd.py", "print(type(__spec__.loader).__name__)")
    source = """
    import sys
    own = getattr(sys.modules.get("sitecustomize"), "__file__", 0)
    print(sys.flags.no_site or sys.path, sorted(sys.modules), own)
    if sys.argv[1:]:
        import torch.autograd
    """
    write(home / "job.py", source)
    lines = "$0 job.py torch; $0 -I job.py; $0 -S job.py; yes | head -1"
    command, env = ("sh", "-c", lines, sys.executable), {"PYTHONPATH": str(home / "own")}
    plain = execute(*command, env=env)
    package = os.path.dirname(os.path.dirname(ps.__file__))
    starter = (
        f"import sys; sys.path[0] = {package!r}; import pipestats.cli as c; sys.exit(c.main())"
    )
    done = execute(sys.executable, "-c", starter, "run", *command, env=env)
    assert "SourceFileLoader" in plain.stdout and plain.stdout.count("own\n") == 1
    assert (done.returncode, done.stdout) == (0, "own\n" + plain.stdout)
    assert done.stderr.startswith("pipestats: nothing was measured")


@pytest.mark.parametrize(
    ("program", "number", "victim"),
    [
        (("job.py",), signal.SIGTERM, "supervisor"),
        ((sys.executable, "job.py"), signal.SIGHUP, "supervisor"),
        (("job.py",), signal.SIGKILL, "program"),
        (("job.py",), signal.SIGKILL, "supervisor"),
    ],
)
def test_the_report_follows_a_fatal_signal(home, launch, program, number, victim):
    process, pid = launch(WAITING, "--save", "run.json", *program)
    os.kill(pid if victim == "program" else process.pid, number)
    assert process.wait() == -number
    if (number, victim) != (signal.SIGKILL, "supervisor"):
        assert (home / "run.json").exists()
    errors = process.stderr.read()  # It ends only once the program has gone too.
    assert f"ended by {number.name}" in errors
    assert ('died inside "load", at element 12' in errors) == (number == signal.SIGKILL), errors
    assert loaded(home / "run.json")["train"].elements == 12 and "body of" not in errors


def test_a_command_killed_in_its_loops_body_after_a_reset(cli, home):
    source = """
    import multiprocessing, os, pipestats as ps
    @ps.stage("load")
    def load(n): ...
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(load, range(7))
        list(ps.watch(range(5), "warm-up"))
        ps.reset()
        pool.map(load, range(2))
    print(os.getpid(), flush=True)
    for n in ps.watch(iter(ps.watch(range(9), "read")), "train"):
        list(ps.watch(range(3), "validate"))
        if n == 4:
            os.kill(os.getpid(), 9)
    """
    write(home / "job.py", source)
    write(home / "before.py", "import pipestats as ps; list(ps.watch(range(6), 'before'))")
    lines = "$0 before.py; exec $0 job.py"
    done = execute(*PIPESTATS, "run", "--save", "run.json", "sh", "-c", lines, sys.executable)
    counts = {tag: stage.elements for tag, stage in loaded(home / "run.json").items()}
    assert counts == {"before": 6, "load": 2, "read": 5, "train": 5, "validate": 15}
    for said in (done.stderr, cli("report", done.stdout.strip()).out):
        assert 'body of the loop over "train", with element 4 (main)' in " ".join(said.split())


@pytest.mark.parametrize("program", [("job.py",), (sys.executable, "job.py")])
def test_each_signal_arrives_once_and_the_terminal_is_the_programs(home, program):
    write(home / "job.py", COUNTING)
    terminal, side = pty.openpty()
    command = [sys.executable, "-c", SHELL, *PIPESTATS, "run", *program]
    shell = subprocess.Popen(command, stdin=side, stdout=side, stderr=side, start_new_session=True)
    os.close(side)
    seen = []

    def after(_, wanted):
        text = ""
        while not re.search(wanted + r".*\n", text):
            assert select.select([terminal], [], [], 60)[0], (seen, text)
            text += os.read(terminal, 1).decode()
        seen.extend(re.findall(r"<(.*)>", text))
        return text

    with open(terminal, "wb", buffering=0) as keys:
        pid = int(re.search(r"<pid (\d+)>", after(None, "<ready> True"))[1])
        after(os.kill(pid, signal.SIGUSR1), "<10>")
        after(keys.write(b"\x03"), "<2>")
        after(os.kill(pid, signal.SIGHUP), "<1>")
        after(os.killpg(pid, signal.SIGTERM), "<15>")
        after(os.kill(pid, signal.SIGUSR1), "<10>")
        after(keys.write(b"\x1a"), "<stopped")
        after(os.kill(pid, signal.SIGTERM), "<15>")
        after(keys.write(b"3\n"), "<exit")
    shell.wait()
    assert seen[2:] == ["10", "2", "1", "15", "10", f"stopped {signal.SIGTSTP:d}", "15", "exit 3"]


def test_a_signal_for_the_programs_parent_reaches_the_caller(home):
    write(home / "job.py", "import os; os.kill(os.getppid(), 15); input()")
    caller = """
    import signal, subprocess, sys
    signal.signal(15, lambda *_: print("had it") or print(file=run.stdin, flush=True))
    run = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, text=True)
    print(run.wait())
    """
    write(home / "caller.py", caller)
    assert execute(sys.executable, "caller.py", *PIPESTATS, "run", "job.py").stdout == "had it\n0\n"


def test_calls_that_a_commands_normal_end_cuts_off_are_no_deaths(home):
    source = """
    import multiprocessing, threading, time, pipestats as ps
    context = multiprocessing.get_context("fork")
    entered = context.Semaphore(0)
    wait = ps.stage(lambda: entered.release() or time.sleep(100), "wait")
    list(ps.watch(range(5), "train"))
    for kind in (context.Process, threading.Thread):
        kind(target=wait, daemon=True).start()
        entered.acquire()
    """
    write(home / "job.py", source)
    done = execute(*PIPESTATS, "run", sys.executable, "job.py")
    assert re.search(r"train +main +5", done.stderr) and "died" not in done.stderr


def test_a_stuck_command_is_served_logged_and_shows_its_stack(cli, launch):
    options = "--port", "0", "--watchdog", "1.1"
    process, _ = launch(WAITING, *options, sys.executable, "job.py")
    address = re.search(r"http://127.0.0.1\S+", process.stderr.readline())[0]
    while '"load" has been blocked' not in (line := process.stderr.readline()):
        assert line
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while b'pipestats_elements_total{tag="train"} 12' not in opener.open(address).read():
        pass
    out = cli("report", process.pid).out
    assert out.startswith("job.py (pid") and re.search(r"line 6, in load\s+sys.stdin.readline", out)


def test_a_loop_that_hangs_outside_its_stages_shows_its_stack(cli, launch, monkeypatch):
    source = """
    import os, sys, pipestats as ps
    for n in ps.watch(range(9999), "train"):
        if n == 9000:
            print(os.getpid(), flush=True)
            sys.stdin.readline()
    """
    process, _ = launch(source, "job.py")
    monkeypatch.setattr("pipestats.cli.report._LEAST_REST_SECONDS", 0)
    monkeypatch.setattr("pipestats.cli.report._REST_STEPS", 0)
    out = cli("report", process.pid).out
    assert re.search(r'main has been outside any stage.*job.py", line [56]', out, re.S)
    monkeypatch.setattr("pipestats.cli.report._LEAST_REST_SECONDS", 600)
    assert "outside any stage" not in cli("report", process.pid).out


def test_saved_hosts_are_merged_and_none_counts_twice(cli, saved, home):
    hosts = saved("a.json", decode=0.001), saved("b.json"), saved("c.json", decode=0.001)
    done = cli("report", *hosts[:2], "--save", "ab.json")
    assert done.out.startswith("INPUT-BOUND") and "b straggles" in done.out
    assert "b straggles" in cli("report", "ab.json", "c.json", "--save", "all.json").out
    assert loaded(home / "all.json")["train"].elements == 60
    assert "count twice" in cli("report", "ab.json", "a.json").err
    assert "uses that file" in cli("report", *hosts, "--save", "c.json").err


COUNTED = """
    import os, subprocess, sys, pipestats as ps
    list(ps.watch(range(int(sys.argv[1])), "read"))
    for count in sys.argv[2:]:
        ranked = {"RANK": "1"} if "RANK" in os.environ else {}
        subprocess.run([sys.executable, __file__, count], env=os.environ | ranked)
    print(ps.snapshot()["read"].elements)
"""
RANK_0 = {"RANK": "0", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "command", "seen"),
    [
        ({}, [], "10 100 111"),
        (RANK_0, [sys.executable], "10 100 1"),
        (RANK_0 | {"TORCHELASTIC_RUN_ID": "none"}, [], "10 100 1"),
        (RANK_0 | {"PIPESTATS_JOB": "run-1"}, [], "11 111 111"),
    ],
)
def test_a_program_sees_its_children_but_no_sibling_or_other_rank_unless_asked(
    home, monkeypatch, variables, command, seen
):
    write(home / "job.py", COUNTED)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    done = execute(*PIPESTATS, "run", *command, "job.py", "1", "10", "100")
    assert done.stdout.split() == seen.split()


def test_a_shell_script_that_is_not_executable_gets_a_hint(home):
    write(home / "job.sh", "true")
    done = execute(*PIPESTATS, "run", "job.sh")
    assert done.returncode == 2 and "make it executable" in " ".join(done.stderr.split())
