"""Makes a stage of each node, and of the function that a ParallelMapper's workers run."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from pipestats.adapters.objects import Pipelines, Stage, Step
from pipestats.adapters.steps import function_name, light_options, step_name
from pipestats.notices import private_api
from pipestats.stats import Kind
from pipestats.stats.settings import Tuning
from pipestats.wrap.hot_path import measured_call

_MAPPER = Tuning(
    waiting="In torchdata.nodes, set ParallelMapper(num_workers=...).",
    computing='In torchdata.nodes, set ParallelMapper(method="process", num_workers=...).',
)
_OTHER = Tuning(*["In torchdata.nodes, only a ParallelMapper's function runs on workers."] * 2)
_NAMES = {"Batcher": "batch", "Unbatcher": "unbatch", "MultiNodeWeightedSampler": "mix"}
_QUEUES = {"Prefetcher": "prefetch", "PinMemory": "pin_memory"}


class _Function(Stage):
    __slots__ = ()
    __call__ = measured_call

    def __reduce__(self) -> tuple[Any, ...]:
        return _Function, (self.probe, self.function, self.consumer)


class NodePipelines(Pipelines):
    library, package, word, reads = "torchdata.nodes", "torchdata", "nodes", "next"

    def install(self, module: Any) -> None:
        self._nodes = module
        self._inputs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._parts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._functions: dict[int, _Function] = {}  # by the id of the part that starts the workers
        self.cover_all(module.BaseNode)
        with private_api(self.library, "what a ParallelMapper's workers run is no stage"):
            cls = module.map._ParallelMapperImpl
            self.adapter.replace(cls, "_parallel_reset", self._starting(cls._parallel_reset))

    def cover(self, cls: type) -> None:
        self.patch(cls, "next", self.reading)
        self.patch(cls, "reset", self._resetting)

    def step(self, node: Any) -> Step:
        nodes = self._nodes
        base = next((b.__name__ for b in type(node).__mro__ if _is_librarys(b)), "")
        if id(node) in self._parts:
            return Step(node, None, [node.source])
        if base == "LoaderIterator":  # It may hold an element back, which would count twice.
            return Step(node, None, [node.root])
        if base == "ParallelMapper":
            # It is made of other nodes, which are no steps of the user's.
            part, parts = node._it, 1 if node.prebatch is None else 3
            for _ in range(parts):
                self._parts[id(part)], part = part, part.source
            if node.num_workers > 0:
                return Step(node, "parallel_map", [node._it], Kind.PREFETCH)
            return Step(node, _map_name(node), [node._it], tuning=_MAPPER)
        if base in _QUEUES:
            return Step(node, _QUEUES[base], [node.source], Kind.PREFETCH)
        if base in ("IterableWrapper", "SamplerWrapper"):
            source = node.iterable if base == "IterableWrapper" else node.sampler
            name = step_name("source" if base == "IterableWrapper" else "sampler", source)
            return Step(node, name, tuning=_OTHER)
        if base == "Filter":
            return Step(node, step_name("filter", node.filter_fn), [node.source], tuning=_OTHER)
        inputs = []
        for value in getattr(node, "__dict__", {}).values():
            several = list(value.values()) if type(value) is dict else value
            # A list that begins with no node may be a large buffer of elements.
            if type(several) not in (list, tuple) or not several:
                several = [value]
            if issubclass(type(several[0]), nodes.BaseNode):
                inputs += [one for one in several if issubclass(type(one), nodes.BaseNode)]
        name = _NAMES.get(type(node).__name__) or function_name(type(node))
        return Step(node, name, inputs, tuning=_OTHER)

    def keep(self, step: Step, stage: Any, caller: str | None) -> None:
        super().keep(step, stage, caller)
        node, mapper = step.target, step.reader
        self._inputs.update({id(one): one for one in step.inputs})
        if id(node) in self._parts and vars(node).get("num_workers") and mapper and mapper.tag:
            tag = f"{mapper.tag}/{_map_name(mapper.target)}"
            probe = self.probe(tag, Kind.CALL, light_options(self.adapter.options, False), _MAPPER)
            self._functions[id(node)] = _Function(probe, None, mapper.tag)

    def forget(self, key: int) -> None:
        super().forget(key)
        self._functions.pop(key, None)

    def _starting(self, start: Any) -> Any:
        @functools.wraps(start)
        def start_workers(part: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (known := self._functions.get(id(part))) is None:
                return start(part, *args, **kwargs)
            original = part.map_fn
            batched = type(original) is self._nodes.map.MapOverBatch
            staged = _Function(
                known.probe, original.map_fn if batched else original, known.consumer
            )
            try:
                part.map_fn = type(original)(staged) if batched else staged
                return start(part, *args, **kwargs)
            finally:
                part.map_fn = original

        return start_workers

    def _resetting(self, original: Any, originals: Any) -> Any:
        """A pass begins with `reset`, which starts the workers. Its time is start-up."""

        def reset(node: Any, /, *args: Any, **kwargs: Any) -> Any:
            def begin(stage: Stage | None) -> Any:
                if stage is None:
                    return original(node, *args, **kwargs)
                stage.restart()
                return stage.open(begin, stage.inner)

            if originals.get(type(node)) is not original:
                return begin(None)
            if id(node) not in self._inputs:
                self.find(node)
            return begin(self.stages.get(id(node)))

        return reset


def _is_librarys(cls: type) -> bool:
    return cls.__module__.startswith("torchdata.nodes.")


def _map_name(mapper: Any) -> str:
    function = mapper.map_fn if mapper.prebatch is None else mapper.map_fn.map_fn
    reads_dataset = getattr(function, "__name__", None) == "__getitem__"
    if reads_dataset and hasattr(function, "__self__"):
        return step_name("source", type(function.__self__))
    return step_name("map", function)
