"""Finds the random generators that a dataset and its transforms own, and follows their states.

It only reads states, and draws from copies.
"""

from __future__ import annotations

import copy
import functools
import pickle
import random
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pipestats.measure.fingerprint import digest
from pipestats.wrap.wrapper import innermost

_MOST_OBJECTS, _MOST_ITEMS, _MOST_GENERATORS = 2000, 64, 16
_METHODS = ("__getitem__", "__call__", "forward")
_WORDS_PER_SECOND = 5e8  # No generator is quicker, so a batch's time bounds what it has drawn.
_CHUNK = 2**14


class Owned(NamedTuple):
    generator: Any
    name: str  # such as `Noise.rng`
    transform: Any  # the callable that holds it, or None for the dataset itself


def _is_generator(value: Any) -> bool:
    kinds = [random.Random, sys.modules["torch"].Generator]
    if "numpy.random" in sys.modules:
        kinds += [np.random.Generator, np.random.RandomState]
    return issubclass(type(value), tuple(kinds)) and not isinstance(value, random.SystemRandom)


def owned(dataset: Any) -> list[Owned]:
    """It reads dictionaries and closures only, so none of the user's code runs."""
    found, pending = [], [Owned(dataset, type(dataset).__name__, None)]
    seen = {id(dataset)}
    for holder, name, transform in pending:
        for label, value in _held(holder):
            value = innermost(value)
            if id(value) in seen or type(value) in (int, float, str, bytes, bool, type(None)):
                continue
            seen.add(id(value))
            path = name if label is None else f"{name}.{label}"
            if _is_generator(value):
                found.append(Owned(value, path, transform))
            elif len(pending) < _MOST_OBJECTS and not isinstance(value, type | ModuleType):
                own = value.__name__ if type(value) is FunctionType else type(value).__name__
                is_transform = callable(value) and not _is_dataset(value)
                plain = type(value) in (list, tuple, dict)
                pending.append(
                    Owned(value, path if plain else own, value if is_transform else transform)
                )
    return found[:_MOST_GENERATORS]


def _is_dataset(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch.utils.data"].Dataset)


def _held(holder: Any) -> Iterator[tuple[str | None, Any]]:
    cls = type(holder)
    if cls in (list, tuple) or issubclass(cls, dict):
        items = dict.values(holder) if issubclass(cls, dict) else holder
        yield from ((None, item) for item in (items if len(items) <= _MOST_ITEMS else ()))
    elif cls is FunctionType:
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells if "empty" not in repr(cell))
        yield from _globals(holder)
    elif cls is MethodType:
        yield None, holder.__self__
    elif cls is functools.partial:
        yield from ((None, part) for part in (holder.func, holder.args, holder.keywords))
    elif cls.__dictoffset__:
        yield from list(object.__getattribute__(holder, "__dict__").items())[:_MOST_ITEMS]
        for name, value in list(vars(cls).items()):
            if _is_generator(value):
                yield name, value
            elif name in _METHODS and type(method := getattr(value, "own", value)) is FunctionType:
                yield from _globals(method)


def _globals(function: FunctionType) -> Iterator[tuple[str, Any]]:
    named = ((name, function.__globals__.get(name)) for name in function.__code__.co_names)
    return ((name, value) for name, value in named if _is_generator(value))


class State:
    """A generator's state at one moment."""

    def __init__(self, generator: Any) -> None:
        self._bits: Any = None
        self._stream: object = None  # It stays the same until the generator is seeded anew.
        if isinstance(generator, random.Random):
            *key, position = random.Random.getstate(generator)[1]
            words = {"key": np.array(key, np.uint32), "pos": position}
            self._bits = {"bit_generator": "MT19937", "state": words}
        elif isinstance(generator, sys.modules["torch"].Generator):
            self._stream = generator.initial_seed()
            self.hash = digest(np.from_dlpack(generator.get_state()).tobytes())
            return
        elif hasattr(generator, "bit_generator"):
            self._bits = generator.bit_generator.state
        else:
            self._bits = generator.get_state(legacy=False)
        self._stream = self._bits["state"].get("inc")
        self.hash = digest(pickle.dumps(self._bits))

    def leads_to(self, later: State, seconds: float) -> bool:
        """Whether drawing for this long, and no seeding, can have led to the other state."""
        if self.hash == later.hash or self._stream != later._stream:
            return False
        if self._stream is not None:
            return True
        source, wanted = self._copy(), later._copy().random_raw(2)
        for _ in range(int(seconds * _WORDS_PER_SECOND) // _CHUNK + 2):
            ahead = copy.copy(source).random_raw(_CHUNK + 1)
            if ((ahead[:-1] == wanted[0]) & (ahead[1:] == wanted[1])).any():
                return True
            source.random_raw(_CHUNK, output=False)
        return False

    def _copy(self) -> Any:
        bits = getattr(np.random, self._bits["bit_generator"])(0)
        bits.state = self._bits
        return bits
