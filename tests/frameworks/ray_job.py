"""The driver that test_ray.py runs, on two nodes. Each scenario returns what the driver saw."""

import functools
import json
import math
import os
import signal
import tempfile
import time
import urllib.request
import warnings
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import pipestats as ps
from pipestats.integrations import _engine
from pipestats.integrations.ray import collect
from tests.conftest import eventually
from tests.frameworks import ray_stages

SCENARIOS = []
scenario = SCENARIOS.append


def on(node, target, **options):
    return ray.remote(resources={node: 0.01}, num_cpus=0, **options)(target)


def count(tag, aggregator=None):
    return ps.snapshot(aggregator)[tag].elements


def apply(function, elements):
    return [function(element) for element in elements]


class Worker:
    def apply(self, function, elements):
        return apply(function, elements)

    def pid(self):
        return os.getpid()


@scenario
def never_pickled():  # first, so that no pickle has told the workers anything
    ray.get([on(node, ray_stages.uses_a_stage).remote(4) for node in ("near", "far")])
    ray.get(on("far", lambda: sum(ps.watch(range(6), "inside"))).remote())
    return count("module"), count("inside")


@scenario
def module_level():
    before, own = ps.snapshot(), ps.InMemoryAggregator("own")
    collect(own)
    other = ps.stage(ray_stages.plain, "plain", aggregator=own, rows=lambda x: 10)
    for function in (ray_stages.double_plus_one, other):
        ray.get([on(node, apply).remote(function, range(5)) for node in ("near", "far")])
    window = ps.snapshot() - before
    odd = window["module"].groups["odd"].elements
    return window["module"].elements, odd, own.snapshot()["own::plain"].rows, list(own.snapshot())


@scenario
def decorated():
    @ray.remote(num_cpus=0)
    @ps.stage("task")
    def task(x, y=1):
        return x + y

    @ray.remote(num_cpus=0)
    @ps.stage("stream")
    def stream(n):
        yield from (i for i in range(n))  # Ray sends values in, which a range would refuse

    class Actor:
        @ps.stage("method")
        def method(self, x):
            return -x

    class AsyncActor:
        @ps.stage("awaited")
        async def method(self, x):
            return -x

    actors = [on("far", cls).remote() for cls in (Actor, AsyncActor)]
    results = [task.remote(1, y=2), *stream.remote(2), *(a.method.remote(5) for a in actors)]
    results.append(on("far", ray_stages.double_plus_one).remote(3))
    return ray.get(results), [count(tag) for tag in ("task", "stream", "method", "awaited")]


@scenario
def at_once():
    square, seen = ps.stage(lambda x: x * x, "square"), []
    for node in ("near", "far") * 5:
        assert ray.get(on(node, apply).remote(square, range(3))) == [0, 1, 4]
        seen.append(count("square"))
    collect()
    square(1)
    return [*seen, count("square")]


@scenario
def unshared():
    path = ps.default_aggregator()._store.path

    def look():
        return os.path.dirname(ps.default_aggregator()._store.path) == os.path.dirname(path)

    drivers_files = [name for name in os.listdir(path) if not name.endswith(".said")]
    return ray.get(on("far", look).remote()), len(drivers_files)


@scenario
def passed_on():
    stage = ps.stage(abs, "nested")

    def outer(function):
        ray.get(on("near", apply).remote(function, range(4)))
        return function

    ray.get(on("far", outer).remote(stage))(1)
    return count("nested")


@scenario
def workers_exit():
    stage = ps.stage(abs, "exits")
    for node in ("near", "far"):
        ray.get(on(node, apply, max_calls=1).remote(stage, range(3)))
        actor = on(node, Worker).remote()
        pid, _ = ray.get([actor.pid.remote(), actor.apply.remote(stage, range(10))])
        os.kill(pid, signal.SIGKILL)
    return count("exits")


