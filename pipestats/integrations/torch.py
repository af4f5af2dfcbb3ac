"""Makes stages of a torch DataLoader's parts: its wait, fetch, transforms and collate."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pipestats.aggregators import Aggregators
from pipestats.integrations.compose import Loan
from pipestats.notices import disabled
from pipestats.wrap import dispatch, proxy, stage, unwrap, watch
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import stand_in

__all__ = ["instrument"]

T = TypeVar("T")

_FETCH, _COLLATE = "fetch", "collate"


def instrument(
    loader: T,
    tag: str,
    *,
    aggregator: Aggregators = None,
    size: Literal["payload", "pickle", "arrow"] | None = "payload",
    on_nonfinite: Literal["off", "count", "raise"] = "off",
) -> T:
    """A stand-in for a DataLoader, to be used in its place, that shows where its time goes.

    The stages are `tag` (the loop's wait), `tag/fetch`, `tag/collate` and `tag/Name` for each
    transform. The loader's `dataset` and `collate_fn` become stand-ins; the dataset itself stays
    as it is. The options are those of `watch`, and apply to all of the stages.
    """
    if not isinstance(loader, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        raise TypeError(
            f"loader must be a torch DataLoader, not {type(loader).__name__}; watch() takes any "
            "other iterable"
        )
    options: dict[str, Any] = {"aggregator": aggregator, "size": size, "on_nonfinite": on_nonfinite}
    # Accelerate's loaders keep the real one inside.
    attributes = vars(vars(loader).get("base_dataloader", loader))
    if is_staged(attributes["dataset"]):  # the later call replaces the earlier one
        attributes.update({name: unwrap(attributes[name]) for name in ("dataset", "collate_fn")})
        loader = unwrap(loader)
    watched = watch(loader, tag, **options)
    if not disabled():
        attributes.update(staged_parts(attributes, tag, options))
    return watched


def staged_parts(attributes: dict[str, Any], tag: str, options: dict[str, Any]) -> dict[str, Any]:
    """Stand-ins for the dataset and collate_fn among a loader's attributes."""
    data, dataset = sys.modules["torch.utils.data"], attributes["dataset"]
    # torch shards and seeds a DataPipe by walking its graph, which a stand-in would be part of.
    if isinstance(dataset, data.IterDataPipe | data.MapDataPipe):
        return {}
    return {
        "dataset": _dataset(dataset, Probe(f"{tag}/{_FETCH}", "iterator", options)),
        "collate_fn": stage(attributes["collate_fn"], f"{tag}/{_COLLATE}", **options),
    }


def is_staged(dataset: Any) -> bool:
    return proxy.is_wrapper(dataset) and isinstance(dataset._pipestats, _Source)


@dataclass
class _Source:
    """The state of a stand-in for a dataset, or for its iterator."""

    target: Any
    probe: Probe
    watched: Any
    loan: Loan
    index: int = 0


def _dataset(dataset: Any, probe: Probe, index: int = 0) -> Any:
    def make_stage(transform: Any, name: str) -> Any:
        return stage(transform, probe.tag.removesuffix(_FETCH) + name, **probe.options)

    loan = Loan(dataset, make_stage, taken=(_FETCH, _COLLATE))
    return proxy.make(_Source(dataset, probe, stand_in(dataset, probe), loan), _STYLE)


def _lending(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any) -> Any:
        source = self._pipestats
        result = source.loan.call(getattr(source.watched, name), *arguments)
        if name != "__iter__":
            return result
        if result is source.watched:
            return self
        return proxy.make(_Source(unwrap(result), source.probe, result, source.loan), _STYLE)

    method.__name__ = name  # a bound method is pickled by this name
    return method


def _bulk(self: Any, original: object) -> Callable[[Any], Any]:
    source = self._pipestats
    return lambda indices: source.loan.call(_read, source.target, source.probe, indices)


def _read(dataset: Any, probe: Probe, indices: Any) -> Any:
    """As Subset reads, so that a finding has its index in the whole, not in a random split."""
    while dispatch.is_subset(dataset):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    watched = stand_in(dataset, probe)
    if callable(getattr(dataset, "__getitems__", None)):
        return watched.__getitems__(indices)
    return [watched[index] for index in indices]


_STYLE = proxy.Style(
    _dataset,
    specials={name: _lending(name) for name in ("__getitem__", "__iter__", "__next__")},
    hooks={"__getitems__": _bulk},
)
