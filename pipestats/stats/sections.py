"""Sections: a stage's richer statistics. The store, Snapshot and JSON treat them all alike."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from pipestats.stats import codec
from pipestats.stats.values import Finding

if TYPE_CHECKING:
    from typing_extensions import Self

_KEPT_FINDINGS = 16  # A stage keeps this many of its latest findings, beside its first.
_KEPT_ATTRIBUTES = 4

_classes: dict[str, type[Section]] = {}


class Section:  # It is no ABC, because on Python 3.10 an ABC refuses the keyword `name`.
    """Declare one as `class Mine(Section, name="mine")`. A dataclass needs only `merged`."""

    name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls.name, _classes[name] = name, cls

    @classmethod
    @abstractmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """Several workers' or several moments' values as one."""
        raise NotImplementedError

    @classmethod
    @functools.cache
    def empty(cls) -> Self:
        """One is shared, since a scrape asks each stage for many sections that it lacks."""
        return cls.merged([])

    def since(self, earlier: Self) -> Self:
        """What a window holds. A section that can't subtract keeps its whole value."""
        return self

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """The section with each worker's name changed, for one that holds such names."""
        return self

    def encode(self) -> Any:
        return codec.encode_fields(self)

    @classmethod
    def decode(cls, data: Any, where: str) -> Self:
        return codec.decode_fields(data, cls, where)  # type: ignore[no-any-return]

    @staticmethod
    def load(name: str, data: Any, where: str) -> Section:
        """Decode a section of any class, also one that this program hasn't declared."""
        several = isinstance(data, dict) and isinstance(data.get("unmerged"), list)
        parts = data["unmerged"] if several else [data]
        if (cls := _classes.get(name)) is None:
            return Unknown(tuple(parts))
        return cls.merged([cls.decode(part, where) for part in parts])


@dataclass(frozen=True)
class Unknown(Section, name=""):
    """Another program's section. Its parts are kept as they are, for a reader that knows it."""

    unmerged: tuple[Any, ...]

    @classmethod
    def merged(cls, parts: Sequence[Unknown]) -> Unknown:
        return cls(tuple(one for part in parts for one in part.unmerged))


@dataclass(frozen=True)
class Findings(Section, name="findings"):
    """Where NaN and Inf were seen: the first place and the latest ones, oldest first."""

    items: tuple[Finding, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence[Findings]) -> Findings:
        # A finding comes again once its element's key is known, and the later form wins.
        distinct = {(f.time, f.index, f.worker): f for part in parts for f in part.items}
        ordered = sorted(distinct.values(), key=lambda finding: finding.time)
        return cls((*ordered[:1], *ordered[1:][-_KEPT_FINDINGS:]))

    def since(self, earlier: Findings) -> Findings:
        last = earlier.items[-1].time if earlier.items else -1.0
        return Findings(tuple(f for f in self.items if f.time > last) or self.items[-1:])

    def renamed(self, rename: Callable[[str], str]) -> Findings:
        return Findings(tuple(replace(f, worker=rename(f.worker)) for f in self.items))


@dataclass(frozen=True)
class Touched(Section, name="touched"):
    """The latest attributes that were read from a wrapper before it saw an element."""

    names: tuple[str, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence[Touched]) -> Touched:
        names = dict.fromkeys(name for part in parts for name in part.names)
        return cls(tuple(names)[-_KEPT_ATTRIBUTES:])
