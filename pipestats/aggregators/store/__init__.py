"""The store: one memory-mapped file per process, written without locks and read by anyone.

docs/architecture.md explains why it is built this way.
"""

from pipestats.aggregators.store.handle import Handle
from pipestats.aggregators.store.lane import LaneWriter
from pipestats.aggregators.store.locate import attach, default_store
from pipestats.aggregators.store.store import Store

__all__ = ["Handle", "LaneWriter", "Store", "attach", "default_store"]
