"""Records an exception once, in the stage where it began. Its text is never kept."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any

from pipestats.clock import EPOCH
from pipestats.hooks import ask
from pipestats.stats import Kind, NonFiniteError
from pipestats.stats.incidents import Incident, Incidents, Sighting
from pipestats.wrap.keys import key_in

if TYPE_CHECKING:
    from pipestats.wrap.record import Outcome

_STAGE_MODULES = ("pipestats.wrap.hot_path", "pipestats.wrap.cursor", "pipestats.wrap.items")
_LONGEST_CHAIN = 8


def _identity(error: BaseException) -> tuple[object, ...]:
    """Holding the exception would keep its frames alive, and it takes no weak reference."""
    return id(error), type(error), *map(id, _entries(error)[-1:])


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__


def came_from_stage(error: BaseException, skipped: int = 0) -> bool:
    """Whether it, or its cause, has passed through a stage's call, after `skipped` frames."""
    frames = [entry.tb_frame for one in _chain(error) for entry in _entries(one)][skipped:]
    return any(frame.f_globals.get("__name__") in _STAGE_MODULES for frame in frames)


def note(outcome: Outcome, error: Exception, index: Any, argument: Any) -> None:
    probe, state = outcome.probe, outcome.state
    identity, tag, moment = state.failure
    state.failure = _identity(error), probe.tag, outcome.end
    # The thread remembers what ran inside this call. Only the traceback tells of other threads.
    if any(identity == _identity(one) for one in _chain(error)):
        passes = moment > outcome.start or (moment == outcome.start and tag != probe.tag)
    else:
        passes = came_from_stage(error, skipped=probe.kind != Kind.SPAN)
    if passes or isinstance(error, NonFiniteError):
        return
    found = {"index": index, "key": key_in(argument) or _key_in_frames(error)}
    if item := state.item:
        found |= item.describe()
    field = found.pop("field", None)
    sighting = Sighting(outcome.end + EPOCH, state.worker, **found)
    kind = "relayed error" if _is_relayed(error) else "error"
    for handle in probe.handles:
        handle.add(Incidents((Incident(kind, type(error).__name__, (sighting,), field),)))


def _is_relayed(error: BaseException) -> bool:
    """Whether it was raised in another process. Pools attach that traceback as the cause."""
    module = _entries(error)[-1].tb_frame.f_globals.get("__name__")
    remote = type(error.__cause__).__name__.endswith("RemoteTraceback")
    return remote or bool(ask("relays_errors", module))


def _key_in_frames(error: BaseException) -> str | None:
    """A stream's failing sample is in no argument of ours, but a frame below may hold it."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))[1:]):
        for value in list(frame.f_locals.values()):
            if type(value) is dict and (key := ask("key_in", value)):
                return str(key)
    return None
