"""The client that test_dask.py runs. The scheduler and each worker are programs of their own."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask.bag
from dask.base import tokenize
from distributed import Client

import pipestats as ps
from pipestats.disk import directory
from pipestats.integrations import _engine
from pipestats.integrations.dask import collect, driver
from tests.conftest import eventually
from tests.frameworks import ray_stages as stages
from tests.frameworks.scenarios import apply, count, play, scenario

PROGRAMS = {}
own = ps.InMemoryAggregator("own")


def start(name, command, *arguments, **variables):
    disk = tempfile.mkdtemp(prefix=f"{name}-")
    common = ["--scheduler-file=scheduler.json", "--host=127.0.0.1", "--no-dashboard"]
    common += ["--dashboard-address=127.0.0.1:0"]
    PROGRAMS[name] = subprocess.Popen(
        [sys.executable, "-m", "dask", command, *common, *arguments],
        env={**os.environ, "TMPDIR": disk, **variables},
    )
    PROGRAMS[name].disk = Path(disk)


def start_worker(name, *arguments, **variables):
    start(name, "worker", f"--name={name}", "--nthreads=2", *arguments, **variables)


def on(client, name, function, *arguments, **options):
    """It waits for the worker, since a task for an unknown name may run on another."""

    def names():
        return [one["name"] for one in client.scheduler_info(n_workers=-1)["workers"].values()]

    eventually(lambda: name in names() or time.sleep(0.05), 120)
    return client.submit(function, *arguments, workers=[name], pure=False, **options).result(300)


def inside(tag, elements):
    return sum(ps.watch(range(elements), tag))


def address(client, name):
    return on(client, name, lambda: sys.modules["distributed"].get_worker().address)


@scenario
def not_collected(client):
    results = [on(client, name, inside, "early", 3) for name in ("a", "a", "b")]
    eventually(lambda: len(client.get_events("warn")) == 2, 60)
    on(client, "a", int)  # The events reach the client before this result does.
    return results, count("early")


@scenario
def tokens(client):
    stage = ps.stage(stages.plain, "token")

    def keys():
        bag = dask.bag.range(4, npartitions=2).map(stage)
        return tokenize(stage), tokenize(stages.double_plus_one), bag.name

    before = keys()
    collect(client)
    collect(client)
    collect(client, own)
    result = dask.bag.range(4, npartitions=2).map(stage).compute()
    return keys() == before, result, count("token")


@scenario
def made_there(client):
    for name in "ab":
        on(client, name, inside, "early", 3)
        on(client, name, stages.uses_a_stage, 4)
    return count("early"), count("module")


@scenario
def at_once(client):
    square, counts = ps.stage(lambda x: x * x, "square"), []
    for turn in range(6):
        assert on(client, "ab"[turn % 2], apply, square, range(3)) == [0, 1, 4]
        counts.append(count("square"))
    return counts, len(directory.files(ps.default_aggregator()._store.path))


@scenario
def explicit(client):
    before, other = count("module"), ps.stage(stages.plain, "plain", aggregator=own)
    for function in (stages.double_plus_one, other):
        client.gather(client.map(function, range(10), pure=False))
    on(client, "b", lambda: sum(ps.watch(range(3), "sent", aggregator=own)))
    counts = {tag: stage.elements for tag, stage in own.snapshot().items()}
    return count("module") - before, counts, count("plain"), len(directory.files(own._store.path))


@scenario
def findings(client):
    def scan():
        return len(list(ps.watch([1.0, 2.0, math.nan], "scan", on_nonfinite="count", fields=True)))

    on(client, "a", scan)
    report = ps.report()
    return report.nonfinite_origin.index, report.snapshot["scan"].fields[""].count


@scenario
def stall(client):
    @ps.stage("stuck")
    def wait(path):
        while not os.path.exists(path):
            time.sleep(0.05)

    future = client.submit(wait, os.path.abspath("go"))
    stalls = eventually(lambda: ps.report(stall_after=0.1).stalls, 60)
    Path("go").touch()
    future.result()
    return stalls[0].tag, stalls[0].worker.startswith("127.0.0.1 pid"), len(ps.report().stalls)


def fails_once(mark, end):
    inside(mark, 5)
    if not os.path.exists(mark):
        Path(mark).touch()
        end()
    return "done"


@scenario
def retried(client):
    return on(client, "a", fails_once, "retried", lambda: 1 / 0, retries=1), count("retried")


@scenario
def killed(client):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    place = address(client, "a")
    result = on(client, "a", fails_once, "killed", die, allow_other_workers=True)
    assert address(client, "a") != place
    return result, count("killed"), count("square")


@scenario
def restarted(client):
    on(client, "a", inside, "restarted", 2)
    client.restart_workers([address(client, "a")], timeout=300)
    on(client, "a", inside, "restarted", 3)
    return count("restarted"), count("killed")


@scenario
def hangs(client):
    pid = on(client, "b", os.getpid)
    on(client, "b", inside, "hangs", 2)
    counts, _engine.PATIENCE = [count("hangs")], 1
    os.kill(pid, signal.SIGSTOP)
    try:
        count("hangs")
        _engine.PATIENCE = 120  # A read that waited for that worker again would now time out.
        on(client, "a", inside, "hangs", 3)
        eventually(lambda: count("hangs") == 5, 60)
        counts.append(count("hangs"))
    finally:
        os.kill(pid, signal.SIGCONT)
    on(client, "b", inside, "hangs", 1)
    return [*counts, eventually(lambda: count("hangs") == 6, 60)]


@scenario
def joins_and_retires(client):
    start_worker("late", "--no-nanny")
    place = address(client, "late")
    on(client, "late", inside, "late", 7)
    client.retire_workers([place], close_workers=True)
    PROGRAMS["late"].wait(120)
    return count("late"), len(list(PROGRAMS["late"].disk.rglob("*.stats")))


@scenario
def lacks_pipestats(client):
    Path("bare").mkdir()
    Path("bare/sitecustomize.py").write_text("import sys; sys.modules['pipestats'] = None")
    start_worker("bare", "--no-nanny", PYTHONPATH=os.path.abspath("bare"))
    result = on(client, "bare", abs, -3)
    ps.snapshot()
    client.retire_workers([address(client, "bare")], close_workers=True)
    return result


@scenario
def reset(client):
    on(client, "a", inside, "reset", 5)
    ps.reset()
    empty = list(ps.snapshot())
    on(client, "a", inside, "reset", 2)
    return empty, {tag: stage.elements for tag, stage in ps.snapshot().items()}


@scenario
def lost(client):
    on(client, "b", inside, "lost", 4)
    before, place = count("lost"), address(client, "b")
    PROGRAMS["b"].kill()
    eventually(lambda: place not in client.nthreads(), 60)
    driver._GRACE = 0
    return before, count("lost")


@scenario
def closed(client):
    on(client, "a", inside, "closed", 3)
    client.close()
    left = list(PROGRAMS["a"].disk.glob("*/pipestats-*"))
    counts = [count("closed")]
    try:
        collect(client)
    except RuntimeError as error:
        refusal = str(error)
    with Client(scheduler_file="scheduler.json") as second:
        collect(second)
        on(second, "a", inside, "closed", 2)
        on(second, "a", apply, ps.stage(abs, "closed"), range(2))
    return [*counts, count("closed")], len(left), refusal


@scenario
def another_client(_):
    rival = """if True:
        from distributed import Client
        import pipestats as ps
        from pipestats.integrations.dask import collect
        with Client(scheduler_file="scheduler.json") as client:
            collect(client)
            client.submit(ps.stage(abs, "rival"), 1).result()
        print({tag: stage.elements for tag, stage in ps.snapshot().items()})
    """
    with Client(scheduler_file="scheduler.json") as client:
        collect(client)
        seen = subprocess.check_output([sys.executable, "-c", rival], text=True)
        on(client, "a", apply, ps.stage(abs, "mine"), range(2))
        return seen.strip(), count("rival"), count("mine")


@scenario
def shut_down(_):
    client = Client(scheduler_file="scheduler.json")
    collect(client)
    on(client, "a", inside, "last", 3)
    client.shutdown()
    return count("last")


if __name__ == "__main__":
    # Only reads and closing workers bring counts here, and a busy machine may answer late.
    _engine.PERIOD, _engine.PATIENCE, driver._GRACE = 3600, 120, 3600
    # A task that kills its worker must not be stolen by one that has no nanny.
    start("scheduler", "scheduler", "--port=0", DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING="False")
    start_worker("a")
    start_worker("b", "--no-nanny")
    try:
        play(Client(scheduler_file="scheduler.json", timeout=300))
    finally:
        for program in PROGRAMS.values():
            program.terminate()
