import json
import os
import sys

import pytest

import pipestats as ps
from pipestats.store import layout
from tests.cli.conftest import PIPESTATS, execute
from tests.conftest import eventually

STUCK = """
    import time, pipestats as ps
    def decode(x):
        if x == 3:
            print("stuck", flush=True)
            time.sleep(600)
        return x
    for _ in ps.watch(map(ps.stage(decode, "decode"), range(9)), "train"):
        pass
"""


def test_a_saved_run_in_every_form(cli, home, saved):
    report = ps.report(ps.Snapshot.from_json((home / saved("run.json")).read_bytes()))
    done = cli("report", "run.json", "--html", "a.html", "--trace", "t.json", "--save", "b.json")
    assert (done.code, done.out, done.err) == (0, f"{report}\n", "")
    assert (home / "a.html").read_text("utf-8") == report.to_html()
    assert len(json.loads((home / "t.json").read_text())["traceEvents"]) >= 40
    figures = json.loads(cli("report", "b.json", "--json").out)
    assert (figures["bottleneck"], figures["wait_fraction"]) == ("decode", pytest.approx(0.8, 0.02))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_an_editor_saved_again_reads_the_same(cli, home, saved, encoding):
    body = json.loads((home / saved("run.json", tags=("décode", "训练"))).read_text())
    text = json.dumps(body, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (home / "again.json").write_bytes(text.encode(encoding))
    assert cli("report", "again.json").out == cli("report", "run.json").out != ""


@pytest.mark.parametrize("command", [("report",), ("diff", "run.json")])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (None, "No such file"),
        (lambda data: b"", "empty"),
        (lambda data: data[:300], "truncated"),
        (lambda data: b"\x89PNG\xff\xfe", "not a pipestats snapshot"),
        (lambda data: b'{"loss": 1}', "not a pipestats snapshot"),
        (lambda data: data.replace(b'"version":2', b'"version":99'), "upgrade pipestats"),
    ],
)
def test_a_bad_file_gets_one_line(cli, home, saved, command, spoil, cause):
    data = (home / saved("run.json")).read_bytes()
    if spoil:
        (home / "bad.json").write_bytes(spoil(data))
    done = cli(*command, "bad.json")
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1)
    assert "bad.json" in done.err and cause in done.err


def test_other_mistakes(cli, home, saved):
    before = (home / saved("run.json")).read_bytes()
    for arguments, cause in (
        (("run.json", "--html", "run.json"), "uses that file already"),
        (("run.json", "--root", "nope"), '"train"'),
        (("--html", "a.html"), "needs a FILE or PID"),
        (("tmp",), "Is a directory"),
        ((os.getppid(),), "no statistics for process"),
    ):
        done = cli("report", *arguments)
        assert (done.code, done.err.count("\n")) == (2, 1)
        assert cause in done.err
    assert (home / "run.json").read_bytes() == before


def test_tags_stay_text_in_a_pipe_of_any_encoding(home, saved):
    text = (home / saved("run.json", tags=("\x1b[2Jé", "train"))).read_text()
    done = execute(*PIPESTATS, "report", "-", stdin=text, env={"PYTHONIOENCODING": "ascii"})
    assert r'"\x1b[2J\xe9"' in done.stdout and "\x1b" not in done.stdout


def test_a_live_program_and_then_what_it_left_behind(cli, home, start):
    assert "No program" in cli("report").out
    job = start(STUCK)
    eventually(lambda: "STALLED" in cli("report", job.pid).out)
    assert cli("report", job.pid).out.startswith(f"job.py (pid {job.pid}) is running.")
    assert cli("report").out.splitlines()[1].split() == [str(job.pid), "job.py", "running", "2"]
    job.kill()
    job.wait()
    left = {path: path.read_bytes() for path in (home / "tmp").glob("*/*")}
    assert 'died in "decode"' in cli("report", job.pid).out.splitlines()[0]
    [stall] = json.loads(cli("report", job.pid, "--json").out)["stalls"]
    assert (stall["tag"], stall["index"], stall["dead"]) == ("decode", 3, True)
    [entry] = json.loads(cli("report", "--json").out)
    assert (entry["pid"], entry["running"]) == (job.pid, False)
    assert "has died" in cli("top", job.pid).err
    assert left and left == {path: path.read_bytes() for path in (home / "tmp").glob("*/*")}


