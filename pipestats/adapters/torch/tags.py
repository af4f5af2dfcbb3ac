"""Which tag a DataLoader gets under `run`, and how the report describes it."""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

_LIBRARIES = tuple(
    os.sep + name + os.sep
    for name in ("site-packages", "dist-packages", "pipestats" + os.sep + "adapters")
)
_MOST_SPLITS = 8  # So many loaders from one place may be a dataset's splits, if they live at once.

Place = tuple[tuple[str, int], ...]  # The user's files and lines on the stack, innermost first.


@dataclass
class _Group:
    tag: str
    made: object  # Where its loaders were made, and of what kind they are.
    settings: object
    latest: Callable[[], Any]
    count: int = 1


class Tags:
    """Loaders that one place in the code makes one after another share a tag."""

    def __init__(self, found: dict[str, str]) -> None:
        self._found = found
        self._groups: list[_Group] = []
        # These go by id, since a subclass may define equality.
        self._tags: dict[int, str] = {}
        self._places: dict[int, Place] = {}
        self._alive: Counter[Place] = Counter()

    def made(self, loader: Any) -> Place:
        key = id(loader)
        if key not in self._places:
            self._places[key] = place = _place()
            self._alive[place] += 1
            weakref.finalize(loader, self._forget, key).atexit = False
        return self._places[key]

    def _forget(self, key: int) -> None:
        self._tags.pop(key, None)
        self._alive[self._places.pop(key)] -= 1

    def of(self, loader: Any) -> str:
        return self._tags.get(id(loader)) or self._tags.setdefault(id(loader), self._choose(loader))

    def _choose(self, loader: Any) -> str:
        place, name = self.made(loader), loader.dataset.__class__.__name__
        read = "".join(f", first read at {os.path.basename(f)}:{n}" for f, n in _place()[:1])
        description = f"{name}{_length(loader)}{read}"
        # Training and validation often share a line, but seldom a kind of sampler.
        made = place, name, type(getattr(loader, "sampler", None))
        settings = description, *(getattr(loader, n, None) for n in ("batch_size", "num_workers"))
        many = self._alive[place] > _MOST_SPLITS
        for group in self._groups:
            free = group.latest() is None
            if (group.made == made and (free or many)) or (group.settings == settings and free):
                group.latest, group.count = weakref.ref(loader), group.count + 1
                if group.settings != settings or "loaders" in self._found[group.tag].split():
                    self._found[group.tag] = f"{group.count:,} loaders of {name}{read}"
                return group.tag
        tag = f"loader{len(self._groups) + 1 if self._groups else ''}"
        self._groups.append(_Group(tag, made, settings, weakref.ref(loader)))
        self._found[tag] = description
        return tag


def _place() -> Place:
    frame: FrameType | None = sys._getframe(1)
    found = []
    while frame:
        file = frame.f_code.co_filename
        if not any(library in file for library in _LIBRARIES):
            found.append((file, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def _length(loader: Any) -> str:
    data = sys.modules["torch.utils.data"]
    if type(getattr(loader, "sampler", None)) in (data.RandomSampler, data.SequentialSampler):
        try:
            return f" of {len(loader.dataset):,}"
        except Exception:  # These samplers ask for the length too, and will raise themselves.
            pass
    return ""
