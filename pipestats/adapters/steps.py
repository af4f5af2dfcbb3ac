"""What the adapters of pipeline libraries share: the names and tags of a pipeline's steps.

A step's tag is a prefix and its name, as in `loader/filter(is_english)`. Inside another stage, such
as a DataLoader's `loader/fetch`, the prefix comes from that stage. Otherwise the pipeline is a
stage itself, such as `stream` or `stream2`, and that tag is the prefix.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

from pipestats.adapters.base import Adapter
from pipestats.adapters.naming import users_lines
from pipestats.aggregators import default_aggregator
from pipestats.hooks import adapters
from pipestats.notices import printable, private_api
from pipestats.store import this_thread
from pipestats.wrap import picklers
from pipestats.wrap.probe import Probe
from pipestats.wrap.wrapper import innermost

_LONGEST_NAME = 100
_MOST_ALIKE = 8  # So many equal pipelines that live at once get tags of their own.


def function_name(function: Any) -> str:
    """The name in the code that defines it. Its arguments and its `repr` may hold user data."""
    while issubclass(cls := type(function := innermost(function)), functools.partial | MethodType):
        function = function.__func__ if cls is MethodType else function.func
    is_named = issubclass(cls, type) or cls.__module__ in ("builtins", "functools", "numpy")
    name = str(getattr(function, "__name__", cls.__name__) if is_named else cls.__name__)
    return printable(name.strip("<>").replace("/", "_"))[:_LONGEST_NAME]


def step_name(operation: str, *functions: Any) -> str:
    """Such as `shuffle`, `filter(is_english)` or `map(lambda)`. None stands for no function."""
    names = ",".join(function_name(one) for one in functions if one is not None)
    return f"{operation}({names[:_LONGEST_NAME]})" if names else operation


def known_version(library: str) -> contextlib.AbstractContextManager[None]:
    """Around the code that finds a pipeline's steps. If that fails, it says so once."""
    return private_api(library, "each of its pipelines is one stage")


def inner_options(options: dict[str, Any]) -> dict[str, Any]:
    """A step's options. Exact statistics after each step would cost more than the steps do."""
    return options | {"fields": "signs" if options.get("fields") else False}


def light_options(options: dict[str, Any], sized: bool) -> dict[str, Any]:
    """A step's options where samples are small and quick, and a size costs as much as a step.

    Fields are checked only at the pipeline's end, since a filter may be there to drop odd samples.
    """
    unsized = options.get("size") == "sampled" and not sized
    return options | {"fields": False} | ({"size": None} if unsized else {})


class Installing(Probe):
    """A probe that takes the installed adapters along into a spawned worker, as a fork does."""

    def __reduce__(self) -> tuple[Any, ...]:
        installed = {type(one): one.options for one in adapters if one.options}
        if not (installed and picklers.is_starting_process()):
            return super().__reduce__()
        return _install, (installed, *super().__reduce__())


def _install(installed: dict[type, Any], make: Callable[..., Probe], arguments: Any) -> Probe:
    for adapter in adapters:
        if type(adapter) in installed and not adapter.options:
            adapter.install(installed[type(adapter)])
    return make(*arguments)


class Tags(NamedTuple):
    whole: str | None  # It is None inside another stage, which already stands for the pipeline.
    steps: list[str]


@dataclass
class _Claim:
    tags: Tags
    pipeline: Callable[[], Any]  # the latest that has had these tags
    place: tuple[str, ...]  # the user's lines that first read it


@dataclass
class _Given:
    """The tags that this process has given out."""

    claims: dict[tuple[object, object], list[_Claim]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def number(self, tag: str, mark: str) -> str:
        self.counts[tag] += 1
        return tag if self.counts[tag] == 1 else f"{tag}{mark}{self.counts[tag]}"


# Each `auto` block has a default aggregator of its own, and so numbers its tags afresh.
_given: weakref.WeakKeyDictionary[Any, _Given] = weakref.WeakKeyDictionary()


def tags_of(
    adapter: Adapter, pipeline: Any, word: str, names: Sequence[str], what: str = "", view: str = ""
) -> Tags:
    """The tags for a pass of a pipeline whose steps have these names, the source's first.

    Call it as the pipeline makes its iterator, which every worker does in the same order. Reports
    describe the pipeline as `what`, or else by its class. Each `view` of it, which gives its
    elements in another form, has tags of its own.
    """
    claim = _claim(pipeline, word, names, view)
    if claim.tags.whole:
        read = "".join(f", first read at {line}" for line in claim.place[:1])
        adapter.describe(claim.tags.whole, f"{what or type(pipeline).__name__}{read}")
    return claim.tags


def _claim(pipeline: Any, word: str, names: Sequence[str], view: str) -> _Claim:
    """A pipeline keeps its tags for life, and leaves them to the next equal one at the same place.

    Nothing is stored on the pipeline, so its pickle stays the same.
    """
    aggregator, prefix = default_aggregator(), enclosing()
    given = _given.get(aggregator) or _given.setdefault(aggregator, _Given())
    alike = prefix, word, tuple(names), view
    for (kind, _), claims in list(given.claims.items()):
        for claim in claims if kind == alike else ():
            if claim.pipeline() is pipeline:
                return claim
    place = () if prefix else users_lines()
    claims = given.claims.setdefault((alike, place), [])
    free = [claim for claim in claims if claim.pipeline() is None] or claims[_MOST_ALIKE - 1 :]
    if free:
        free[0].pipeline = weakref.ref(pipeline)
        return free[0]
    whole = None if prefix else given.number(word, "")
    tags = Tags(whole, [given.number(f"{prefix or whole}/{name}", "#") for name in names])
    claims.append(claim := _Claim(tags, weakref.ref(pipeline), place))
    return claim


def enclosing() -> str | None:
    """The prefix of the stage that this thread is in, or that it works for."""
    tag = this_thread().open_stage
    return (tag.rpartition("/")[0] or tag) if tag else None
