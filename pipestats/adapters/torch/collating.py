"""Finds the sample that made collating fail: the one unlike the rest of its batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pipestats.measure.rule import item_step, key_step

Layout = dict[tuple[str, str], str]  # by a field's path and an aspect, such as its shape

_ASPECTS = ("type", "keys", "length", "shape", "dtype")  # Earlier ones are likelier to be fatal.
_MOST_PARTS, _DEEPEST, _FEW_ITEMS = 200, 6, 8
_NUMBERS = ("bool", "int", "float")


def layout(sample: Any) -> Layout:
    parts = zip(range(_MOST_PARTS), _parts(sample, "", 0), strict=False)
    return {(path.removeprefix("."), aspect): value for _, (path, aspect, value) in parts}


def _parts(value: Any, path: str, depth: int) -> Iterator[tuple[str, str, str]]:
    name = type(value).__name__
    yield path, "type", "number" if name in _NUMBERS else name
    if name in ("Tensor", "ndarray") or hasattr(type(value), "__torch_function__"):
        yield path, "shape", str(list(value.shape))
        yield path, "dtype", str(value.dtype).removeprefix("torch.")
    elif isinstance(value, Mapping) and depth < _DEEPEST:
        stored = value if isinstance(value, dict) else getattr(value, "data", {})
        yield path, "keys", " ".join(sorted(key_step(key).removeprefix(".") for key in stored))
        for key, item in dict.items(stored):
            yield from _parts(item, path + key_step(key), depth + 1)
    elif isinstance(value, list | tuple) and depth < _DEEPEST:
        yield path, "length", str(len(value))
        for number, item in enumerate(value[:_FEW_ITEMS]):
            yield from _parts(item, path + item_step(number), depth + 1)


def odd_sample(samples: list[Any], usual: list[Layout]) -> tuple[int | None, str, str] | None:
    """The sample's place in the batch, the field, and a sentence on how it differs.

    `usual` are the layouts in a batch that collated. What differed there doesn't matter, as with
    lengths that a collate_fn pads, and what agreed there settles a tie.
    """
    layouts = list(map(layout, samples))
    slots = dict.fromkeys(slot for one in layouts for slot in one)
    unclear = None
    for slot in sorted(slots, key=lambda slot: _ASPECTS.index(slot[1])):
        values = [one.get(slot) for one in layouts]
        counts, before = Counter(filter(None, values)), {one[slot] for one in usual if slot in one}
        if len(counts) < 2 or len(before) > 1:
            continue
        path, aspect = slot
        (common, most), *_ = counts.most_common()
        if before and before <= counts.keys() and len(usual) > 1:
            (common,) = before
        elif 2 * most <= counts.total():
            subject = f"{aspect} of {path}" if path else aspect
            sentence = f"Its samples have no {subject} in common: resize or pad them."
            unclear = unclear or ((None, path, sentence) if aspect in ("shape", "length") else None)
            continue
        place = next(n for n, value in enumerate(values) if value not in (None, common))
        return place, path, _difference(path, aspect, str(values[place]), common)
    return unclear


def _difference(path: str, aspect: str, odd: str, common: str) -> str:
    subject = f"Its field {path}" if path else "It"
    if aspect != "keys":
        return f"{subject} has the {aspect} {odd}, where the rest of its batch has {common}."
    own, others = set(odd.split()), set(common.split())
    if lacking := ", ".join(sorted(others - own)):
        return f"{subject} lacks the key {lacking}, which the rest of its batch has."
    extra = ", ".join(sorted(own - others))
    return f"{subject} has the key {extra}, which the rest of its batch lacks."
