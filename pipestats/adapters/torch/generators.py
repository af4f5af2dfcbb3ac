"""Finds the random generators that a dataset and its transforms own, and follows their states.

It only reads states, and draws from copies.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pipestats.adapters.torch.referred import names_in
from pipestats.measure.fingerprint import digest
from pipestats.wrap.wrapper import innermost

_MOST_OBJECTS, _MOST_ITEMS, _MOST_GENERATORS = 2000, 64, 16
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
_LIBRARIES = ("builtins", "torch", "typing")  # Their classes are large, and hold no generator.
_PLAIN = frozenset({int, float, str, bytes, bool, type(None)})
_WORDS_PER_SECOND = 5e8  # No generator is quicker, so a batch's time bounds what it has drawn.
_MOST_WORDS = 2**24  # A search through this many draws takes about a tenth of a second.
_CHUNK = 2**14
_DRAWS = re.compile(r"choices?|rand(int|range)|integers|multinomial|\w*resampl\w*", re.IGNORECASE)
_DRAWS_NO_SOURCE = re.compile("shuffl|transform|augment|preprocess", re.IGNORECASE)


class Owned(NamedTuple):
    generator: Any
    name: str  # such as `Noise.rng`
    transforms: tuple[Any, ...]  # the callables that hold it, from the innermost outwards


def _is_generator(value: Any) -> bool:
    kinds = random.Random, np.random.Generator, np.random.RandomState
    is_one = issubclass(type(value), (*kinds, sys.modules["torch"].Generator))
    return is_one and not issubclass(type(value), random.SystemRandom)


def owned(dataset: Any) -> list[Owned]:
    """It reads dictionaries and closures only, so none of the user's code runs."""
    found, pending = [], [Owned(dataset, type(dataset).__name__, ())]
    seen, base = {id(dataset)}, sys.modules["torch.utils.data"].Dataset
    for holder, name, transforms in pending:
        for label, value in _held(holder):
            if type(value) in _PLAIN or id(value := innermost(value)) in seen:
                continue
            seen.add(id(value))
            cls, path = type(value), name if label is None else f"{name}.{label}"
            if _is_generator(value):
                found.append(Owned(value, path, transforms))
            elif len(seen) > _MOST_OBJECTS:
                return found[:_MOST_GENERATORS]
            elif cls in (list, tuple, dict, MethodType, BuiltinMethodType):
                pending.append(Owned(value, path, transforms))
            elif not issubclass(cls, type | ModuleType):
                own = (value,) if callable(value) and not issubclass(cls, base) else ()
                title = value.__name__ if cls is FunctionType else cls.__name__
                pending.append(Owned(value, title, own + transforms))
    return found[:_MOST_GENERATORS]


def resamples(stream: Any) -> bool:
    """Whether the names in the code that iterates it suggest draws with replacement."""
    pending, seen = [("", stream)], set[int]()
    for label, value in islice(pending, _MOST_OBJECTS):
        if type(value) in _PLAIN or id(value := innermost(value)) in seen:
            continue
        seen.add(id(value))
        cls, names = type(value), list[str]()
        title = value.__name__ if cls is FunctionType else cls.__name__
        if issubclass(cls, type | ModuleType) or _DRAWS_NO_SOURCE.search(f"{label} {title}"):
            continue
        pending += [(name or "", part) for name, part in _held(value)]
        if cls is FunctionType:
            names = names_in(value.__code__)
            pending += [
                (n, f) for n in names if type(f := value.__globals__.get(n)) is FunctionType
            ]
        elif cls.__module__.partition(".")[0] not in _LIBRARIES:
            pending += _iterating_methods(cls)
        if any(map(_DRAWS.fullmatch, (title, *names))):
            return True
    return False


def _iterating_methods(cls: type) -> list[tuple[str, Any]]:
    """`__iter__`, `__next__` and the methods that they name."""
    methods = {n: f for base in cls.__mro__[::-1] for n, f in vars(base).items()}
    found = {name: methods.get(name) for name in ("__iter__", "__next__")}
    for method in (pending := list(found.values())):
        for name in names_in(method.__code__) if type(method) is FunctionType else ():
            if name not in found and type(methods.get(name)) is FunctionType:
                pending.append(found.setdefault(name, methods[name]))
    return list(found.items())


