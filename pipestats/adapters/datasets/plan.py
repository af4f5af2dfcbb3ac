"""The steps of a stream, found from its tree of *nodes*, the library's `ExamplesIterable`s.

The library copies and divides the nodes for each epoch, worker and shard. So a step is known by
the names on the way to it from the stream's end, which all the copies share.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipestats.adapters.steps import function_name, step_name

INTERLEAVE, FORMAT = "interleave", "format"
_OPERATIONS = {
    "BufferShuffled": "shuffle",
    "CyclingMultiSources": INTERLEAVE,
    "Filtered": "filter",
    "Formatted": FORMAT,
    "HorizontallyConcatenatedMultiSources": "concatenate_columns",
    "Mapped": "map",
    "RandomlyCyclingMultiSources": INTERLEAVE,
    "SelectColumns": "select_columns",
    "VerticallyConcatenatedMultiSources": "concatenate",
    # These are part of the step that reads them.
    **dict.fromkeys(("InterleavedShards", "RebatchedArrow", "Step")),
}
# These operations are a `map` of one of the library's own functions.
_MAPS = re.compile("batch|rename_columns|add_column|identity|apply_async")
_MAP_NAMES = {"identity": "remove_columns", "apply_async": "decode"}


@dataclass
class Step:
    name: str
    call: Step | None = None  # A batched function is a stage inside its step.
    tag: str = ""
    sources: dict[tuple[int | None, str], Step] = field(default_factory=dict)

    def in_order(self) -> Iterator[Step]:
        """This step and all before it, from the source on."""
        for source in self.sources.values():
            yield from source.in_order()
        yield from filter(None, (self.call, self))


class Place(NamedTuple):
    """Where a node is in its stream."""

    reader: Step
    branch: int | None = None  # its position among the streams that the reader combines
    divides: bool = False  # The node only takes turns among the shards of one stream.
    pooled: bool = False  # The node may be read on the threads of a pool.

    def step(self, node: Any, adds: bool = False) -> Step | None:
        """The node's step, or None if it is part of its reader."""
        if self.divides or (new := _new_step(node)) is None:
            return None
        key, known = (self.branch, (new.call or new).name), self.reader.sources
        return known.setdefault(key, new) if adds else known.get(key)

    def of_sources(self, node: Any, step: Step | None) -> Iterator[tuple[Any, Place]]:
        """The nodes that this one reads. Equal parts of a concatenation share their steps."""
        pooled = _operation(node) == INTERLEAVE
        numbers = pooled or _operation(node) == "concatenate_columns"
        for number, source in enumerate(_sources(node)):
            place = Place(step, number if numbers else None) if step else Place(*self[:2])
            yield source, place._replace(pooled=pooled)
            if (shards := vars(node).get("_interleaved")) not in (None, source):
                yield shards, place._replace(divides=True)


def plan(node: Any) -> tuple[Step, list[Step]]:
    """What reads the stream that ends in this node, and all its steps."""

    def add(node: Any, place: Place) -> None:
        for source, inner in place.of_sources(node, place.step(node, adds=True)):
            if not inner.divides:
                add(source, inner)

    add(node, Place(last := Step(FORMAT)))  # A pass may add this step at the end.
    return Step("", sources=last.sources | {(None, FORMAT): last}), list(last.in_order())


def _sources(node: Any) -> list[Any]:
    attributes = vars(node)
    return [node.ex_iterable] if "ex_iterable" in attributes else attributes.get("ex_iterables", [])


def _operation(node: Any) -> str | None:
    kind = re.sub("(Examples)?Iterable$", "", type(node).__name__)
    return _OPERATIONS.get(kind, kind.lower())


def _new_step(node: Any) -> Step | None:
    attributes = vars(node)
    if not attributes.keys() & {"ex_iterable", "ex_iterables"}:
        read = attributes.get("generate_examples_fn") or attributes.get("generate_tables_fn")
        builder = getattr(read, "__self__", None)
        generator = getattr(getattr(builder, "config", None), "generator", None)
        return Step(step_name("source", builder if generator is None else generator))
    operation = _operation(node)
    if operation == FORMAT and not node.formatting and not node.ex_iterable.iter_arrow:
        return None if node.ex_iterable.is_typed else Step(FORMAT)  # It has nothing to convert.
    if operation not in ("map", "filter"):
        return Step(operation) if operation else None
    function = attributes.get("mask_function", node.function)
    module = str(getattr(getattr(function, "func", function), "__module__", ""))
    if module.startswith("datasets.") and (own := _MAPS.search(function_name(function))):
        return Step(_MAP_NAMES.get(own[0], own[0]))
    step = Step(step_name(operation, function))
    # One example in a thousand would take all the time, and sampling would miss it.
    if node.batched and not inspect.iscoroutinefunction(node.function):
        return Step(step_name("batched", function), call=step)
    return step
