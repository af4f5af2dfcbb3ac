"""The table of counters. The store, merging, JSON and export all follow it, by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple


class Counter(NamedTuple):
    name: str  # A name that ends in `_ns` counts nanoseconds, and is exported in seconds.
    scope: Literal["stage", "lane"]  # It is an attribute of `StageStats`, or of `Lane`.
    help: str
    metric: str | None = None  # Its exported name, after `pipestats_`. None exports nothing.
    needs: str | None = None  # It is exported for stages on which this attribute is true.
    gauge: bool = False  # It is a level, so a window holds its latest value.


# fmt: off
_TABLE = [  # `StageStats` takes the first eight by position too, so new rows go after them.
    Counter("rows", "stage", "Rows, samples or tokens in the elements.", "rows_total"),
    Counter("errors", "stage", "Exceptions raised through the stage.", "errors_total"),
    Counter("unsized", "stage", "Elements that could not be sized.", "unsized_elements_total"),
    Counter("nan", "stage", "NaN values found."),
    Counter("inf", "stage", "Inf values found."),
    Counter("nulls", "stage", "Null values found.", "null_values_total", "scans"),
    Counter("unscanned", "stage", "Elements that the scan did not cover whole.",
            "unscanned_elements_total", "scans"),
    Counter("failures", "stage", "Exceptions from a size, rows, key or by function, or from an "
            "aggregator.", "callback_failures_total"),
    Counter("skipped", "stage", "The part of `unsized` that the measuring budget left out."),
    Counter("budgeted", "stage", "Above 0 where sizes keep to the budget.", gauge=True),
    Counter("buffer_size", "stage", "Elements waiting in the queue.",
            "buffer_elements", "buffer", gauge=True),
    Counter("buffer_capacity", "stage", "Depth of the queue.",
            "buffer_capacity_elements", "buffer", gauge=True),
    Counter("buffer_found", "stage", "Sum of the queue's lengths at each take.",
            "buffer_found_elements_total", "buffer"),
    Counter("buffer_room", "stage", "Sum of the queue's depths at each take.",
            "buffer_room_elements_total", "buffer"),
    Counter("pass_length", "stage", "Elements in the latest pass, or 0 if unknown.", gauge=True),
    Counter("earlier_elements", "stage", "Elements before that pass.", gauge=True),
    Counter("elements", "lane", "Elements produced."),
    Counter("busy_ns", "lane", "Time in the stage, upstream included. Overlapping calls add up."),
    Counter("covered_ns", "lane", "Time that consumers waited for the stage.",
            "wait_seconds_total"),
    Counter("self_ns", "lane", "Time in the stage, less the stages nested in it.",
            "self_seconds_total"),
    Counter("gap_ns", "lane", "Time that consumers spent between elements.",
            "consumer_seconds_total"),
    Counter("task_gap_ns", "lane", "With `backlog=`, each task's own time between elements."),
    Counter("passes", "lane", "Passes that produced an element."),
    Counter("whole_passes", "lane", "Passes that reached the end of the stream."),
    Counter("longest_pass", "lane", "The most elements in one of those.", gauge=True),
    Counter("position", "lane", "Elements of a pass that has not reached the end.", gauge=True),
    Counter("startup_ns", "lane", "Wait before the first element of a pass.",
            "startup_seconds_total"),
    Counter("startup_self_ns", "lane", "Self time before the outermost stage's first element."),
    Counter("startup_elements", "lane", "Elements that `startup_self_ns` went into."),
    Counter("closing_ns", "lane", "The part of `busy_ns` after each pass's last element."),
    Counter("samples", "lane", "Calls whose CPU time was read."),
    Counter("sampled_ns", "lane", "The self time of those calls."),
    Counter("cpu_ns", "lane", "The part of `sampled_ns` that was spent on the CPU."),
    Counter("thread_ns", "lane", "Time from one sample to the next, in stages or not."),
    Counter("thread_cpu_ns", "lane", "The part of `thread_ns` that was spent on the CPU."),
    Counter("thread_starved_ns", "lane", "The part of `thread_ns` spent waiting for a core."),
    Counter("process_cpu_ns", "lane", "CPU time of all the process's threads in `thread_ns`."),
    Counter("traced", "lane", "The part of its allowance of line-timed calls that is used."),
    Counter("measuring_ns", "lane", "Time that pipestats itself took."),
    Counter("tracing_ns", "lane", "The part of `measuring_ns` in calls whose lines were timed."),
    Counter("measuring_peak_ns", "lane", "The most `measuring_ns` in a call.", gauge=True),
]
# fmt: on

COUNTERS: dict[str, Counter] = {}


@dataclass(frozen=True)
class Counted:
    """A value whose counters are its attributes, and keywords of its constructor."""

    counts: dict[str, int]  # Counters that are 0 are left out.

    def _fill(self, counts: Mapping[str, int] | None, more: dict[str, int], **fields: Any) -> None:
        for name in more.keys() - COUNTERS.keys() if more else ():
            raise TypeError(f"{type(self).__name__} has no field or counter called {name}")
        given = {**(counts or {}), **more}
        if not all(given.values()):
            given = {name: n for name, n in given.items() if n}
        fields["counts"] = given
        for name, value in fields.items():  # Filling `vars(self)` takes three times the memory.
            object.__setattr__(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> int: ...


class StageCounters(Counted):
    """Has an attribute for each counter whose scope is "stage"."""


class LaneCounters(Counted):
    """Has an attribute for each counter whose scope is "lane"."""


def declare(counter: Counter) -> None:
    """Add a row to the table."""
    name = counter.name
    if COUNTERS.setdefault(name, counter) != counter:
        raise ValueError(f"another counter is called {name}")
    owner = LaneCounters if counter.scope == "lane" else StageCounters
    setattr(owner, name, property(lambda self: self.counts.get(name, 0), doc=counter.help))


for _counter in _TABLE:
    declare(_counter)


def summed(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for part in parts:
        for name, count in part.items():
            total[name] = total.get(name, 0) + count
    return total


def since(later: Mapping[str, int], earlier: Mapping[str, int]) -> dict[str, int]:
    changes = dict(later)
    for name, count in earlier.items():
        if not (name in COUNTERS and COUNTERS[name].gauge):
            changes[name] = changes.get(name, 0) - count
    if min(changes.values(), default=0) < 0:
        raise ValueError("it holds counts that the later one lacks")
    return changes
