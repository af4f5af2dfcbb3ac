"""What users import by name: one file for each trainer or engine."""

import sys

from pipestats.process import is_main_process


def join_engine() -> None:
    """A Ray worker makes some stages itself, so no pickle tells them that the driver collects."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    if getattr(worker, "mode", None) == 1 and is_main_process():  # This is ray.WORKER_MODE.
        from pipestats.integrations.ray.worker import join

        join()
