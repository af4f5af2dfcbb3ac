"""The store: one memory-mapped file per process, written without locks and read by anyone.

This is its whole front, and nothing outside imports its files. docs/architecture.md explains it.
"""

from pipestats.disk.directory import stores as store_directories
from pipestats.store.handle import StageHandle
from pipestats.store.lane import LaneWriter, Slot, Where
from pipestats.store.layout import FIRST, LATEST, SIZE_OFF, SKIPPED, STARTUP, UNSIZED
from pipestats.store.locate import attach, default_store, join_job
from pipestats.store.parse import Contents
from pipestats.store.reader import Reader, assemble
from pipestats.store.store import Store, before_read, on_restart
from pipestats.store.threads import StageContext, ThreadState, open_stage, this_thread, thread_local
from pipestats.store.view import View

# fmt: off
__all__ = [
    "FIRST", "LATEST", "SIZE_OFF", "SKIPPED", "STARTUP", "UNSIZED", "Contents", "LaneWriter",
    "Reader", "Slot", "StageContext", "StageHandle", "Store", "ThreadState", "View", "Where",
    "assemble", "attach", "before_read", "default_store", "join_job", "on_restart", "open_stage",
    "store_directories", "this_thread", "thread_local",
]
# fmt: on
