"""Finds a dataset's transforms, and makes them stages for the length of one call.

A copy of the dataset would miss `set_epoch` and every other change to the original, and stages
that stayed would show in every other loader of the dataset, and in its pickle. Objects stay in
place. Only functions and native objects, whose `__call__` can't be patched, are swapped.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from threading import get_ident
from types import MethodType
from typing import Any

from pipestats.adapters.call_patch import CallPatch, call_of
from pipestats.adapters.torch.referred import referred
from pipestats.hooks import ask
from pipestats.notices import pass_signal
from pipestats.process import loader_worker
from pipestats.stats.text import printable
from pipestats.wrap.wrapper import is_wrapper, unwrap

_TRANSFORM = re.compile("transform|augment|preprocess|pipeline|tfm|^_?augs?$", re.IGNORECASE)
_READS = "__getitem__", "__getitems__", "__iter__", "__next__"
_MOST_PLACES = 4096  # Each is checked for every batch.
_MOST_MISSES = 8  # a dataset that makes new transforms for each sample can't be followed


class StagedTransforms:
    """During `call`, each of the dataset's transforms is `make_stage(transform, name)`."""

    def __init__(
        self, dataset: object, make_stage: Callable[[Any, str], Any], taken: Iterable[str] = ()
    ) -> None:
        self._dataset, self._make_stage, self._taken = dataset, make_stage, tuple(taken)
        self._plan: _Plan | None = None
        self._misses = 0
        self._threads: set[int] = set()  # These are inside `call`.

    @property
    def stages(self) -> list[Any]:
        """The transforms' stages, in the order in which the dataset holds them."""
        return list(self._plan.stages.values()) if self._plan else []

    def stage_of(self, transform: object) -> Any:
        return self._plan and self._plan.stages.get(id(transform))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if (thread := get_ident()) in self._threads:
            return function(*arguments)
        plan = self._current_plan()  # a local, since another thread may replace it meanwhile
        try:
            self._threads.add(thread)
            plan.open()
            return function(*arguments)
        finally:
            self._threads.discard(thread)
            plan.close()

    def _current_plan(self) -> _Plan:
        if (plan := self._plan) is not None and plan.is_current():
            self._misses = 0
            return plan
        self._misses += 1
        plan = _Plan(self._make_stage, self._taken)
        if self._misses <= _MOST_MISSES:
            plan.search(self._dataset)
        self._plan = plan
        return plan


def _get(holder: Any, key: Any) -> object:
    try:
        return holder[key]
    except LookupError:
        return None