def test_a_consumer_that_hangs_in_no_stage_shows_its_stack(cli, start, monkeypatch):
    job = start("""
        import itertools, threading, time, pipestats as ps
        def consume():
            for n in ps.watch(itertools.count(), "recv", backlog=itertools.count().__next__):
                if n == 3:
                    print("stuck", flush=True)
                    time.sleep(600)
        threading.Thread(target=consume).start()
    """)
    monkeypatch.setattr("pipestats.diagnosis.stalls._LEAST_ABSENCE", 1)
    eventually(lambda: "STALLED" in cli("report", job.pid).out)
    assert "time.sleep(600)" in cli("report", job.pid).out


def test_a_task_shows_where_the_program_last_saw_it_wait(cli, start):
    job = start("""
        import asyncio, time, pipestats as ps
        @ps.stage("handle")
        async def handle():
            await asyncio.sleep(600)
        async def main():
            task = asyncio.create_task(handle())
            while not ps.report().stalls:  # A scrape looks in the same way.
                await asyncio.sleep(0.05)
            print("stuck", flush=True)
            while True:  # Another task has the thread, and is not the one that waits.
                time.sleep(0.05)
        asyncio.run(main())
    """)
    assert "await asyncio.sleep(600)" in cli("report", job.pid).out


def test_a_stage_in_two_aggregators_counts_once(cli, start):
    job = start("""
        import time, pipestats as ps
        extra = ps.InMemoryAggregator()
        list(ps.watch(range(5), "both", aggregator=[ps.default_aggregator(), extra]))
        list(ps.watch(range(2), "more", aggregator=extra))
        print(flush=True)
        time.sleep(600)
    """)

    def counts(*options):
        stages = json.loads(cli("report", job.pid, "--json", *options).out)["stages"]
        return sorted((stage["tag"], stage["elements"]) for stage in stages)

    assert counts() == counts("--aggregator", 2) == [("both", 5), ("more", 2)]
    assert counts("--aggregator", 1) == [("both", 5)]
    assert "aggregator 2 of 2" in cli("report", job.pid).err
    assert cli("report", job.pid, "--aggregator", 3).code == 2
    job.kill()
    job.wait()
    assert "died outside any stage" in cli("report", job.pid).out


def test_a_program_is_found_though_only_its_finished_workers_recorded(cli, start):
    job = start("""
        import multiprocessing, time, pipestats as ps
        work = lambda: list(ps.watch(range(5), "read"))
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join()
        print(flush=True)
        time.sleep(600)
    """)
    [entry] = json.loads(cli("report", "--json").out)
    assert entry == {"pid": job.pid, "program": "job.py", "running": True, "tags": ["read"]}


def test_a_closed_pipe_ends_it_quietly(home, saved):
    source = """if True:
        import os, sys
        from pipestats.cli import main
        reading, writing = os.pipe()
        os.close(reading), os.dup2(writing, 1)
        sys.exit(main(["report", "run.json"]))"""
    saved("run.json")
    done = execute(sys.executable, "-c", source)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_killed_program_names_the_worker_that_it_waited_for(cli, home, start):
    job = start("""
        import multiprocessing, os, pipestats as ps
        reading, writing = os.pipe()

        @ps.stage("fetch")
        def fetch():
            os.close(writing)
            print("stuck", flush=True)
            os.read(reading, 1)  # until the parent is gone
            os._exit(1)

        def batches():
            worker = multiprocessing.get_context("fork").Process(target=fetch)
            worker.start()
            yield worker.join()

        list(ps.watch(batches(), "train"))
    """)
    job.kill()
    job.stdout.read()  # until the worker is gone too
    job.wait()
    heading = " ".join(cli("report", job.pid).out.split())
    assert 'died in "train", waiting for "fetch" (' in heading


def test_another_layouts_store_gets_a_clear_message(cli, home):
    store = home / "tmp" / f"pipestats-{'0' * 24}"
    store.mkdir(0o700)
    (store / "0-0.stats").write_bytes(b"pipestats store\x01".ljust(2**16, b"\0"))
    message = f"it has store layout 1, and this pipestats reads layout {layout.VERSION}:"
    assert message in cli("report").err


def test_it_is_left_out_of_a_report_on_another_program(cli, home, start):
    store = home / "tmp" / f"pipestats-{'0' * 24}"
    store.mkdir(0o700)
    (store / "0-0.stats").write_bytes(b"pipestats store\x01".ljust(2**16, b"\0"))
    job = start(STUCK)
    assert "layout" not in cli("report", job.pid).err
    assert "layout" in cli("report", os.getppid()).err
