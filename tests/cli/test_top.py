import io
import json
import shlex
import subprocess
import tempfile

import pytest
from rich.console import Console

import pipestats as ps
from pipestats.cli import screen
from pipestats.cli.recent import Recent
from pipestats.stats import text
from tests.cli.conftest import PIPESTATS
from tests.conftest import eventually, tool

TAG = "[bold]解码\x1b[0m:smile:"

RUNNING = """
    import itertools, os, time, pipestats as ps
    def decode(x):
        time.sleep(600 if os.path.exists("hang") else 0.02)
        return x
    for x in ps.watch(map(ps.stage(decode, "[red]decode"), itertools.count()), "train"):
        if x == 3:
            print(flush=True)
"""


@pytest.fixture
def history(clock, agg):
    """For 20 s an element takes 125 ms in "read", then for 12 s it takes 500 ms in TAG."""
    began = clock()
    read = ps.stage(lambda x: clock.sleep(0.125 * (clock() - began < 20)), "read", aggregator=agg)
    decode = ps.stage(lambda x: clock.sleep(0.5 * (x is not None)), TAG, aggregator=agg)
    elements = (decode(x if clock() - began >= 20 else read(x)) for x in range(184))
    past = Recent(agg.snapshot())
    for _ in ps.watch(elements, "train", aggregator=agg):
        if (clock() - began) % 1 == 0:
            past.add(agg.snapshot())
    return past


def drawn(frame, width, height=None):
    console = Console(file=io.StringIO(), width=width)
    console.print(screen.draw("job.py", frame, width, height))
    return console.file.getvalue().splitlines()


def test_the_verdict_and_rates_are_recent_and_the_counts_are_totals(history):
    frame = history.frame()
    assert (frame.whole.bottleneck, frame.judged.bottleneck) == ("read", TAG)
    rows = {row.tag: (row.elements, row.elements_per_second) for row in frame.rows}
    assert rows == {"train": (184, 2), TAG: (184, 2), "read": (160, 0)}
    assert frame.rates["train"] == pytest.approx([8] * 20 + [2] * 12)


def test_a_stage_that_is_always_slow_is_not_called_stalled(clock, agg):
    def slow(x):
        for _ in range(30):
            clock.sleep(1)
            past.add(agg.snapshot())
        verdicts.append(past.frame().judged.verdict)

    past, verdicts = Recent(agg.snapshot()), []
    list(ps.watch(map(slow, range(4)), "slow", aggregator=agg))
    assert verdicts[-1] == "input-bound"


@pytest.mark.parametrize("width", [60, 80, 160])
def test_a_frame_fits_and_tags_stay_text(history, width):
    lines = drawn(history.frame(), width)
    assert max(map(text.width, lines)) <= width
    [marked] = [line for line in lines if "<-" in line]
    assert marked.startswith("  [bold") and "\x1b" not in "".join(lines)
    [headings] = [line for line in lines if line.startswith("stage")]
    assert (text.printable(TAG) in marked, "p99" in headings) == (width > 60, width == 160)


def test_a_short_terminal_says_what_it_leaves_out(history):
    lines = drawn(history.frame(), 80, 5)
    assert (len(lines), lines[-1]) == (5, "and 2 more stages")


def test_a_sparkline_starts_at_zero_and_is_blank_only_for_zero():
    assert screen.sparkline([0, 0.01, 4, 8]) in (" ▁▄█", " .=#")


def test_piped_it_prints_one_plain_frame(cli, start):
    assert cli("top").code == 2
    job = start(RUNNING)
    done = cli("top", "--interval", 0.1)
    assert f"job.py (pid {job.pid}), running" in done.out and "\x1b" not in done.out
    [frame] = json.loads(cli("top", job.pid, "--json", "--interval", 0.1).out)
    assert (frame["pid"], frame["running"]) == (job.pid, True)
    assert [stage["tag"] for stage in frame["stages"]] == ["train", "[red]decode"]


def test_in_a_real_terminal(home, start):
    def tmux(*arguments):
        command = [tool("tmux"), "-u", "-f", "/dev/null", "-S", f"{folder}/socket", *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60).stdout

    def shows(*phrases):
        eventually(lambda: all(map(tmux("capture-pane", "-p").__contains__, phrases)), 120)

    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        try:
            top = shlex.join(["env", "PYTHONUTF8=1", *PIPESTATS, "top", "--interval", "0.2"])
            tmux("new-session", "-d", "-x", "80", "-y", "24", f'{top}; echo "exit $?"; sleep 600')
            shows("Waiting for a program")
            job = start(RUNNING)
            shows("INPUT-BOUND", "  [red]decode", "█")
            tmux("resize-window", "-x", "160")
            shows("p99")
            (home / "hang").touch()
            shows('STALLED: "[red]decode" has been blocked')
            job.kill()
            shows("ended", 'died inside "[red]decode"')
            tmux("send-keys", "q")
            shows("exit 0")
        finally:
            tmux("kill-server")