class _Plan:
    """Where the transforms are. It reads instance dictionaries only, so no user code runs."""

    def __init__(self, make_stage: Callable[[Any, str], Any], taken: tuple[str, ...]) -> None:
        self.swaps: list[tuple[Any, Any, object, object]] = []
        self.patches: dict[CallPatch, dict[int, Any]] = {}  # Each has its own class's stages.
        self._calls: dict[type, object] = {}
        # Changing a class empties its caches, and a worker does nothing but fetch.
        self.restores = loader_worker() is None
        self.stages: dict[int, Any] = {}  # by the transform's id
        self._places: list[tuple[Any, Any, object]] = []
        self._columns: Any = (), (), ()  # of the places
        self._lists: list[list[Any]] = []  # These are kept so that an append is noticed.
        self._lengths: list[int] = []
        self._make_stage, self._taken = make_stage, taken
        self._seen: set[int] = set()

    def open(self) -> None:
        for patch, stages in self.patches.items():
            patch.open(stages)
        for holder, key, _, staged in self.swaps:
            holder[key] = staged

    def close(self) -> None:
        for patch in self.patches:
            patch.close(self.restores)
        for holder, key, original, staged in self.swaps:
            if _get(holder, key) is staged:
                holder[key] = original
            elif type(holder) is list:  # the call has reordered it
                holder[:] = [original if item is staged else item for item in holder]

    def is_current(self) -> bool:
        """It is asked for each batch, so the places are checked in a loop of C's."""
        holders, keys, values = self._columns
        try:
            in_place = all(map(operator.is_, map(operator.getitem, holders, keys), values))
        except LookupError:
            return False
        is_whole = in_place and list(map(len, self._lists)) == self._lengths
        return is_whole and all(call_of(cls) is call for cls, call in self._calls.items())

    def search(self, dataset: object) -> None:
        try:
            self._dataset(dataset)
            found = len(self._places) <= _MOST_PLACES
        except Exception as error:
            pass_signal(error)
            found = False
        if not found:  # their time then counts as the dataset's own
            self.swaps, self.patches, self._lists = [], {}, []
        elif self._places:
            self._columns = tuple(zip(*self._places, strict=True))
        self._lengths = list(map(len, self._lists))

    def _is_new(self, value: object) -> bool:
        known = id(value) in self._seen
        self._seen.add(id(value))
        return not known

    def _dataset(self, dataset: object) -> None:
        if not self._is_new(dataset) or ask("stages_itself", dataset):
            return
        names = Counter(self._taken)  # by dataset, so that a concatenation's parts share tags
        attributes = _attributes(dataset)
        for name, value in list(attributes.items()):
            members = value if type(value) in (list, tuple) else [value]
            if _TRANSFORM.search(name) or _is_compose(value):
                self._transform(attributes, name, names)
            elif name in ("dataset", "datasets") or (members and _is_dataset(members[0])):
                self._places.append((attributes, name, value))
                for member in members if members and _attributes(members[0]) else ():
                    if len(self._seen) > _MOST_PLACES:
                        break
                    self._dataset(member)
        cls = type(unwrap(dataset) if is_wrapper(dataset) else dataset)
        for method in _READS:
            self._used_by(inspect.getattr_static(cls, method, None), names, cls)
        if type(formatting := attributes.get("_format_kwargs")) is dict:  # from `set_transform`
            self._places.append((attributes, "_format_kwargs", formatting))
            self._used_by(formatting.get("transform"), names)

    def _used_by(self, function: object, names: Counter[str], cls: type | None = None) -> None:
        """The Composes that a function uses without being given them, as a module's own."""
        if self._is_new(function):
            for space, name in referred(function, cls):
                if _is_compose(space[name]):
                    self._transform(space, name, names)

    def _transform(self, holder: Any, key: Any, names: Counter[str]) -> None:
        value = holder[key]
        self._places.append((holder, key, value))
        if is_wrapper(value):  # the user's own stage, or one that another thread has put there
            return
        if type(value) in (list, tuple, dict):
            self._members(holder, key, names)
        elif type(value) is getattr(sys.modules.get("torch.nn"), "Sequential", None):
            self._members(vars(value), "_modules", names)
        elif _is_compose(value):
            self._transform(vars(value), "transforms", names)
        elif type(value).__name__ == "StandardTransform":  # torchvision's pair of two others
            for name in vars(value):
                self._transform(vars(value), name, names)
        elif callable(value) and not isinstance(value, type):
            cls, function = type(value), value
            if call := call_of(cls):
                function, self._calls[cls] = MethodType(call, value), call
            if id(value) not in self.stages:
                names[name := _name(value)] += 1
                label = name if names[name] == 1 else f"{name}#{names[name]}"
                self.stages[id(value)] = self._make_stage(function, label)
            if function is value:
                self.swaps.append((holder, key, value, self.stages[id(value)]))
                self._used_by(value, names)
            else:
                self.patches.setdefault(CallPatch.of(cls), {})[id(value)] = self.stages[id(value)]

    def _members(self, holder: Any, key: Any, names: Counter[str]) -> None:
        group = holder[key]
        keys = list(group) if isinstance(group, dict) else range(len(group))
        if not all(callable(group[k]) for k in keys) or not self._is_new(group):
            return
        members, before = list(group) if type(group) is tuple else group, len(self.swaps)
        for member in keys:
            self._transform(members, member, names)
        if type(group) is list:
            self._lists.append(group)
        elif type(group) is tuple:  # it can only be replaced whole
            own = {k: stage for place, k, _, stage in self.swaps[before:] if place is members}
            self.swaps[before:] = [swap for swap in self.swaps[before:] if swap[0] is not members]
            if own:
                self.swaps.append((holder, key, group, tuple(own.get(k, group[k]) for k in keys)))


def _attributes(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(unwrap(value) if is_wrapper(value) else value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def _is_dataset(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch.utils.data"), "Dataset", ()))


def _is_compose(value: object) -> bool:
    return callable(value) and type(_attributes(value).get("transforms")) in (list, tuple)


def _name(transform: Any) -> str:
    while isinstance(transform, functools.partial):
        transform = transform.func
    is_function = type(transform).__module__ == "builtins" and hasattr(transform, "__name__")
    return printable((transform if is_function else type(transform)).__name__.strip("<>"))[:100]
