"""Follows what goes into a step, to name the sample that it hangs on or that its handler skips."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from pipestats.clock import EPOCH, now
from pipestats.stats.incidents import Incident, Incidents, Sighting
from pipestats.store import LATEST, this_thread
from pipestats.wrap.probe import Probe

# The rest of a shard's address, or of its `pipe:` command, may hold a password.
_SHARD_FILE = re.compile(r"(?<![\w.-])[\w.-]+\.(?:tar|tgz)(?:\.\w{1,4})?(?![\w.@:-])")


class Inputs:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._index: int | None = None
        self._key: str | None = None

    def follow(self, source: Iterable[Any]) -> Iterator[Any]:
        show = self._probe.handles[0].show_key
        for self._index, sample in enumerate(source):
            key = sample.get("__key__") if type(sample) is dict else None
            if type(key) is not str:
                key = _shard(sample)
            if key != self._key:
                self._key = key
                try:
                    show(this_thread(), LATEST, key or "")
                except Exception as error:
                    self._probe.complain("its store", error)
            yield sample

    def with_noted_handler(self, step: Any, curried: Any) -> Any:
        """A copy of one of the library's steps whose error handler is noted, if it has one."""
        if type(step) is curried and is_librarys(step.f):
            if self._replace(named := named_arguments(step)):
                args = [named[name] for name in named if name not in step.kw]
                args += step.args[len(args) :]
                return curried(step.f, *args, **{name: named[name] for name in step.kw})
        elif type(step) is functools.partial and is_librarys(step.func):
            if self._replace(keywords := dict(step.keywords)):
                return functools.partial(step, **keywords)
        elif type(step).__module__ == "webdataset.cache":
            self._replace(vars(step := copy.copy(step)))
        return step

    def _replace(self, arguments: dict[str, Any]) -> bool:
        if is_handled := "handler" in arguments:
            arguments["handler"] = functools.partial(self._handle, arguments["handler"])
        return is_handled

    def _handle(self, handler: Callable[[Any], Any], error: Any) -> Any:
        goes_on = handler(error)
        sighting = Sighting(now() + EPOCH, this_thread().worker, self._index, self._key)
        incident = Incident("skipped" if goes_on else "stopped", type(error).__name__, (sighting,))
        self._probe.guarded("its store", self._probe.handles[0].add, Incidents((incident,)))
        return goes_on


def is_librarys(function: Any) -> bool:
    return type(function) is FunctionType and str(function.__module__).startswith("webdataset.")


def named_arguments(step: Any) -> dict[str, Any]:
    """Those of one of the library's curried functions, but for its input and its `*args`."""
    names = step.f.__code__.co_varnames[1 : step.f.__code__.co_argcount]
    return {**dict(zip(names, step.args, strict=False)), **step.kw}


def _shard(element: Any) -> str | None:
    """The name of a shard's file, if the element stands for a shard."""
    url = element.get("url") if type(element) is dict else None
    found = _SHARD_FILE.search(url.partition("?")[0]) if type(url) is str else None
    return found[0] if found else None
