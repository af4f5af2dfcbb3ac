"""The driver's side: reading every node's store, without ever waiting long for one."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pipestats.aggregators import Aggregators
from pipestats.aggregators.remote import collecting_stores
from pipestats.integrations import _engine
from pipestats.integrations._engine import DisconnectedError, PolledSource, frozen
from pipestats.integrations.ray import worker
from pipestats.integrations.ray.worker import KV_SECONDS, NAMESPACE, NodeReader, RayRelay
from pipestats.notices import private_api
from pipestats.stats import Snapshot
from pipestats.store import Store


def collect(aggregator: Aggregators = None) -> None:
    """Make stages that run in Ray's workers count in `aggregator`, here on the driver.

    Call it after `ray.init()`, and before the first task or actor that runs a stage.
    """
    stores = collecting_stores(aggregator)
    import ray

    if not ray.is_initialized():
        raise RuntimeError("collect() needs a running Ray: call ray.init() first")
    with private_api("Ray", "its workers' statistics don't reach the driver"):
        is_client = ray.util.client.ray.is_connected()
        if is_client or ray.get_runtime_context().worker.mode != ray.SCRIPT_MODE:
            raise RuntimeError(
                "collect() must be called on a driver that runs on one of the cluster's nodes, "
                "not in a task, in an actor or through Ray Client"
            )
        for store in _Cluster.lacking(stores, ray):
            _Cluster(ray, store).attach(store)


@dataclass
class _Node:
    """A node other than the driver's."""

    reading: Snapshot = field(default_factory=Snapshot)
    wanted: bool = True  # a worker has joined since the latest request
    actor: Any = None
    request: Any = None  # an object reference, which must outlive its future
    answer: concurrent.futures.Future[Snapshot] | None = None


class _Cluster(PolledSource):
    engine = "Ray"

    def __init__(self, ray: Any, store: Store) -> None:
        super().__init__(store)
        context = ray.get_runtime_context()
        self._ray, self._job = ray, (context.get_session_name(), context.get_job_id())
        self._here = context.get_node_id()
        self._local = NodeReader(self._token)
        self._nodes: dict[str, _Node] = {}
        self._cut_short = False
        self._lock = ray._private.worker._connect_or_shutdown_lock
        self.relay = RayRelay(self._token, self._default, self._job[0])
        if self._default:
            key = worker.default_key(self._job[1])
            worker.key_values().internal_kv_put(
                key, self._token.encode(), True, NAMESPACE, KV_SECONDS
            )

    def read(self) -> Snapshot:
        self._catch_up()
        if self._cut_short:
            self._say(
                "Ray was shut down, so other nodes' counts may lack their last seconds. Take the "
                "report before ray.shutdown()."
            )
        others = [node.reading for node in list(self._nodes.values())]
        return Snapshot.merged([self._local.read(), *others])

    def serves(self, handle: object) -> bool:
        with self._lock:
            if not self._ray.is_initialized():
                return False
            context = self._ray.get_runtime_context()
            return (context.get_session_name(), context.get_job_id()) == self._job

    @contextlib.contextmanager
    def _connection(self) -> Iterator[None]:
        """A call into Ray during its shutdown ends the process, and one after starts a new Ray."""
        with self._lock:
            if not self.serves(self._ray) or self._store() is None:
                raise DisconnectedError
            yield

    def _refresh(self) -> None:
        with self._connection():
            for name, node in self._nodes.items():
                self._receive(name, node)  # an answer that came too late for its own round
            self._discover()
            asked = [self._ask(name, node) for name, node in self._nodes.items()]
        concurrent.futures.wait([answer for answer in asked if answer], _engine.PATIENCE)
        with self._connection():
            for name, node in self._nodes.items():
                self._receive(name, node)
                if node.answer:
                    node.reading = frozen(node.reading)
                    self._say(f"Ray node {name[:12]} is slow to answer, so its counts may lag.")

    def _discover(self) -> None:
        values = worker.key_values()
        for key in values.internal_kv_keys(f"node/{self._token}/".encode(), NAMESPACE, KV_SECONDS):
            if (name := key.decode().split("/")[2]) != self._here:
                self._nodes.setdefault(name, _Node()).wanted = True
            values.internal_kv_del(key, False, NAMESPACE, KV_SECONDS)

    def _ask(self, name: str, node: _Node) -> concurrent.futures.Future[Snapshot] | None:
        """A node that has yet to answer is neither asked nor waited for again."""
        if node.answer or not (node.wanted or node.actor):
            return None
        if node.actor is None:
            strategies = self._ray.util.scheduling_strategies
            place = strategies.NodeAffinitySchedulingStrategy(name, soft=False)
            reader = self._ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=1)(NodeReader)
            node.actor = reader.options(scheduling_strategy=place).remote(self._token)
        node.wanted, node.request = False, node.actor.read.remote()
        answer: concurrent.futures.Future[Snapshot] = node.request.future()
        node.answer = answer
        return answer

    def _receive(self, name: str, node: _Node) -> None:
        if not (node.answer and node.answer.done()):
            return
        answer, node.answer, node.request = node.answer, None, None
        if (error := answer.exception()) is None:
            node.reading = answer.result()
            if not node.reading.live_workers:  # an actor would keep the node from scaling down
                node.actor = None
            return
        node.reading = frozen(node.reading)
        if not isinstance(error, self._ray.exceptions.ActorUnavailableError):
            node.actor = None
        self._say(
            f"Ray node {name[:12]} can't be read ({type(error).__name__}). What it recorded "
            "since its last reading is missing."
        )

    def _finish(self) -> None:
        self._cut_short = any(node.actor for node in self._nodes.values())
        self.finished = True
        for node in self._nodes.values():
            node.reading = frozen(node.reading)
            node.actor = node.request = None
