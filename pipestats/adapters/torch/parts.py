"""Wrappers for a DataLoader's dataset and collate_fn."""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pipestats.adapters.steps import Installing, inner_options
from pipestats.adapters.torch import around, fetchers, passes
from pipestats.adapters.torch.batches import is_subset
from pipestats.adapters.torch.transforms import StagedTransforms
from pipestats.stats import Kind
from pipestats.stats.repeats import CHECKED_PASSES
from pipestats.wrap import stage, unwrap, wrapper
from pipestats.wrap.items import read_each
from pipestats.wrap.probe import Probe
from pipestats.wrap.stage import stage_maker
from pipestats.wrap.watch import wrap_iterable

_FETCH, _COLLATE = "fetch", "collate"
_OWN_NAMES = (_FETCH, _COLLATE, Kind.SAMPLER.value, Kind.PIN.value)

_iterators: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def staged_parts(
    attributes: dict[str, Any], tag: str, options: dict[str, Any], samples: dict[str, Any]
) -> dict[str, Any]:
    """Wrappers for the dataset and collate_fn among a loader's attributes.

    `samples` are the options for the dataset's own stage.
    """
    data, dataset = sys.modules["torch.utils.data"], attributes["dataset"]
    # torch shards and seeds a DataPipe by walking its graph, which a wrapper would be part of.
    if isinstance(dataset, data.IterDataPipe | data.MapDataPipe):
        return {}
    # Otherwise each worker would import this in each epoch.
    importlib.import_module("pipestats.measure.libraries.torch")
    return {
        "dataset": _dataset(dataset, Installing(f"{tag}/{_FETCH}", Kind.ITERATOR, samples)),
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
    index: Any = 0  # It holds the rank and the iterator's number, and is pickled for the workers.
    _repeats: int = 0  # the passes that this process has begun for that iterator

    def begin_pass(self, rank: int | None) -> None:
        """The loader makes an iterator. `run` makes new wrappers for each, so the tag counts."""
        if self.probe.handles:
            number = _iterators.get(self.probe.handles[0], 0)
            _iterators[self.probe.handles[0]] = number + 1
            self.index, self._repeats = (rank, number), 0

    def next_pass(self) -> tuple[int | None, int, int]:
        rank, number = self.index or (None, CHECKED_PASSES)
        self._repeats += 1
        return rank, number, self._repeats - 1

    def tag_of(self, transforms: Iterable[object]) -> str:
        """The tag of the first of these that is a stage, or else the dataset's."""
        stages = [s for s in map(self.transforms.stage_of, transforms) if s is not None]
        return str((stages[0]._pipestats.probe if stages else self.probe).handles[0].name)


def _dataset(dataset: Any, probe: Probe, index: Any = 0) -> Any:
    make = stage_maker(inner_options(probe.options) | {"expect": None})
    prefix = probe.tag.removesuffix(_FETCH)

    around.intercept()
    fetchers.intercept()
    passes.intercept()
    transforms = StagedTransforms(
        dataset, lambda fn, name: make(fn, prefix + name), taken=_OWN_NAMES
    )
    return wrapper.make(
        _Staged(dataset, probe, wrap_iterable(dataset, probe), transforms, index), _STYLE
    )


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
