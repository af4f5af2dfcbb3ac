"""What one of Grain's datasets or iterators is called, and what it reads."""

from __future__ import annotations

import re
from typing import Any

from pipestats.adapters.objects import Step
from pipestats.adapters.steps import function_name, step_name
from pipestats.stats import Kind
from pipestats.stats.settings import Tuning

_PROCESSES = (
    "In Grain, worker processes come from mp_prefetch(MultiprocessingOptions(num_workers=...)) "
    "after this step, or from its DataLoader's worker_count."
)
_ITEM = Tuning("In Grain, set ReadOptions(num_threads=...).", _PROCESSES)
_STREAM = Tuning(_PROCESSES, _PROCESSES)

_SUFFIX = re.compile(r"(DatasetIterator|MapDataset)$")
_RENAMED = {"mixed": "mix", "reindex": "slice", "in_memory_cache": "cache", "h_f": "hugging_face"}
_PLUMBING = ("with_seed", "data_loader_state", "process_prefetch")
_FUNCTIONS = {
    **dict.fromkeys(("map", "map_with_index", "random_map"), "_map_fn"),
    "filter": "_filter_fn",
    "batch": "_batch_fn",
    "operation": "_operation",
}
_LOADER = "grain._src.python.data_loader"


def is_grains(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("grain.")


def operation_of(target: Any) -> str | None:
    """Such as `random_map`. It is None for a user's own class."""
    if not is_grains(cls := type(target)):
        return None
    words = re.findall("[A-Z][a-z0-9]*", _SUFFIX.sub("", cls.__name__))
    name = "_".join(words).lower()
    return _RENAMED.get(name, name)


def processes_of(interleave: Any) -> bool:
    """`mp_prefetch` is an interleave of datasets that each start a process."""
    datasets = interleave._datasets
    first = datasets[0] if type(datasets) is list and datasets else None
    return type(first).__name__ == "ProcessPrefetchIterDataset"


def step_of(target: Any, kind: Kind) -> Step:
    tuning, operation = _ITEM if kind == Kind.ITEM else _STREAM, operation_of(target)
    if operation is None:
        inputs = getattr(target, "_parents", ())
        return Step(target, function_name(type(target)), inputs, kind, tuning)
    step = Step(target, operation, target._parents, kind, tuning)
    if operation in _PLUMBING:
        step.name = None
    elif operation == "prefetch":
        step.name, step.inputs = "to_iter_dataset", [target._map_parent]
        if target._read_options.num_threads and target._read_options.prefetch_buffer_size:
            step.kind = Kind.PREFETCH
    elif operation == "thread_prefetch":
        step.kind = Kind.PREFETCH
    elif operation == "interleave":
        step.name, step.kind = "mp_prefetch" if processes_of(target) else operation, Kind.PREFETCH
    elif operation == "source":
        step.name = step_name(operation, target._source.__class__)
    elif operation == "flat_map":
        transform = target._transform if kind == Kind.ITEM else target._flat_map.__self__
        in_loader = type(transform).__module__ == _LOADER
        step.name = step_name(operation, transform._transform if in_loader else transform)
    elif operation in _FUNCTIONS:
        step.name = _with_function(operation, getattr(target, _FUNCTIONS[operation]))
    return step


def _with_function(operation: str, function: Any) -> str | None:
    if getattr(function, "__module__", None) == _LOADER:  # It runs one of a loader's operations.
        if operation == "batch":
            function = function.values_batch_fn
        elif not function.__closure__:  # It only takes the data out of each record.
            return None
        else:
            function = function.__closure__[0].cell_contents
            is_random = hasattr(function, "random_map") and not hasattr(function, "map")
            operation = "random_map" if is_random else operation
    elif getattr(function, "__name__", None) == operation:  # Its transform's class says more.
        function = getattr(function, "__self__", function)
    is_default = operation == "batch" and is_grains(getattr(function, "func", function))
    return step_name(operation, None if is_default else function)
