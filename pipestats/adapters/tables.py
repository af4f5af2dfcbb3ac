"""Measures the calls that a `TableAdapter` lists. Each of its lists has a function here.

Such a function returns a context manager for the call, or None to leave the call alone. Entering
that gives a function, through which the call's result is passed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

from pipestats import callers, measure
from pipestats.adapters import naming, steps, table_files
from pipestats.adapters.loop_body import Loop, Turn, lines_of_loop, reading_loop
from pipestats.clock import now
from pipestats.stats import Kind
from pipestats.stats.text import quoted
from pipestats.store import ThreadState, this_thread
from pipestats.wrap import wrapper
from pipestats.wrap.call import Call
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.hot_call import HotCall
from pipestats.wrap.probe import Probe

_MOST_PLACES = 16  # Further lines that use one method share a tag.
_MANY_TURNS, _BRIEF_TURN = 200, 200e-6  # To go on timing a body this brief would slow its loop.

Stage = tuple[Probe, str]  # The text is the line that it stands for, if it is to be described.
Table = tuple[Any, int]  # The number is its rows.

_stages: dict[tuple[str, str], Stage] = {}  # by name and line
# By the object's id: each reader's `_Pass`, each writer's stage, and each opened file's name.
_objects: dict[int, Any] = {}
_reading: weakref.WeakSet[_Pass] = weakref.WeakSet()  # Those outside any stage that haven't ended.
_numbers = itertools.count(1)  # Readers are numbered in the order of their first reads.
_brief: set[tuple[str, range]] = set()  # the loops whose bodies are no longer timed


def forget() -> None:
    """The adapter is being uninstalled."""
    while turn := this_thread().turn:
        turn.finish(counts=False)
    for known in (_stages, _objects, table_files.shown, _reading, _brief):
        known.clear()


def _keep(owner: object, value: Any) -> Any:
    weakref.finalize(owner, _objects.pop, id(owner), None).atexit = False
    return _objects.setdefault(id(owner), value)


def _stage(name: str, place: str, kind: Kind, options: dict[str, Any]) -> Stage:
    """Each line has a stage of its own, except inside another stage."""
    if prefix := steps.enclosing():
        name, place, options = f"{prefix}/{name}", "", steps.inner_options(options)
    if (name, place) not in _stages:
        number = min(1 + sum(known == name for known, _ in list(_stages)), _MOST_PLACES)
        place = place if number < _MOST_PLACES else "several lines"
        tag = f"{name}#{number}" if number > 1 else name
        if kind == Kind.ITERATOR and (options["fields"] or options["on_nonfinite"] != "off"):
            options = options | {"key": table_files.key_of(tag)}  # A key slows every read.
        _stages.setdefault((name, place), (Probe(tag, kind, options), place))
    return _stages[name, place]


def _describe(adapter: Any, call: Call, what: str, place: str) -> None:
    if place and call.lanes and call.lanes[0].fresh:
        call.probe.guarded("its store", adapter.describe, call.probe.tag, f"{what} at {place}")


class _Pass(Cursor):
    """One reader's batches. As a context manager, it measures one read."""

    # fmt: off
    __slots__ = (
        "_adapter", "_body", "_drives", "_file", "_is_alone", "_loop", "_number", "_place",
        "_thread", "open_calls",
    )
    # fmt: on

    def __init__(self, adapter: Any, name: str, user: FrameType, source: Any) -> None:
        self._file = _objects.get(id(source)) or table_files.name_of(adapter.file_of(source))
        options = adapter.options | {"lines": False}
        probe, self._place = _stage(name, naming.place_of(user), Kind.ITERATOR, options)
        super().__init__(probe, None, ends=StopIteration)
        self._adapter, self._number = adapter, 0
        self._loop: Loop | None = None
        self._drives = False  # whether the loop takes one of its batches for each turn
        self._is_alone = True  # whether it does so from no other reader
        self._body: tuple[Loop, Probe, str] | None = None  # the latest loop, and its stage
        self._thread = this_thread()
        self.open_calls: dict[object, Any] = {}  # by thread

    def __enter__(self) -> Callable[[Any], Any]:
        state, frame = this_thread(), sys._getframe(1)
        try:
            self._end_turn(state, frame)
        except Exception as error:
            self.probe.complain("measuring", error)
        if state.turn:
            state.turn.drop_if_left(frame)
        table_files.show(state, self.probe, self._file)
        if lane := self.hot_lanes.get(state.context):
            call: Any = HotCall(self.probe, state, lane, self.index)
            self.index += 1
        else:
            call = self._call()
        try:
            call.begin(True) if self.first else call.begin()
            self.open_calls[state] = call
        except BaseException:
            call.close()
            raise
        return self._took

    def _took(self, element: Any) -> Any:
        call = self.open_calls[this_thread()]
        if not self.first:
            call.complete(element)
            call.close()
            return element
        call.stop()
        if self._place:
            _reading.add(self)
            _describe(self._adapter, call, "the reader", self._place)
        self._produce(call, element)
        return element

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call = self.open_calls.pop(state := this_thread())
        if error is not None:
            self._abort(call, error, (self._file,))
            if self.ended:
                _reading.discard(self)
        elif self._loop and self._adapter.options:
            try:
                self._begin_turn(state, self._loop)
            except Exception as failure:
                self.probe.complain("measuring", failure)

    def is_feeding(self) -> bool:
        """Whether the running code may be working on its batches."""
        if self._thread is not this_thread():
            return True
        return self._loop.is_running() if self._loop else _is_in_loop()

    def _end_turn(self, state: ThreadState, frame: FrameType) -> None:
        """A read begins, so the loop's body has ended. This also finds the loop that reads."""
        self._number = self._number or next(_numbers)
        if state.open_stage:
            self._loop = None
            return
        while (turn := state.turn) and not turn.loop.is_running(frame):
            turn.finish(counts=False)
        is_own = turn and turn.reader == self._number
        # A reader that has been read often without a loop to time isn't searched for again.
        if not is_own and (self._loop or self.index < _MANY_TURNS):
            loop = reading_loop()
            self._loop = None if loop is None or loop[1:] in _brief else loop
            self._drives = bool(loop and loop.is_advancing())
        elif is_own and not self._drives:
            self._drives = turn.loop.is_while()
        self._is_alone = is_own or not (turn and turn.loop == self._loop)
        if turn and (is_own or turn.loop == self._loop):  # Otherwise this loop is nested in that.
            # Of readers side by side, the earlier one ends a turn that the later one began.
            turn.finish(self._number <= turn.reader)
            lane = turn.lane
            if lane and lane.seen >= _MANY_TURNS and lane.spent < lane.seen * _BRIEF_TURN:
                _brief.add(turn.loop[1:])
                self._loop, tag = None, turn.call.probe.tag
                note = f"{quoted(tag)} is so brief that only its first turns count."
                self._adapter.describe(tag, note=note)

    def _begin_turn(self, state: ThreadState, loop: Loop) -> None:
        if not self._body or self._body[0] is not loop:
            place = f"{os.path.basename(loop.file)}:{loop.lines.start}"
            options = {"size": None, "lines": self._adapter.options["lines"]}
            self._body = loop, *_stage("loop body", place, Kind.SPAN, options)
        _, probe, place = self._body
        table_files.show(state, probe, file := self._file if self._is_alone else None)
        turn = Turn(probe, state, loop, self._number, self.index - 1)
        if self._drives:
            turn.show(file)
        call = turn.call
        if isinstance(call, Call) and call.lanes and call.lanes[0].fresh:
            call.lanes[0].handle.add(loop.section)
            _describe(self._adapter, call, "the code of the loop", place)


