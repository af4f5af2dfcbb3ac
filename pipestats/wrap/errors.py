"""Records an exception once, in the stage where it began. Its text is never kept."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from pipestats.callers import arguments_of
from pipestats.clock import EPOCH
from pipestats.hooks import ask
from pipestats.stats import Kind, NonFiniteError
from pipestats.stats.incidents import Incident, Incidents, Sighting
from pipestats.wrap.keys import key_in

if TYPE_CHECKING:
    from pipestats.store import ThreadState
    from pipestats.wrap.record import Outcome

_STAGE_MODULES = ("pipestats.wrap.hot_path", "pipestats.wrap.cursor", "pipestats.wrap.items")
_LONGEST_CHAIN = 8

# A span leaves no frame in a traceback, so its latest errors are remembered for other threads.
_left_spans: deque[tuple[object, ThreadState]] = deque(maxlen=8)


def identity_of(error: BaseException) -> tuple[object, ...]:
    """Holding the exception would keep its frames alive, and it takes no weak reference.

    The next exception often gets the same address, so the place of the `raise` is part of it.
    """
    raised = [(id(one), id(one.tb_frame.f_code), one.tb_lasti) for one in _entries(error)[-1:]]
    return id(error), type(error), *raised


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _latest_frames(error: BaseException) -> list[FrameType]:
    """One exception object that is raised again and again keeps its earlier tracebacks too."""
    entries = _entries(error)
    places = [(id(one.tb_frame.f_code), one.tb_lasti) for one in entries]
    return [one.tb_frame for one in entries[: places.index(places[-1]) + 1]] if places else []


def chain_of(error: BaseException | None, implicit: bool = False) -> Iterator[BaseException]:
    """It and its causes. An `implicit` cause is one that was being handled as it was raised."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or (error.__context__ if implicit else None)


def came_from_stage(error: BaseException, skipped: int = 0) -> bool:
    """Whether it, or its cause, has passed through a stage's call, after `skipped` frames."""
    frames = [frame for one in chain_of(error) for frame in _latest_frames(one)][skipped:]
    return any(frame.f_globals.get("__name__") in _STAGE_MODULES for frame in frames)


def left_span(error: BaseException, other_than: ThreadState | None = None) -> bool:
    """Whether it, or its cause, has passed through a span, on a thread `other_than` this."""
    chain = list(map(identity_of, chain_of(error)))
    return any(one in chain and thread is not other_than for one, thread in list(_left_spans))


def causes(error: BaseException, sighting: Sighting) -> tuple[Incident, ...]:
    """What it was raised from. Its type then leads to the stage that recorded one of those."""
    name, chain = type(error).__name__, list(chain_of(error.__cause__))
    return tuple(Incident("raised from", name, (sighting,), type(one).__name__) for one in chain)


def note(outcome: Outcome, error: Exception, index: Any, argument: Any) -> None:
    state, moment = outcome.state, outcome.end + EPOCH
    if _only_passes(outcome, error) or isinstance(error, NonFiniteError):
        incidents = causes(error, Sighting(moment, state.worker))
    else:
        found = {"index": index, "key": key_in(argument) or _key_in_frames(error)}
        found |= state.item.describe() if state.item else {}
        field, kind = found.pop("field", None), "relayed error" if _is_relayed(error) else "error"
        sighting = Sighting(moment, state.worker, **found)
        incidents = (Incident(kind, type(error).__name__, (sighting,), field),)
    for handle in outcome.probe.handles if incidents else ():
        handle.add(Incidents(incidents))


def _only_passes(outcome: Outcome, error: Exception) -> bool:
    """Whether a stage further in has seen the exception, or its cause."""
    probe, state, chain = outcome.probe, outcome.state, list(map(identity_of, chain_of(error)))
    identity, tag, moment = state.failure
    state.failure = chain[0], probe.tag, outcome.end
    if probe.kind == Kind.SPAN:
        _left_spans.append((chain[0], state))
    elif left_span(error, other_than=state):
        return True
    # The thread remembers what ran inside this call. Only the traceback tells of other threads.
    if identity in chain and (
        moment > outcome.start or (moment == outcome.start and tag != probe.tag)
    ):
        return True
    return came_from_stage(error, skipped=probe.kind != Kind.SPAN)


def _is_relayed(error: BaseException) -> bool:
    """Whether it was raised in another process. Pools attach that traceback as the cause."""
    module = _entries(error)[-1].tb_frame.f_globals.get("__name__")
    remote = type(error.__cause__).__name__.endswith("RemoteTraceback")
    return remote or bool(ask("relays_errors", module))


def _key_in_frames(error: BaseException) -> str | None:
    """A stream's failing sample is in no argument of ours, but a function below may have got it.

    Other variables, and a generator's arguments, may still hold the sample before.
    """
    for frame in reversed(_latest_frames(error)[1:]):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            continue
        for argument in arguments_of(frame):
            if key := ask("key_in", argument):
                return str(key)
    return None
