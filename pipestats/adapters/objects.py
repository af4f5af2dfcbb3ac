"""Makes stages of a pipeline whose steps are objects that read from one another.

The objects stay as they are, since their library checks their types, walks them and pickles them.
Their classes' methods are patched instead, and look each object's stage up by its id.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from pipestats.adapters.base import Adapter
from pipestats.adapters.steps import known_version, light_options, tags_of
from pipestats.aggregators import default_aggregator
from pipestats.notices import MAX_NAME_LENGTH
from pipestats.stats import Kind, Role
from pipestats.stats.settings import Tuning
from pipestats.store import this_thread
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.hot_path import measured_next
from pipestats.wrap.probe import Probe
from pipestats.wrap.wrapper import innermost


@dataclass
class Step:
    """What a library says of one of its objects."""

    target: Any
    name: str | None  # A step without one is no stage, and its time counts in the next step's.
    inputs: Sequence[Any] = ()
    kind: Kind = Kind.ITERATOR  # PREFETCH means that workers read its inputs.
    tuning: Tuning | None = None
    reader: Step | None = None  # the next step that is a stage
    tag: str | None = None


class Stage(Cursor):
    """A step's cursor, which also serves the hot path as the wrapper."""

    __slots__ = ("_pipestats", "consumer", "inner")

    def __init__(self, probe: Probe, function: Any, consumer: str | None = None) -> None:
        """`consumer` is the stage that waits for this one on a queue."""
        ends = None if probe.kind in (Kind.ITEM, Kind.CALL) else StopIteration
        super().__init__(probe, None, function, ends)
        self._pipestats, self.consumer = self, consumer
        self.inner: Stage | None = None  # A whole pipeline's stage runs its last step's.

    def call(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        """A thread's first call comes this way, so the hot path needn't know the consumer."""
        state = this_thread()
        if self.consumer and state.context.tag is None and state.role != Role.MAIN:
            state.consumer = self.consumer
        return super().call(function, args, kwargs)


class _UsersMethod(functools.partial):  # type: ignore[type-arg]
    """A patch that is pickled as the original, since cloudpickle may send its whole class."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((vars(self)["__wrapped__"],), 0)


class Pipelines:
    """One library's pipelines, for as long as its adapter is installed."""

    library: str
    package: str
    word: str  # the tag of its first pipeline
    reads: str  # the method that gives a stream's next element

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.stages: dict[int, Any] = {}  # by the object's id
        self._references: dict[int, Any] = {}
        self._originals: dict[str, dict[type, Any]] = {}  # by method, and then by exact class
        self._patches: dict[tuple[type, str], Any] = {}
        self._probes: dict[tuple[str, Kind], Probe] = {}
        self._ours: set[str | None] = set()  # the steps' tags
        self._is_known = True
        adapter.on_uninstall(self._close)

    def _close(self) -> None:
        """A patch that the library has wrapped in turn stays, and from now on passes calls on."""
        tables: list[dict[Any, Any]] = [*self._originals.values(), self.stages, self._references]
        for table in tables:
            table.clear()

    def step(self, target: Any) -> Step:
        """It may raise for a version that isn't known."""
        raise NotImplementedError

    def cover(self, cls: type) -> None:
        """Call `patch` for each of the class's methods that matters."""
        raise NotImplementedError

    def cover_all(self, base: Any) -> None:
        """Cover the subclasses that there are, and later ones as they get an instance."""
        create, pending = base.__init__, base.__subclasses__()

        @functools.wraps(create)
        def initialize(target: Any, /, *args: Any, **kwargs: Any) -> None:
            self.cover(type(target))
            create(target, *args, **kwargs)

        self.adapter.replace(base, "__init__", initialize)
        for cls in pending:
            pending += cls.__subclasses__()
            if not cls.__abstractmethods__:
                self.cover(cls)

    def patch(self, cls: type, name: str, make: Callable[[Any, dict[type, Any]], Any]) -> None:
        """`make` gets the original, and a table that tells a call through `super()` from others."""
        originals = self._originals.setdefault(name, {})
        if cls in originals:
            return
        owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
        original = self._patches.get((owner, name))
        if original is None and type(original := vars(owner).get(name)) is FunctionType:
            self._patches[owner, name], method = original, make(original, originals)
            if owner.__module__.partition(".")[0] != self.package:
                method = _UsersMethod(method)
            self.adapter.replace(owner, name, functools.update_wrapper(method, original))
        originals[cls] = original if (owner, name) in self._patches else None

    def reading(self, original: Any, originals: Any) -> Any:
        """The patch for `reads`."""
        stages = self.stages

        def read(target: Any) -> Any:
            if original is not originals.get(type(target)):
                return original(target)
            try:
                stage = stages[id(target)]
            except KeyError:
                self.find(target)
                stage = stages.get(id(target))
            return original(target) if stage is None else measured_next(stage)

        return read

    def find(self, root: Any, reader: Step | None = None) -> list[Step]:
        """Make stages of the object and of all that it reads. `reader` is a stage that reads it."""
        state, steps = this_thread(), None
        caller = reader.tag if reader else state.context.tag or state.consumer
        if self._is_known:
            with known_version(self.library):
                steps = list(self._walk(root, reader))
        if steps is None:
            self._is_known, steps = False, [Step(root, None, kind=self.kind_of(root))]
        named, whole = [step for step in steps[::-1] if step.name], None
        names = [str(step.name) for step in named]
        if caller in self._ours:  # Such a step may read many equal pipelines, as one per file.
            tags, seen = [], Counter[str]()
            for name in names:
                seen[name] += 1
                number = f"#{seen[name]}" if seen[name] > 1 else ""
                tags.append(f"{caller}/{name}{number}"[-MAX_NAME_LENGTH:])
        elif named or (not self._is_known and state.role == Role.MAIN):
            what = f"a {self.library} pipeline"
            whole, tags = tags_of(self.adapter, self.identity(steps), self.word, names, what)
        for step, tag in zip(named, tags if named else (), strict=True):
            step.tag = tag
        self._ours.update(step.tag for step in named)
        last = named[-1] if named else steps[0]
        tunes = bool(whole) or caller in self._ours  # In a DataLoader, its own workers serve.
        for step in steps[::-1]:
            stage = self._stage(step, whole if step is last else None, tunes)
            self.keep(step, stage, step.reader.tag if step.reader else caller)
        return steps

    def _walk(self, root: Any, reader: Step | None) -> Iterator[Step]:
        pending, seen = [(root, reader)], set()
        while pending:
            target, reader = pending.pop()
            while target is not innermost(target):  # The user has made it a stage too.
                cursor = target._pipestats
                wrapper = Step(target, None, reader=reader, tag=cursor.probe.tag)
                target, reader = cursor.target, wrapper
            if (mark := (id(target), id(reader))) in seen or self._is_behind(reader, target):
                continue
            seen.add(mark)
            step = self.step(target)
            step.reader = reader
            if not self._original(step):
                step.name = None
            yield step
            pending += [(one, step if step.name else reader) for one in step.inputs]

    def _is_behind(self, reader: Step | None, target: Any) -> bool:
        """A user's own step may refer to one that reads it."""
        while reader and reader.target is not target:
            reader = reader.reader
        return reader is not None

    def _original(self, step: Step) -> Any:
        self.cover(cls := type(step.target))
        name = "__getitem__" if step.kind == Kind.ITEM else self.reads
        return self._originals.get(name, {}).get(cls)

    def _stage(self, step: Step, whole: str | None, tunes: bool) -> Stage | None:
        if not (step.tag or whole):
            return None
        # A strong reference would keep the object, and so its workers, alive.
        original, target = self._original(step), weakref.ref(step.target)
        function, stage = self.bound(step.kind, original, target), None
        if step.tag:
            queued = step.reader and step.reader.kind == Kind.PREFETCH and step.reader.tag
            is_source = str(step.name).startswith("source") or not step.inputs
            options = light_options(self.adapter.options, is_source and step.kind != Kind.PREFETCH)
            probe = self.probe(step.tag, step.kind, options, step.tuning if tunes else None)
            stage = self.stage(probe, function, queued or None)
        if whole:
            kind = Kind.ITEM if step.kind == Kind.ITEM else Kind.ITERATOR
            # It has no lines of its own, and while it is traced its steps can't be.
            inner, probe = stage, self.probe(whole, kind, self.adapter.options | {"lines": False})
            stage = self.stage(probe, self.through(inner) if inner else function, None)
            stage.inner = inner
        return stage

    def probe(
        self, tag: str, kind: Kind, options: dict[str, Any], tuning: Tuning | None = None
    ) -> Probe:
        probe = self._probes.get((tag, kind))
        aggregator = options.get("aggregator") or default_aggregator()
        if probe is None or probe.options["aggregator"][0] is not aggregator:
            probe = self._probes[tag, kind] = Probe(tag, kind, options)
        for handle in probe.handles if tuning else ():
            probe.guarded("its store", handle.add, tuning)
        return probe

    def keep(self, step: Step, stage: Any, caller: str | None) -> None:
        key = id(step.target)
        if key not in self._references:
            self._references[key] = weakref.ref(step.target, lambda _: self.forget(key))
        self.stages[key] = stage

    def forget(self, key: int) -> None:
        self._references.pop(key, None)
        known = self.stages.pop(key, None)
        for stage in known.values() if type(known) is dict else [known]:
            while stage:  # Its reference to itself would keep it until a garbage collection.
                stage._pipestats, stage = None, stage.inner

    def work_for(self, consumer: str) -> None:
        """This thread's pipelines feed that step of another process."""
        self._ours.add(consumer)
        this_thread().consumer = consumer

    # A library with steps that are read by index overrides the following.

    def stage(self, probe: Probe, function: Any, consumer: str | None) -> Stage:
        return Stage(probe, function, consumer)

    def kind_of(self, target: Any) -> Kind:
        return Kind.ITERATOR

    def identity(self, steps: list[Step]) -> Any:
        """What stays the same from one of the pipeline's passes to the next."""
        return next((step for step in steps if step.name), steps[0]).target

    def bound(self, kind: Kind, original: Any, target: Callable[[], Any]) -> Any:
        return lambda: original(target())

    def through(self, stage: Stage) -> Any:
        return functools.partial(measured_next, stage)