class _Write:
    """One write. Its element is the table that is written."""

    __slots__ = ("_adapter", "_call", "_stage", "_table")

    def __init__(self, adapter: Any, stage: Stage, table: Table) -> None:
        self._adapter, self._stage, self._table = adapter, stage, table

    def __enter__(self) -> Callable[[Any], Any]:
        probe, state = self._stage[0], this_thread()
        if state.turn:
            state.turn.drop_if_left(sys._getframe(1))
        lane = probe.hot_lanes.get(state.context)
        call = self._call = HotCall(probe, state, lane, None) if lane else Call(probe)
        try:
            call.begin()
        except BaseException:
            call.close()
            raise
        return _same

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call = self._call
        try:
            if error is not None:
                call.abort(error)
            elif isinstance(call, HotCall):
                call.complete(*self._table)
            else:
                call.stop()
                _describe(self._adapter, call, "the writer", self._stage[1])
                call.produce(self._table[0])
        finally:
            del self._table
            call.close()


def _same(result: Any) -> Any:
    return result


def openers(adapter: Any, _: str, user: FrameType, args: Any, kwargs: Any) -> None:
    if name := table_files.name_of(args[1] if args[1:] else kwargs.get("source")):
        _keep(args[0], name)


def readers(adapter: Any, _: str, user: FrameType | None, args: Any, kwargs: Any) -> Any:
    """Once the user has read from a reader, a library's reads from it count too."""
    reader = args[0]
    if known := _objects.get(id(reader)):
        return None if this_thread() in known.open_calls else known
    if not user or reader in wrapper.originals:  # What `watch` has made is a stage already.
        return None
    return _keep(reader, _Pass(adapter, adapter.reader_name(reader), user, reader))


