"""The store: one memory-mapped file per process, written without locks and read by anyone.

docs/architecture.md explains why it is built this way.
"""

from pipestats.aggregators.store.lane import LaneWriter
from pipestats.aggregators.store.store import Handle, Store, attach, default_store

__all__ = ["Handle", "LaneWriter", "Store", "attach", "default_store"]
