"""One adapter per library: what wrappers must know of it, and how `run` patches it."""

from pipestats import hooks
from pipestats.adapters.base import Adapter
from pipestats.adapters.dynamo import Dynamo
from pipestats.adapters.quirks import Arrow, Dask, Datasets, Grain, Pandas, WebDataset
from pipestats.adapters.torch import Torch

__all__ = ["Adapter"]

hooks.adapters += [Torch(), Dynamo(), Arrow(), Dask(), Datasets(), Grain(), Pandas(), WebDataset()]
