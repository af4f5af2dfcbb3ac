"""Finds the sample that made collating fail: the one unlike the rest of its batch."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pipestats.measure.rule import item_step, key_step
from pipestats.notices import pass_signal

Layout = dict[tuple[str, str], str]  # by a field's path and an aspect, such as its shape

# These parts of a shape are steady even where a collate_fn pads another.
_DIMENSIONS = ("number of dimensions", "first dimension", "last dimension")
_ASPECTS = ("type", "keys", "length", "shape", *_DIMENSIONS, "dtype")  # The likeliest cause leads.
_MOST_PARTS, _DEEPEST, _FEW_ITEMS, _FEW_KEYS = 200, 6, 8, 3
_LEAST_PEERS = 4  # Fewer samples may have the same length by chance.


def layout(sample: Any) -> Layout:
    found: Layout = {}
    try:
        parts = zip(range(_MOST_PARTS), _parts(sample, "", 0), strict=False)
        for _, (path, aspect, value) in parts:
            found[path.removeprefix("."), aspect] = value
    except Exception as error:  # A nested tensor has no shape, for one.
        pass_signal(error)
    return found


def _parts(value: Any, path: str, depth: int) -> Iterator[tuple[str, str, str]]:
    name = type(value).__name__
    is_tensor = hasattr(type(value), "__torch_function__")
    # Collating mixes Python's numbers with numpy's, and lists with tuples.
    if isinstance(value, numbers.Number) or name in ("bool", "bool_"):
        name = "number"
    yield path, "type", "Tensor" if is_tensor else "list" if name == "tuple" else name
    if is_tensor or name == "ndarray":
        shape = list(value.shape)
        yield path, "shape", str(shape)
        sizes = len(shape), *((shape[0], shape[-1]) if len(shape) > 1 else ())
        yield from ((path, a, str(size)) for a, size in zip(_DIMENSIONS, sizes, strict=False))
        yield path, "dtype", str(value.dtype).removeprefix("torch.")
    elif isinstance(value, Mapping) and depth < _DEEPEST:
        stored = value if isinstance(value, dict) else getattr(value, "data", {})
        yield path, "keys", "\n".join(sorted(key_step(key).removeprefix(".") for key in stored))
        for key, item in dict.items(stored):
            yield from _parts(item, path + key_step(key), depth + 1)
    elif isinstance(value, list | tuple) and depth < _DEEPEST:
        yield path, "length", str(len(value))
        for number, item in enumerate(value[:_FEW_ITEMS]):
            yield from _parts(item, path + item_step(number), depth + 1)


def odd_sample(
    samples: list[Any], usual: list[Layout], stacks: bool
) -> tuple[int | None, str | None, str] | None:
    """The sample's place in the batch, the field, and a sentence on how it differs.

    `usual` are the layouts in a batch that collated. What differed there doesn't matter, as with
    lengths that a collate_fn pads, and what agreed there settles a tie. Unless the collate_fn only
    `stacks`, a difference may be harmless, so it counts only if a single sample has it.
    """
    layouts = list(map(layout, samples))
    slots = dict.fromkeys(slot for one in layouts for slot in one)
    for slot in sorted(slots, key=lambda slot: _ASPECTS.index(slot[1])):
        values = [one.get(slot) for one in layouts]
        counts = Counter(value for value in values if value is not None)
        before = {one[slot] for one in usual if slot in one}
        if len(counts) < 2 or len(before) > 1:
            continue
        path, aspect = slot
        known = len(usual) > 1 and bool(before) and before <= counts.keys()
        common = min(before) if known else counts.most_common(1)[0][0]
        odd = [place for place, value in enumerate(values) if value not in (None, common)]
        if known or counts[common] > len(odd):
            sure = known or aspect in ("type", "keys") or counts[common] >= _LEAST_PEERS
            if stacks or (sure and len(odd) == 1):
                peers = "the rest of its batch" if len(odd) == 1 else "a usual sample"
                return odd[0], path or None, _difference(slot, str(values[odd[0]]), common, peers)
        elif stacks:
            subject = f"{aspect} of the field {path}" if path else aspect
            remedy = ": resize or pad them" if aspect in ("shape", "length") else ""
            return None, path or None, f"Its samples differ in the {subject}{remedy}."
    return None


def _difference(slot: tuple[str, str], odd: str, common: str, peers: str) -> str:
    path, aspect = slot
    subject = f"Its field {path}" if path else "It"
    if aspect != "keys":
        return f"{subject} has the {aspect} {odd}, where {peers} has {common}."
    own, others = set(odd.splitlines()), set(common.splitlines())
    if lacking := ", ".join(sorted(others - own)[:_FEW_KEYS]):
        return f"{subject} lacks the key {lacking}, which {peers} has."
    extra = ", ".join(sorted(own - others)[:_FEW_KEYS])
    return f"{subject} has the key {extra}, which {peers} lacks."
