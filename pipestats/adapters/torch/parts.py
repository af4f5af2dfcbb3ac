"""Wrappers for a DataLoader's dataset and collate_fn."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipestats.adapters.torch import fetchers
from pipestats.adapters.torch.batches import is_subset
from pipestats.adapters.torch.transforms import StagedTransforms
from pipestats.stats import Kind
from pipestats.wrap import stage, unwrap, wrapper
from pipestats.wrap.items import read_each
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import wrap_iterable

_FETCH, _COLLATE = "fetch", "collate"


def staged_parts(attributes: dict[str, Any], tag: str, options: dict[str, Any]) -> dict[str, Any]:
    """Wrappers for the dataset and collate_fn among a loader's attributes."""
    data, dataset = sys.modules["torch.utils.data"], attributes["dataset"]
    # torch shards and seeds a DataPipe by walking its graph, which a wrapper would be part of.
    if isinstance(dataset, data.IterDataPipe | data.MapDataPipe):
        return {}
    # Otherwise each worker would import this in each epoch.
    importlib.import_module("pipestats.measure.libraries.torch")
    return {
        "dataset": _dataset(dataset, Probe(f"{tag}/{_FETCH}", Kind.ITERATOR, options)),
        "collate_fn": stage(attributes["collate_fn"], f"{tag}/{_COLLATE}", **options),
    }


def is_staged(dataset: Any) -> bool:
    return wrapper.is_wrapper(dataset) and isinstance(dataset._pipestats, _Staged)


@dataclass
class _Staged:
    """The state of a wrapper for a dataset, or for its iterator."""

    target: Any
    probe: Probe
    watched: Any
    transforms: StagedTransforms
    index: int = 0

    def take_over(self, fetcher: Any) -> None:
        """The fetcher stages the transforms itself, so its reads need only be watched."""
        if is_staged(iterator := getattr(fetcher, "dataset_iter", None)):
            fetcher.dataset, fetcher.dataset_iter = self.watched, iterator._pipestats.watched  # type: ignore[union-attr]

    def fetch(self, fetcher: Any, original: Callable[[Any], Any], indices: Any) -> Any:
        by_index = type(fetcher).__name__ == "_MapDatasetFetcher" and fetcher.auto_collation
        if by_index and not getattr(self.target, "__getitems__", None):
            return fetcher.collate_fn(read_each(self.watched, indices))
        return original(indices)


def _dataset(dataset: Any, probe: Probe, index: int = 0) -> Any:
    def make_stage(transform: Any, name: str) -> Any:
        return stage(transform, probe.tag.removesuffix(_FETCH) + name, **probe.options)

    fetchers.intercept()
    transforms = StagedTransforms(dataset, make_stage, taken=(_FETCH, _COLLATE))
    return wrapper.make(_Staged(dataset, probe, wrap_iterable(dataset, probe), transforms), _STYLE)


def _with_staged_transforms(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any) -> Any:
        source = self._pipestats
        result = source.transforms.call(getattr(source.watched, name), *arguments)
        if name != "__iter__":
            return result
        if result is source.watched:
            return self
        return wrapper.make(
            _Staged(unwrap(result), source.probe, result, source.transforms), _STYLE
        )

    method.__name__ = name  # a bound method is pickled by this name
    return method


def _bulk(self: Any, original: object) -> Callable[[Any], Any]:
    source = self._pipestats
    return lambda indices: source.transforms.call(_read, source.target, source.probe, indices)


def _read(dataset: Any, probe: Probe, indices: Any) -> Any:
    """As Subset reads, so that a finding has its index in the whole, not in a random split."""
    while is_subset(dataset):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    watched = wrap_iterable(dataset, probe)
    if callable(getattr(dataset, "__getitems__", None)):
        return watched.__getitems__(indices)
    return read_each(watched, indices)


_STYLE = wrapper.Style(
    _dataset,
    specials={
        name: _with_staged_transforms(name) for name in ("__getitem__", "__iter__", "__next__")
    },
    hooks={"__getitems__": _bulk},
)
