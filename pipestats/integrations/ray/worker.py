"""The workers' side: finding the node's store, and reading it for the driver."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from typing import Any

from pipestats.aggregators.remote import HostReader
from pipestats.integrations._engine import EngineRelay, harmless, stores
from pipestats.store import Store, default_store

NAMESPACE = b"pipestats"  # in Ray's key-value store
KV_SECONDS = 10


def key_values() -> Any:
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return internal_kv_get_gcs_client()


def default_key(job: str) -> bytes:
    """Holds the token under which the job's default aggregator is collected."""
    return f"default/{job}".encode()


def node_path(token: str) -> str:
    """In Ray's session directory, which a node's workers share whatever their TMPDIR is."""
    context = sys.modules["ray"].get_runtime_context()
    name = f"pipestats-{token}-{context.get_node_id()[:12]}"
    return os.path.join(context.get_temp_dir(), context.get_session_name(), name)


@dataclass(frozen=True)
class RayRelay(EngineRelay):
    session: str

    def __call__(self) -> Store | None:
        if self.token not in stores and _in_worker(self.session):
            with harmless("Ray"):
                # A worker that has measured already may have monitors, whose counts must not fall.
                relay = replace(self, default=self.default and default_store().is_unused)
                # The store comes first, so that the driver finds a live writer once it is told.
                ray = sys.modules["ray"]
                relay.join(node_path(self.token), ray.util.get_node_ip_address()).relay = self
                context = ray.get_runtime_context()
                key = f"node/{self.token}/{context.get_node_id()}/{context.get_worker_id()}"
                key_values().internal_kv_put(key.encode(), b"", True, NAMESPACE, KV_SECONDS)
        return stores.get(self.token)


def _in_worker(session: str) -> bool:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    context = ray.get_runtime_context()
    return bool(context.worker.mode == ray.WORKER_MODE and context.get_session_name() == session)


def join() -> None:
    """Called as a Ray worker's default store is made: move it, if the driver collects."""
    with harmless("Ray"):
        context = sys.modules["ray"].get_runtime_context()
        key = default_key(context.get_job_id())
        if token := key_values().internal_kv_get(key, NAMESPACE, KV_SECONDS):
            RayRelay(token.decode(), True, context.get_session_name())()


class NodeReader(HostReader):
    """Reads the store of the node that it is on: in the driver, and elsewhere as an actor."""

    def __init__(self, token: str) -> None:
        super().__init__(node_path(token), sys.modules["ray"].util.get_node_ip_address())
