"""Makes stages of a pipeline's steps as it starts them. Only its class changes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pipestats.adapters import steps
from pipestats.adapters.base import Adapter
from pipestats.adapters.webdataset.inputs import Inputs, is_librarys, named_arguments
from pipestats.adapters.webdataset.shards import is_shuffle
from pipestats.hooks import ask
from pipestats.stats import Kind
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import watch, wrap_iterable

_LIBRARY = "webdataset"
_OPENERS = ("StreamingOpen", "FileCache", "url_opener", "cached_url_opener")
_SOURCES = ("group_by_keys", "tarfile_samples")
_NO_SAMPLES = ("shards", "open")  # Their elements hold addresses and open files.
# These work on one input at a time, and run code that may hang or fail on it.
_ONE_BY_ONE = ("open", "tarfile_samples", "decode", "xdecode", "select", "map", "map_dict")


@dataclass
class _Plan:
    ids: list[int]  # These are the steps', which may refer to their pipeline and keep it alive.
    names: list[str | None]  # None is for a step that is part of the next one.
    tags: list[str | None]
    position: int = 0  # of the step that was started last


class Passes:
    def __init__(self, adapter: Adapter, module: ModuleType) -> None:
        self._adapter, self._wds, self._options = adapter, module, adapter.options
        self._plans: dict[int, _Plan] = {}  # by the pipeline's id, since it may have no hash

    def patch(self) -> None:
        cls = self._wds.DataPipeline
        with steps.known_version(_LIBRARY):
            self._adapter.replace(cls, "__iter__", self._reading(cls.__iter__))
            self._adapter.replace(cls, "invoke", self._staging(cls.invoke))

    def _reading(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(original)
        def read(pipeline: Any) -> Any:
            ids, names = list[int](), list[str | None]()
            with steps.known_version(_LIBRARY):
                ids, names = list(map(id, pipeline.pipeline)), self._names(pipeline.pipeline)
            if ids and not any(names):  # It is a plain WebLoader.
                return original(pipeline)
            tags = steps.tags_of(self._adapter, pipeline, _LIBRARY, list(filter(None, names)))
            if id(pipeline) not in self._plans:
                weakref.finalize(pipeline, self._plans.pop, id(pipeline), None).atexit = False
            left = iter(tags.steps)
            self._plans[id(pipeline)] = _Plan(ids, names, [name and next(left) for name in names])
            samples = original(pipeline)
            return watch(samples, tags.whole, **self._options) if tags.whole else samples

        return read

    def _staging(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def invoke(pipeline: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            if (plan := self._plans.get(id(pipeline))) is None:
                return original(pipeline, f, *args, **kwargs)
            at = plan.position = plan.position + 1 if args else 0
            name, tag = plan.names[at : at + 1], next(filter(None, plan.tags[at:]), None)
            if plan.ids[at : at + 1] != [id(f)] or tag is None:
                return original(pipeline, f, *args, **kwargs)
            unseen = {"size": None, "on_nonfinite": "off"} if name[0] in _NO_SAMPLES else {}
            options = steps.light_options(self._options, sized=name[0] in _SOURCES)
            probe = Probe(tag, Kind.ITERATOR, options | unseen)
            with steps.known_version(_LIBRARY):
                inputs, curried = Inputs(probe), self._wds.filters.FilterFunction
                noted = inputs.with_noted_handler(f, curried)
                follows = noted is not f or str(name[0]).partition("(")[0] in _ONE_BY_ONE
                if (
                    name[0] not in (None, "group_by_keys")
                    and follows
                    and len(args) == 1
                    and self._is_own(f)
                ):
                    args = (inputs.follow(args[0]),)
                f = noted
            output = original(pipeline, f, *args, **kwargs)
            return (
                wrap_iterable(output, probe) if name[0] and isinstance(output, Iterator) else output
            )

        return invoke

    def _function(self, step: Any) -> Any:
        return step.f if type(step) is self._wds.filters.FilterFunction else step

    def _is_own(self, step: Any) -> bool:
        function = self._function(step)
        function = function.func if type(function) is functools.partial else function
        return is_librarys(function) or type(function).__module__.startswith("webdataset.")

    def _names(self, pipeline: list[Any]) -> list[str | None]:
        names: list[str | None] = []
        for step in pipeline:
            name, before = self._name(step), names[-1] if names else None
            # Listing, splitting and shuffling shards is one stage. A check is part of its input's.
            if name == "check_empty" or (
                before == "shards" and (name == before or is_shuffle(step))
            ):
                name, names[-1:] = before, [None] * bool(names)
            names.append(name)
        return names

    def _name(self, step: Any) -> str | None:
        if issubclass(type(step), self._wds.DataPipeline) or ask("is_loader", step):
            return None  # It makes stages of its own.
        name = steps.function_name(function := self._function(step))
        if not self._is_own(step):
            return name
        name = "open" if name in _OPENERS else name.strip("_")
        if str(function.__module__).endswith(".shardlists") and name != "non_empty":
            return "shards"
        given = [] if function is step else [*step.args, *step.kw.values()]
        if name == "map" and any(type(one) is self._wds.Decoder for one in given):
            return "decode"
        handler = given and is_librarys(function) and named_arguments(step).get("handler")
        users = [one for one in given if callable(one) and one is not handler]
        return steps.step_name(name, *(one for one in users if not self._is_own(one)))
