"""The adapters of libraries that `run` doesn't patch. Each says one thing that wrappers need."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from pipestats.adapters.base import Adapter


class MLflow(Adapter):
    def on_another_thread(self, function: Any) -> Any:
        """Its active run belongs to a thread, and on any other it would start a new one."""
        mlflow = sys.modules.get("mlflow")
        run = function is getattr(mlflow, "log_metrics", None) and mlflow and mlflow.active_run()
        if not run:
            return None
        steps = itertools.count()
        return lambda figures: function(figures, step=next(steps), run_id=run.info.run_id)


class Dask(Adapter):
    def is_fingerprinting(self, module: str, function: str) -> bool | None:
        return (module in ("dask.base", "dask.tokenize") and function == "tokenize") or None
