"""What every adapter is. It imports its library only where the program already has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from pipestats.adapters.import_hook import after_import

RowCounter = Callable[[Any, int], int | None]  # From a batch and its position to its samples.


def replace_until(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `undo` is closed."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


class Adapter:
    modules: tuple[str, ...] = ()  # `patch` is called with each, once the program imports it.

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}  # for the wrappers that it makes
        self._undo = contextlib.ExitStack()

    def install(self, options: dict[str, Any]) -> None:
        """From now on, make stages of the library's pipelines."""
        self.uninstall()
        self.options = options
        for name in self.modules:
            self._undo.callback(after_import(name, self.patch))

    def uninstall(self) -> None:
        self._undo.close()
        self.options = {}

    def on_uninstall(self, function: Callable[[], object]) -> None:
        self._undo.callback(function)

    def patch(self, module: ModuleType) -> None:
        """Change the module with `replace`."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute until `uninstall`."""
        replace_until(self._undo, owner, name, value)

    def describe(self, tag: str, what: str = "", **parts: str) -> None:
        """Say in every report what the tag stands for. `Description` lists the parts.

        Call it as each pass begins, since `reset` forgets it. A `note` needs no stage: its tag
        may be "".
        """
        from pipestats.aggregators import default_aggregator
        from pipestats.stats.description import Description

        default_aggregator()._store.add(Description(what, **parts), tag)

    # Wrappers ask every adapter the following, installed or not. None leaves it to the next.

    def worker_number(self) -> int | None:
        """This process's number among a loader's workers."""
        return None

    def is_loader(self, value: object) -> bool | None:
        """Whether it is a loader, or the iterator of one."""
        return None

    def row_counter(self, loader: Any, iterator: Any) -> RowCounter | None:
        """The counter for one pass of a loader that batches. It keeps neither argument alive."""
        return None

    def settings(self, loader: Any) -> Any:
        """The `LoaderSettings` of a loader, or of the iterator of one."""

    def tuning(self, source: Any) -> Any:
        """The `Tuning` of a watched iterable."""

    def shards(self, stream: Any) -> int | None:
        """The most workers among which the stream can divide itself."""
        return None

    def length(self, source: Any) -> int | None:
        """The elements in a pass, or 0 where asking might be costly or change something."""
        return None

    def on_another_thread(self, function: Any) -> Any:
        """What does on another thread as the function would on this one, if the two differ."""

    def before_pass(self, loader: Any) -> None:
        """A watched loader is about to make its iterator."""

    def follower(self, iterator: Any, probe: Any) -> Any:
        """What is to be told of one pass's batches, by `batch(rows)` and `stopped(ended)`."""

    def parts_of(self, dataset: Any) -> tuple[list[Any], Callable[[Any], tuple[int, Any]]] | None:
        """The datasets that it is made of, and what gives the part and the index for an index."""
        return None

    def stages_itself(self, dataset: Any) -> bool | None:
        """Whether the adapter makes stages of its steps, so that they aren't its transforms."""
        return None

    def key_in(self, element: Any) -> str | None:
        """The name that the library has given the element."""
        return None

    def relays_errors(self, module: str) -> bool | None:
        """Whether an exception that this module raises was first raised in another process."""
        return None

    def composes(self, method: Any) -> bool | None:
        """Whether the method only makes a dataset that reads from `self`, which may be wrapped."""
        return None

    def reads_callers_frame(self, method: Any) -> bool | None:
        """Whether no frame of ours may come between the method and its caller."""
        return None

    def only_loops(self, dataset: Any) -> bool | None:
        """Whether its bulk read is a plain loop, which would hide each sample's index."""
        return None

    def is_cast_unchecked(self, cls: type) -> bool | None:
        """Whether native code takes whatever passes `isinstance` for this type, and crashes."""
        return None

    def before_inspection(self, module: str) -> None:
        """Code in this module is asking for a wrapper's class. A compiler can be turned away."""

    def is_capturing(self) -> bool | None:
        """Whether this thread is recording a device's work as a graph."""
        return None

    def is_fingerprinting(self, module: str, function: str) -> bool | None:
        """Whether the function pickles a value only to name a cache entry."""
        return None

    def native_reader(self, source: Any, watched: Callable[[], Iterator[Any]]) -> Any:
        """For a source that native code reads past any wrapper, a real one that reads `watched`."""