def generators(adapter: Any, name: str, user: FrameType, args: Any, kwargs: Any) -> Any:
    start = now()

    def watched(result: Any) -> Any:
        if type(result).__name__ != "generator":  # Cython has a class of its own.
            return result
        seconds = now() - start
        one = _Pass(adapter, name, user, args[0] if args else None)
        one.carried = seconds  # A query runs before its first batch is asked for.
        batches = adapter.disguised(_batches)(result, one)
        batches.__name__, batches.__qualname__ = result.__name__, result.__qualname__
        return batches

    return contextlib.nullcontext(watched)


def _batches(source: Generator[Any, None, None], one: _Pass) -> Iterator[Any]:
    held = []  # The batch is taken out as it is yielded, so that the loop can free it.
    try:
        while True:
            try:
                with one as took:
                    held.append(took(next(source)))
            except StopIteration:
                return
            yield held.pop()
    finally:
        source.close()


def writers(adapter: Any, _: str, user: FrameType, args: Any, kwargs: Any) -> Any:
    """A writer is a stage if it is used in a loop, or while a reader is being read."""
    writer, stage = args[0], _objects.get(id(args[0]))
    if not stage and (_reading or _is_in_loop()):
        stage = _keep(writer, _output(adapter, type(writer).__name__, user))
    table = _table(args[1:], kwargs)
    return _Write(adapter, stage, table) if stage and table else None


def saves(adapter: Any, name: str, user: FrameType, args: Any, kwargs: Any) -> Any:
    """Programs also save results and logs, so this is a stage only while a reader is being read."""
    if not (table := _table(args, kwargs)):
        return None
    stage = _stages.get((name, naming.place_of(user)))
    if not (stage or any(one.is_feeding() for one in list(_reading))):
        return None
    if not stage or this_thread().open_stage:
        stage = _output(adapter, name, user)
    return _Write(adapter, stage, table)


def _output(adapter: Any, name: str, user: FrameType) -> Stage:
    return _stage(name, naming.place_of(user), Kind.SPAN, adapter.options | {"lines": False})


def _table(args: Any, kwargs: Any) -> Table | None:
    for one in (*args, *kwargs.values()):
        if (rows := measure.table_rows(one)) is not None:
            return one, rows
    return None


def _is_in_loop() -> bool:
    return any(map(lines_of_loop, filter(naming.is_users, callers.frames())))