@scenario
def finding_and_stall():
    own = ps.InMemoryAggregator()
    collect(own)
    scan = ps.stage(float, "scan", aggregator=own, on_nonfinite="count")
    actor = on("far", Worker).remote()
    pid, _ = ray.get([actor.pid.remote(), actor.apply.remote(scan, [1, 2, math.nan])])
    actor.apply.remote(ps.stage(time.sleep, "stuck", aggregator=own), [600])
    (stall,) = eventually(lambda: ps.report(own, stall_after=0.2).stalls, 120)
    finding = ps.report(own).nonfinite_origin
    ray.kill(actor)
    # With no worker left to read, the node must be free to go.
    (cluster,) = own._store.sources
    eventually(lambda: not any(node.actor for node in cluster._nodes.values()), 120)
    ray.get(on("far", apply).remote(scan, [1]))
    return finding.index, stall.tag, stall.worker.replace(str(pid), "N"), count("scan", own)


@scenario
def data():
    @ps.stage("batches", rows=lambda batch: len(batch["id"]))
    def slow(batch):
        time.sleep(0.1)
        return {"id": batch["id"] * 2}

    dataset = ray.data.range(200, override_num_blocks=20).map_batches(slow, batch_size=10)
    dataset = dataset.map_batches(
        ray_stages.Model, batch_size=10, num_cpus=0.1, compute=ray.data.ActorPoolStrategy(size=1)
    )
    batches = ps.watch(dataset.iter_batches(batch_size=10), "train")
    values = sorted(value for batch in batches for value in batch["id"].tolist())
    assert values == list(range(1, 400, 2))
    snapshot = ps.snapshot()
    return snapshot["batches"].elements, snapshot["batches"].rows, snapshot["model"].elements


@scenario
def bottleneck():
    own = ps.InMemoryAggregator()
    collect(own)
    decode, actor = ps.stage(time.sleep, "decode", aggregator=own), on("far", Worker).remote()
    ray.get(actor.pid.remote())
    results = [actor.apply.remote(decode, [0.1]) for _ in range(20)]
    list(ps.watch(map(ray.get, results), "train", aggregator=own))
    report = ps.report(own)
    return report.root, report.verdict, report.bottleneck


@scenario
def scrape():
    server = ps.serve(port=0)
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as response:
        lines = response.read().decode().splitlines()
    server.close()
    return [line for line in lines if line.startswith('pipestats_elements_total{tag="square"')]


@scenario
def in_a_task():
    try:
        ray.get(on("near", lambda: collect()).remote())
    except RuntimeError as error:
        return str(error.cause)


def node_hangs():
    own = ps.InMemoryAggregator()
    collect(own)
    task = functools.partial(on("far", apply).remote, ps.stage(abs, "a", aggregator=own), range(4))
    ray.get(task())
    counts = [count("a", own)]
    (node,) = own._store.sources[0]._nodes.values()
    pid = ray.get(node.actor.__ray_call__.remote(lambda self: os.getpid()))
    _engine.PATIENCE = 1
    os.kill(pid, signal.SIGSTOP)
    try:
        ray.get(task())
        counts.append(count("a", own))
    finally:
        os.kill(pid, signal.SIGCONT)
        _engine.PATIENCE = 120
    return [*counts, eventually(lambda: count("a", own) > 4 and count("a", own), 120)]


def main():
    _engine.PATIENCE = 120  # a busy machine may take long to start a node's reader
    cluster = Cluster()
    cluster.add_node(num_cpus=1, resources={"near": 1}, include_dashboard=False)
    far = cluster.add_node(num_cpus=2, resources={"far": 1})

    def node_is_lost():
        before = count("square")
        cluster.remove_node(far)
        return before, count("square")

    def after_shutdown():
        ray.get(on("near", apply).remote(ps.stage(abs, "last"), range(7)))
        ray.shutdown()
        return count("last"), count("square"), ray.is_initialized()

    def second_job():
        ray.init(cluster.address)
        collect()
        ray.get(on("near", apply).remote(ps.stage(abs, "last"), range(7)))
        return count("last")

    results = {}
    try:
        ray.init(cluster.address, runtime_env={"env_vars": {"TMPDIR": tempfile.mkdtemp()}})
        collect()
        for function in [*SCENARIOS, node_hangs, node_is_lost, after_shutdown, second_job]:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = function()
            said = [str(w.message) for w in caught if w.category is ps.PipestatsWarning]
            results[function.__name__] = result, said
            print(function.__name__, result, said, flush=True)
    finally:
        ray.shutdown()
        cluster.shutdown()
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
