"""The statistics of each field of a stage's elements."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from pipestats.stats import codec, sketches
from pipestats.stats.histogram import Histogram
from pipestats.stats.sections import Section

MOST_FIELDS = 2000  # of a stage
MOST_COUNTS = 1024  # With more distinct values than this, a field has no `counts`.
MOST_SHAPES = 32  # Further ones count under the shape (-1,).
TIME_TYPES = ("timestamp", "date")  # The names of such types begin with these.

K = TypeVar("K")

T = TypeVar("T")


def _added(parts: Iterable[Mapping[K, int]], sign: int = 1) -> dict[K, int]:
    """The first part, with the others added or taken away."""
    first, *others = parts
    total = dict(first)
    for part in others:
        for key, count in part.items():
            total[key] = total.get(key, 0) + sign * count
    return total if sign > 0 else {key: count for key, count in total.items() if count > 0}


@dataclass(frozen=True, repr=False)
class FieldStats:
    """One field. `min`, `max`, `mean`, `std` and quantiles are NaN without a finite number."""

    count: int = 0  # values, missing ones included
    nulls: int = 0
    nan: int = 0
    inf: int = 0
    finite: int = 0  # the numbers that the next four are about
    lowest: float = 0
    highest: float = 0
    center: float = 0.0
    squares: float = 0.0  # of the distances from the mean
    dtypes: dict[str, int] = field(default_factory=dict)  # The counts are of elements.
    shapes: dict[tuple[int, ...], int] = field(default_factory=dict)
    lengths: Histogram = field(default_factory=Histogram)  # of texts and sequences
    whole: dict[int, int] | None = field(default_factory=dict)  # It is None past MOST_COUNTS.
    levels: sketches.Levels = ()
    registers: bytes | None = b""  # None means that some values weren't looked at.

    @property
    def min(self) -> float:
        return self.lowest if self.finite else math.nan

    @property
    def max(self) -> float:
        return self.highest if self.finite else math.nan

    @property
    def mean(self) -> float:
        return self.center if self.finite else math.nan

    @property
    def std(self) -> float:
        """The population standard deviation."""
        return math.sqrt(self.squares / self.finite) if self.finite else math.nan

    @property
    def missing(self) -> int:
        return self.nulls + self.nan

    @property
    def counts(self) -> dict[int, int] | None:
        """How often each value came, for booleans and whole numbers with few values."""
        if not self.whole:
            return None
        convert = bool if set(self.dtypes) <= {"bool", "list[bool]"} else int
        return {convert(value): self.whole[value] for value in sorted(self.whole)}

    @property
    def distinct(self) -> int | None:
        """Within 5%. It is None for large arrays of floats, and for values that aren't read."""
        if self.registers is None:
            return None
        return (
            len(self.whole)
            if self.whole
            else min(sketches.distinct_in(self.registers or b"\0" * sketches.REGISTERS), self.count)
        )

    def quantile(self, q: float) -> float:
        """A value whose rank among the finite ones is within 2% of `q`."""
        if not 0 <= q <= 1:
            raise ValueError(f"q must be between 0 and 1, not {q}")
        if q in (0, 1) or not any(self.levels):
            return self.max if q == 1 else self.min
        points, shares = sketches.weighted(self.levels)
        return float(points[min(int(shares.searchsorted(q)), len(points) - 1)])

    def shares_at_most(self, bounds: Sequence[float]) -> list[float]:
        """For each bound, the share of the finite values that are at most that."""
        if not any(self.levels):
            return [0.0] * len(bounds)
        points, shares = sketches.weighted(self.levels)
        return list(map(float, np.append(0.0, shares)[points.searchsorted(bounds, "right")]))

    @classmethod
    def merged(cls, parts: Sequence[FieldStats]) -> FieldStats:
        if len(parts) < 2:
            return parts[0] if parts else cls()
        some = [part for part in parts if part.finite]
        finite, base = sum(part.finite for part in some), some[0].center if some else 0.0
        center = base + sum((p.center - base) * (p.finite / finite) for p in some)
        spread = sum(p.squares + p.finite * (p.center - center) * (p.center - center) for p in some)
        wholes, registers = [p.whole for p in parts], [p.registers for p in parts]
        whole = None if None in wholes else _added([one or {} for one in wholes])
        if whole is None or len(whole) > MOST_COUNTS:  # The counts no longer tell what is distinct.
            known = np.fromiter({value for one in wholes for value in one or ()}, np.float64)
            registers.append(sketches.registers_of(known.view(np.uint64)) if len(known) else b"")
            whole = None
        shapes = list(_added([part.shapes for part in parts]).items())
        names = ("count", "nulls", "nan", "inf")
        counts: dict[str, Any] = {name: sum(getattr(p, name) for p in parts) for name in names}
        others: list[Any] = [{(-1,): count} for _, count in shapes[MOST_SHAPES:]]
        return cls(
            **counts,
            finite=finite,
            lowest=min((part.lowest for part in some), default=0),
            highest=max((part.highest for part in some), default=0),
            center=center,
            squares=spread,
            dtypes=_added([part.dtypes for part in parts]),
            shapes=_added([dict(shapes[:MOST_SHAPES]), *others]),
            lengths=Histogram.merged([part.lengths for part in parts], 1),
            whole=whole,
            levels=sketches.merged_levels([part.levels for part in parts], finite),
            registers=None if None in registers else sketches.merged_registers(registers),  # type: ignore[arg-type]
        )

    def __sub__(self, earlier: FieldStats) -> FieldStats:
        """Extremes, quantiles and a large `distinct` can't be subtracted, and stay the whole's."""
        names = ("count", "nulls", "nan", "inf", "finite")
        counts = {name: getattr(self, name) - getattr(earlier, name) for name in names}
        finite, shift = counts["finite"], self.center - earlier.center
        center = self.center + shift * earlier.finite / finite if finite else 0.0
        between = earlier.finite * shift * shift + finite * (center - self.center) ** 2
        return replace(
            self,
            **counts,
            center=center,
            squares=max(self.squares - earlier.squares - between, 0.0) if finite else 0.0,
            dtypes=_added([self.dtypes, earlier.dtypes], -1),
            shapes=_added([self.shapes, earlier.shapes], -1),
            lengths=self.lengths - earlier.lengths,
            whole=self.whole and _added([self.whole, earlier.whole or {}], -1),
        )

    def encode(self) -> dict[str, Any]:
        plain = {name: codec.encode(getattr(self, name)) for name in _PLAIN}
        return plain | {
            "shapes": [[*shape, count] for shape, count in self.shapes.items()],
            "whole": None if self.whole is None else [[*self.whole], [*self.whole.values()]],
            "levels": [base64.b64encode(level).decode() for level in self.levels],
            "registers": None
            if self.registers is None
            else base64.b64encode(self.registers).decode(),
        }

    @classmethod
    def load(cls, name: str, data: Any, where: str) -> FieldStats:
        try:
            found = {n: codec.decode(data[n], kind, f"{where}.{n}") for n, kind in _PLAIN.items()}
            found |= {name: data[name] for name in ("lowest", "highest") if type(data[name]) is int}
            whole, registers = data["whole"], data["registers"]
            stats = cls(
                **found,
                shapes={tuple(map(int, row[:-1])): int(row[-1]) for row in data["shapes"]},
                whole=whole and dict(zip(map(int, whole[0]), map(int, whole[1]), strict=True)),
                levels=tuple(map(base64.b64decode, data["levels"])),
                registers=None if registers is None else base64.b64decode(registers),
            )
            sizes_fit = len(stats.registers or b"") in (0, sketches.REGISTERS)
            if sizes_fit and not any(len(level) % 8 for level in stats.levels):
                stats.lengths.check()
                if not stats.squares < 0 and len(stats.levels) < 100:
                    return stats
        except (TypeError, LookupError):
            pass
        raise ValueError(f"{where} has a wrong type or value")

    def __repr__(self) -> str:
        figures = ", ".join(f"{n}={getattr(self, n)}" for n in ("count", "missing", "min", "max"))
        return f"FieldStats({figures})"


_PLAIN: dict[str, Any] = {
    **dict.fromkeys(("count", "nulls", "nan", "inf", "finite"), int),
    **dict.fromkeys(("lowest", "highest", "center", "squares"), codec.AnyFloat),
    "dtypes": dict[str, int],
    "lengths": Histogram,
}


@dataclass(frozen=True)
class Fields(Section, name="fields"):
    by_path: dict[str, FieldStats] = field(default_factory=dict)

    @classmethod
    def merged(cls, parts: Sequence[Fields]) -> Fields:
        found = grouped_by_path(part.by_path for part in parts)
        return cls({path: FieldStats.merged(stats) for path, stats in found.items()})

    def since(self, earlier: Fields) -> Fields:
        old = earlier.by_path
        return Fields({p: new - old[p] if p in old else new for p, new in self.by_path.items()})


def grouped_by_path(parts: Iterable[Mapping[str, T]]) -> dict[str, list[T]]:
    """What the parts hold for each of the first MOST_FIELDS paths."""
    found: dict[str, list[T]] = {}
    for part in parts:
        for path, value in part.items():
            if path in found or len(found) < MOST_FIELDS:
                found.setdefault(path, []).append(value)
    return found
