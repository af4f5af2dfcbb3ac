"""Which tag a DataLoader gets under `run`, and how the report describes it."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipestats.adapters import naming

_MOST_SPLITS = 8  # So many loaders from one place may be a dataset's splits, if they live at once.

Place = tuple[str, ...]  # The user's files and lines on the stack, innermost first.


@dataclass
class _Group:
    tag: str
    made: object  # Where its loaders were made, and of what kind they are.
    settings: object
    latest: Callable[[], Any]
    parts: dict[str, str]  # of its description
    count: int = 1


class Tags:
    """Loaders that one place in the code makes one after another share a tag."""

    def __init__(self, describe: Callable[..., None]) -> None:
        self._describe = describe
        self._groups: list[_Group] = []
        # These go by id, since a subclass may define equality.
        self._group_of: dict[int, _Group] = {}
        self._made: dict[int, tuple[Place, dict[str, str]]] = {}
        self._alive: Counter[Place] = Counter()

    def made(self, loader: Any, named: bool = True) -> tuple[Place, dict[str, str]]:
        key = id(loader)
        if key not in self._made:
            place = naming.users_lines()
            self._made[key] = place, naming.naming() if named else {}
            self._alive[place] += 1
            weakref.finalize(loader, self._forget, key).atexit = False
        return self._made[key]

    def _forget(self, key: int) -> None:
        self._group_of.pop(key, None)
        self._alive[self._made.pop(key)[0]] -= 1

    def of(self, loader: Any) -> str:
        key = id(loader)
        group = self._group_of.get(key) or self._group_of.setdefault(key, self._choose(loader))
        self._describe(group.tag, **group.parts)
        return group.tag

    def _choose(self, loader: Any) -> _Group:
        (place, names), kind = self.made(loader, named=False), loader.dataset.__class__.__name__
        read = "".join(f", first read at {line}" for line in naming.users_lines()[:1])
        what = f"{kind}{_length(loader)}{read}"
        # Training and validation often share a line, but seldom a name or a kind of sampler.
        made = place, kind, type(getattr(loader, "sampler", None)), names.get("purpose")
        sizes = (getattr(loader, name, None) for name in ("batch_size", "num_workers"))
        settings = what, names.get("purpose"), *sizes
        many = self._alive[place] > _MOST_SPLITS
        for group in self._groups:
            free = group.latest() is None
            if (group.made == made and (free or many)) or (group.settings == settings and free):
                group.latest, group.count = weakref.ref(loader), group.count + 1
                if group.settings != settings or "loaders" in group.parts["what"].split():
                    group.parts["what"] = f"{group.count:,} loaders of {kind}{read}"
                return group
        tag = f"loader{len(self._groups) + 1 if self._groups else ''}"
        group = _Group(tag, made, settings, weakref.ref(loader), {"what": what, **names})
        self._groups.append(group)
        return group


def _length(loader: Any) -> str:
    data = sys.modules["torch.utils.data"]
    if type(getattr(loader, "sampler", None)) in (data.RandomSampler, data.SequentialSampler):
        try:
            return f" of {len(loader.dataset):,}"
        except Exception:  # These samplers ask for the length too, and will raise themselves.
            pass
    return ""
