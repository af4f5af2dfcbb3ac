"""One adapter per library: what wrappers must know of it, and how `run` patches it."""

import contextlib

from pipestats import hooks, notices
from pipestats.adapters.arrow import Arrow
from pipestats.adapters.base import Adapter
from pipestats.adapters.datasets import Datasets
from pipestats.adapters.dynamo import Dynamo
from pipestats.adapters.grain import Grain
from pipestats.adapters.nodes import Nodes
from pipestats.adapters.pandas import Pandas
from pipestats.adapters.quirks import Dask, MLflow
from pipestats.adapters.tensorflow import TensorFlow
from pipestats.adapters.torch import Torch
from pipestats.adapters.webdataset import WebDataset

__all__ = ["Adapter"]

hooks.adapters += [
    Torch(),
    Dynamo(),
    Arrow(),
    Dask(),
    MLflow(),
    Datasets(),
    Grain(),
    Pandas(),
    WebDataset(),
    Nodes(),
    TensorFlow(),
]


def _note_in_reports(message: str) -> None:
    """Under `run` and `auto`, a report says what is missing from it."""
    if installed := next((one for one in hooks.adapters if one.options), None):
        with contextlib.suppress(Exception):  # The warning has been given.
            installed.describe("", note=message)


notices.on_unknown_version.append(_note_in_reports)
