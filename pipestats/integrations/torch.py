"""Makes stages of a torch DataLoader's parts: its wait, fetch, transforms and collate."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from pipestats.adapters.torch.parts import is_staged, staged_parts
from pipestats.aggregators import Aggregators
from pipestats.notices import disabled
from pipestats.wrap import Expect, unwrap, watch
from pipestats.wrap.options import check

__all__ = ["instrument"]

T = TypeVar("T")


def instrument(
    loader: T,
    tag: str,
    *,
    aggregator: Aggregators = None,
    size: Literal["payload", "sampled", "pickle", "arrow"] | None = "payload",
    on_nonfinite: Literal["off", "count", "raise"] = "off",
    fields: bool = False,
    expect: Mapping[str, Expect | Callable[[Any], object]] | None = None,
    lines: bool | None = None,
) -> T:
    """A wrapper for a DataLoader, to be used in its place, that shows where its time goes.

    The stages are `tag` (the loop's wait), `tag/fetch`, `tag/collate` and `tag/Name` for each
    transform. The loader's `dataset` and `collate_fn` become wrappers; the dataset itself stays
    as it is. The options are those of `watch`, and apply to all of the stages, but for
    `expect`, whose rules are about the dataset's samples.
    """
    if not isinstance(loader, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        raise TypeError(
            f"loader must be a torch DataLoader, not {type(loader).__name__}; watch() takes any "
            "other iterable"
        )
    options: dict[str, Any] = {"aggregator": aggregator, "size": size, "on_nonfinite": on_nonfinite}
    options |= {"fields": fields, "lines": lines}
    samples = {**options, "expect": expect}
    check(tag, samples)
    # Accelerate's loaders keep the real one inside.
    attributes = vars(vars(loader).get("base_dataloader", loader))
    if is_staged(attributes["dataset"]):  # the later call replaces the earlier one
        attributes.update({name: unwrap(attributes[name]) for name in ("dataset", "collate_fn")})
        loader = unwrap(loader)
    watched = watch(loader, tag, **options)
    if not disabled():
        attributes.update(staged_parts(attributes, tag, options, samples))
    return watched
