"""What users import by name: one file for each trainer or engine."""

import sys

from pipestats.process import is_main_process


def join_engine() -> None:
    """An engine's worker makes some stages itself, and no pickle says if the driver collects."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    if getattr(worker, "mode", None) == 1 and is_main_process():  # This is ray.WORKER_MODE.
        from pipestats.integrations.ray.worker import join

        join()
    if "pyspark.taskcontext" in sys.modules:
        from pipestats.integrations import spark

        spark.join()
    if "distributed.worker" in sys.modules:
        from pipestats.integrations.dask.worker import warn_if_apart

        warn_if_apart()
