"""The store: one memory-mapped file per process, written without locks and read by anyone.

This is its whole front, and nothing outside imports its files. docs/architecture.md explains it.
"""

from pipestats.store.assembly import assemble
from pipestats.store.calls import Slot
from pipestats.store.handle import StageHandle
from pipestats.store.lane import LaneWriter, Where
from pipestats.store.layout import FIRST, LATEST, SIZE_OFF, SKIPPED, STARTUP, UNSIZED
from pipestats.store.locate import attach, default_store, join_job
from pipestats.store.parse import Contents
from pipestats.store.reader import Reader
from pipestats.store.restart import on_restart
from pipestats.store.store import Store, before_read
from pipestats.store.threads import StageContext, ThreadState, open_stage, this_thread, thread_local
from pipestats.store.view import View

# fmt: off
__all__ = [
    "FIRST", "LATEST", "SIZE_OFF", "SKIPPED", "STARTUP", "UNSIZED", "Contents", "LaneWriter",
    "Reader", "Slot", "StageContext", "StageHandle", "Store", "ThreadState", "View", "Where",
    "assemble", "attach", "before_read", "default_store", "join_job", "on_restart", "open_stage",
    "this_thread", "thread_local",
]
# fmt: on
