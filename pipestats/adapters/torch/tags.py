"""Which tag a DataLoader gets under `run`, and how the report describes it."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipestats import callers, process
from pipestats.adapters import naming
from pipestats.disk import directory, job
from pipestats.stats.text import plural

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
        self._by_dataset: dict[int, dict[str, str]] = {}  # the names of each one's loader
        self._alive: Counter[Place] = Counter()
        self._origins: Counter[object] = Counter()  # the groups from each line and variable

    def made(self, loader: Any, named: bool = True) -> tuple[Place, dict[str, str]]:
        key = id(loader)
        if key not in self._made:
            place = naming.users_lines()
            self._made[key] = place, naming.naming() if named else {}
            self._alive[place] += 1
            weakref.finalize(loader, self._forget, key).atexit = False
        return self._made[key]

    def built(self, loader: Any) -> None:
        """Lightning and accelerate make the user's loader anew, and its name passes to theirs."""
        names, dataset = self.made(loader)[1], vars(loader).get("dataset")
        key = id(dataset)
        if not any(map(naming.is_users, itertools.islice(naming.makers(), 1))):
            names.update(names or self._by_dataset.get(key) or _trainers_name())
        elif key in self._by_dataset:  # Of a dataset's several loaders, it could be any.
            self._by_dataset[key] = names if self._by_dataset[key] == names else {}
        else:
            with contextlib.suppress(TypeError):  # A list has no weak reference.
                weakref.finalize(dataset, self._by_dataset.pop, key, None).atexit = False
                self._by_dataset[key] = names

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
        tag = self._new_tag((place[:1], names.get("source")))
        group = _Group(tag, made, settings, weakref.ref(loader), {"what": what, **names})
        self._groups.append(group)
        return group

    def _new_tag(self, origin: object) -> str:
        """A host's ranks agree on it, since one of them may read a loader that the others don't."""
        self._origins[origin] += 1
        folder = job.path() if job.is_by_run() and process.rank() is not None else None
        owner, taken = (origin, self._origins[origin]), {group.tag for group in self._groups}
        tags = (f"loader{number if number > 1 else ''}" for number in itertools.count(1))
        free = (tag for tag in tags if tag not in taken)
        return next(tag for tag in free if not folder or directory.claim(folder, tag, owner))


def _trainers_name() -> dict[str, str]:
    """The method in which a trainer makes its own loader, such as `get_eval_dataloader`."""
    for frame in itertools.takewhile(lambda one: not naming.is_users(one), callers.frames()):
        name = frame.f_code.co_name
        if name.endswith("dataloader") and (purpose := naming.purpose_of(name)):
            return {"source": name, "purpose": purpose}
    return {}


def _length(loader: Any) -> str:
    data = sys.modules["torch.utils.data"]
    if type(getattr(loader, "sampler", None)) in (data.RandomSampler, data.SequentialSampler):
        try:
            return f" of {plural(len(loader.dataset), 'sample')}"
        except Exception:  # These samplers ask for the length too, and will raise themselves.
            pass
    return ""
