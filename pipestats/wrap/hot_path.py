"""The hot path: what `Call` does, in a tenth of the time.

It is dense because that buys a call with no object made, no lock taken and no Python function
called but the size rule. The general path puts a lane into `hot_lanes`, and the lane takes itself
out whenever a call should sample CPU time. The two functions differ only in how they call and
number an element; one shared body would add a tenth to the cost of either.

_hot_path.c has the same functions, and takes their place where it could be built. A change here
needs the same change there.

This is all that it uses of the store:

    thread   `context`, the innermost open stage, and `nested_seconds`
    lane     `index` and `began`, which show the call in flight
             `sizes`, `starts`, `ends` and `inners`, the ring's columns
             `used` and `head[1]`, the number of records; writing the latter publishes one
             `limit`, at which `pause(end)` must be called before the next record
             `prepare`, for a record with rows or a group
             `context` and `nested`, which never change
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from numpy import ndarray

from pipestats.clock import now
from pipestats.compiled import compiled
from pipestats.store import LaneWriter, StageContext, ThreadState, this_thread, thread_local
from pipestats.wrap.cursor import Cursor

_NO: Any = object()  # It marks a call with no argument. A lone argument then needs no tuple.


def _all(first: Any, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    return rest if first is _NO else (first, *rest)


def measured_next(wrapper: Any) -> Any:
    cursor = wrapper._pipestats
    try:
        state = thread_local.state
    except AttributeError:
        state = this_thread()
    outer = state.context
    lane = cursor.hot_lanes.get(outer)
    if lane is None:
        return cursor.call(cursor.function)
    index = cursor.index
    cursor.index = index + 1
    nested = state.nested_seconds
    function = cursor.function
    start = end = 0.0
    try:
        try:
            state.context = lane.context
            lane.index[0] = index
            lane.began[0] = start = now()
            element = function()
            end = now()
            cls = type(element)
            if cls is ndarray and element.dtype is cursor.dtype:
                size = element.nbytes
            else:
                size = cursor.sizes[cls](element)
            if cursor.has_extras and end - start > cursor.extras_after:
                cursor.write_extras(lane, element, index, size, end)
            i = lane.used
            if i >= lane.limit:
                i = lane.pause(end)
            lane.sizes[i] = size
            lane.starts[i] = start
            lane.ends[i] = end
            if state.nested_seconds is not nested:
                lane.inners[i] = state.nested_seconds - nested
            lane.head[1] = lane.used = i + 1
            lane.began[0] = 0.0
            state.context = outer
            if lane.nested:
                state.nested_seconds = nested + now() - start
            return element
        except BaseException as error:
            lane.began[0], state.context = 0.0, outer
            if cursor.has_failed(error, (index, None), lane, state, start, end, nested):
                raise
    except BaseException:  # An interrupt may come just as the handler above begins.
        lane.began[0], state.context = 0.0, outer
        raise
    return cursor.finish(element, index, lane, state, start, end, nested)


def measured_call(wrapper: Any, first: Any = _NO, /, *args: Any, **kwargs: Any) -> Any:
    cursor = wrapper._pipestats
    try:
        state = thread_local.state
    except AttributeError:
        state = this_thread()
    outer = state.context
    lane = cursor.hot_lanes.get(outer)
    if lane is None:
        return cursor.call(cursor.function, _all(first, args), kwargs)
    context = lane.context
    index = first if cursor.keyed else context.index
    context.index = index + 1
    nested = state.nested_seconds
    function = cursor.function
    start = end = 0.0
    try:
        try:
            state.context = context
            lane.index[0] = index
            lane.began[0] = start = now()
            if kwargs or args or first is _NO:
                element = function(*_all(first, args), **kwargs)
            else:
                element = function(first)
            end = now()
            cls = type(element)
            if cls is ndarray and element.dtype is cursor.dtype:
                size = element.nbytes
            else:
                size = cursor.sizes[cls](element)
            if cursor.has_extras and end - start > cursor.extras_after:
                cursor.write_extras(lane, element, index, size, end)
            i = lane.used
            if i >= lane.limit:
                i = lane.pause(end)
            lane.sizes[i] = size
            lane.starts[i] = start
            lane.ends[i] = end
            if state.nested_seconds is not nested:
                lane.inners[i] = state.nested_seconds - nested
            lane.head[1] = lane.used = i + 1
            lane.began[0] = 0.0
            state.context = outer
            if lane.nested:
                state.nested_seconds = nested + now() - start
            return element
        except BaseException as error:
            lane.began[0], state.context = 0.0, outer
            if cursor.has_failed(error, (index, first), lane, state, start, end, nested):
                raise
    except BaseException:  # An interrupt may come just as the handler above begins.
        lane.began[0], state.context = 0.0, outer
        raise
    return cursor.finish(element, index, lane, state, start, end, nested)


def hot_stage(patch: Any, instance: object, owner: object = None) -> Any:
    """A descriptor's `__get__`, which gives an object's stage in the place of one of its methods.

    `patch.stages` has them by the object's id. One that is hot here has been chosen here before.
    """
    if (stage := patch.stages.get(id(instance))) is not None:
        try:
            if thread_local.state.context in stage._pipestats.hot_lanes:
                return stage
        except AttributeError:
            pass
    return patch.choose(instance, owner)


def _stage() -> FrameType:
    """The compiled functions put this frame into a traceback, to show that it passed a stage."""
    return sys._getframe()  # The error comes from the code that this stage runs.


measured_next.__name__ = "__next__"  # A bound method is pickled by this name.

if _module := compiled("pipestats.wrap._hot_path"):
    LaneWriter.path_readings = 4
    _CLASSES = Cursor, LaneWriter, ThreadState, StageContext
    measured_next, measured_call, hot_stage = (
        _module.Compiled(function, job, _CLASSES)
        for job, function in enumerate((measured_next, measured_call, hot_stage))
    )