def _held(holder: Any) -> Iterator[tuple[str | None, Any]]:
    cls = type(holder)
    if cls in (list, tuple) or issubclass(cls, dict):
        items = dict.values(holder) if issubclass(cls, dict) else holder
        yield from [(None, item) for item in (items if len(items) <= _MOST_ITEMS else ())]
    elif cls is FunctionType:
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
        yield from _globals(holder)
    elif cls in (MethodType, BuiltinMethodType):
        yield None, holder.__self__
    elif cls is functools.partial:
        yield from ((None, part) for part in (holder.func, holder.args, holder.keywords))
    elif cls.__dictoffset__:
        yield from list(islice(object.__getattribute__(holder, "__dict__").items(), _MOST_ITEMS))
        yield from _of_class(cls)


def _of_class(cls: type) -> list[tuple[str, Any]]:
    found = []
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    for name, value in [entry for base in bases for entry in vars(base).items()]:
        if name in _METHODS and type(method := getattr(value, "own", value)) is FunctionType:
            found += _globals(method)
        elif _is_generator(value):
            found.append((name, value))
    return found


def _globals(function: FunctionType) -> list[tuple[str, Any]]:
    named = ((name, function.__globals__.get(name)) for name in function.__code__.co_names)
    return [(name, value) for name, value in named if _is_generator(value)]


class State:
    """A generator's state at one moment."""

    def __init__(self, generator: Any) -> None:
        self._bits: Any = None  # the state, as one of numpy's bit generators takes it
        self._seed = None
        if isinstance(generator, random.Random):
            *key, position = random.Random.getstate(generator)[1]
            words = {"key": np.array(key, np.uint32), "pos": position}
            self._bits = {"bit_generator": "MT19937", "state": words}
        elif isinstance(generator, np.random.Generator):
            self._bits = generator.bit_generator.state
        elif isinstance(generator, np.random.RandomState):
            self._bits = generator.get_state(legacy=False)
        elif generator.device.type == "cpu":
            self._seed = generator.initial_seed()
        seeded = self._seed is not None
        whole = np.from_dlpack(generator.get_state()).tobytes() if seeded else self._bits
        self.hash = digest(pickle.dumps(whole))

    def leads_to(self, later: State, seconds: float, searches: int = 1) -> bool:
        """Whether drawing for this long, and no seeding, can have led to the other state."""
        if self.hash == later.hash:
            return False
        if self._bits is None:
            return bool(self._seed == later._seed)
        if not hasattr(np.random, self._bits["bit_generator"]):  # It is another library's.
            return False
        words = int(seconds * _WORDS_PER_SECOND) + _CHUNK
        if "inc" in self._bits["state"]:
            return self._jumps_to(later, words)
        return self._draws_to(later, min(words, _MOST_WORDS // searches))

    def _jumps_to(self, later: State, words: int) -> bool:
        """A jump of 2**n flips bit n of a PCG's state and no lower one, so few jumps are tried."""
        source, wanted = self._copy(), later._bits["state"]
        for bit in range(words.bit_length()):
            if (source.state["state"]["state"] ^ wanted["state"]) >> bit & 1:
                source.advance(1 << bit)
        return bool(source.state["state"] == wanted)

    def _draws_to(self, later: State, words: int) -> bool:
        source, (first, second) = self._copy(), later._copy().random_raw(2)
        drawn = source.random_raw(1)
        for _ in range(words // _CHUNK + 1):
            drawn = np.concatenate([drawn[-1:], source.random_raw(_CHUNK)])
            if second in drawn[1:][drawn[:-1] == first]:
                return True
        return False

    def _copy(self) -> Any:
        bits = getattr(np.random, self._bits["bit_generator"])(0)
        bits.state = self._bits
        return bits
