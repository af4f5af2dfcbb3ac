"""The changes in rows, schema, null shares and distributions between two snapshots."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pipestats.diagnosis.drift import effects, order
from pipestats.diagnosis.drift.effects import Samples
from pipestats.stats import FieldStats, Snapshot, StageStats
from pipestats.stats.fields import TIME_TYPES
from pipestats.stats.text import printable, quoted

_LEAST_ROWS = 0.1  # Rows must change by this share, in all and for each pass.
_STEADY_ELEMENTS = 5  # It takes this many elements to call a shape steady.
_DRAWS_PER_VECTOR = 16  # A vector in no order is probably a batch, but may be one noisy sample.
_MOST_SAMPLED = 100  # A shuffled baseline may be a sample of a file that is so many times as long.
_SAME_TYPES = {"int": "int64", "float": "float64", "str": "string", "bytes": "binary"}

Found = tuple[str, float, Any, Any, str]  # the aspect, the effect, both sides and the evidence


@dataclass(frozen=True)
class Change:
    tag: str
    field: str | None  # None for rows
    aspect: str  # "rows", "schema", "nulls", "values", "labels" or "lengths"
    effect: float  # the share of the rows, elements or values that differ
    before: Any
    after: Any
    message: str


def comparable(before: Snapshot, after: Snapshot) -> list[str]:
    """The stages that have fields on both sides."""
    return [tag for tag in after if after[tag].fields and tag in before and before[tag].fields]


def changes(before: Snapshot, after: Snapshot) -> list[Change]:
    """Each stage's change in rows, and the gravest change of each of its fields."""
    found, with_fields = [], comparable(before, after)
    for tag in (tag for tag in after if tag in before):
        old, new, passes = before[tag], after[tag], (_passes(before, tag), _passes(after, tag))
        in_all = _relative(old.rows, new.rows)
        per_pass = _relative(old.rows / passes[0], new.rows / passes[1])
        # An array counts as one row, so another batch size changes the rows and not the values.
        shared = old.fields.keys() & new.fields.keys()
        values = [_relative(old.fields[path].count, new.fields[path].count) for path in shared]
        if min(in_all, per_pass, max(values, default=1)) >= _LEAST_ROWS:
            message = f"{quoted(tag)} went from {old.rows:,} to {new.rows:,} rows."
            found.append(Change(tag, None, "rows", in_all, old.rows, new.rows, message))
        if tag in with_fields:
            ordered = order.is_ordered(old, new)
            stages = _Stages(old, new, passes, ordered, ordered and not _has_ended(after, tag))
            for path in {**old.fields, **new.fields}:
                if one := next((one for one in stages.compare(path) if one[1]), None):
                    name = f"{quoted(path)} in {quoted(tag)}" if path else quoted(tag)
                    found.append(Change(tag, path, *one[:4], f"{name} {one[4]}."))
    return found


def _relative(a: float, b: float) -> float:
    return abs(a - b) / (max(a, b) or 1)


def _passes(snapshot: Snapshot, tag: str) -> int:
    """A function or a dataset counts no passes, so the streams around it stand in."""
    own = max((lane.passes for lane in snapshot[tag].lanes), default=0)
    return own or max([1, *(lane.passes for lane in snapshot.lanes)])


def _has_ended(snapshot: Snapshot, tag: str) -> bool:
    """Whether it has been through a whole pass. As above, other streams may stand in."""
    own = [lane for lane in snapshot[tag].lanes if lane.passes]
    return any(lane.whole_passes for lane in own or snapshot.lanes)


@dataclass(frozen=True)
class _Stages:
    before: StageStats
    after: StageStats
    passes: tuple[int, int]
    ordered: bool
    is_partial: bool  # whether the later side is only the start of a stream that is in order

    def samples(self, before: int, after: int, draws: int = 1) -> Samples:
        """An image's pixels are alike and epochs repeat, so only one pass's rows are evidence."""
        sides = zip((before, after), (self.before, self.after), self.passes, strict=True)
        old, new = (min(n, max(s.rows, s.elements * draws)) / passes for n, s, passes in sides)
        return Samples(old, new, after / before if self.ordered and before and after else 1.0)

    def compare(self, path: str) -> Iterator[Found]:
        old, new = self.before.fields.get(path), self.after.fields.get(path)
        if old is None or new is None:
            yield self._presence(old, new)
            return
        yield from self._forms(old, new)
        vectors = {len(shape) for shape in (*old.shapes, *new.shapes)} <= {1}
        mixed = vectors and all(order.is_mixed(stage, path) for stage in (self.before, self.after))
        draws = _DRAWS_PER_VECTOR if mixed else 1
        if old.count and new.count:
            a, b = old.missing / old.count, new.missing / new.count
            effect = effects.share(a, b, self.samples(old.count, new.count))
            yield "nulls", effect, a, b, f"went from {a:.1%} to {b:.1%} missing"
        if old.finite and new.finite:
            samples = self.samples(old.finite, new.finite, draws)
            if self.is_partial and order.is_sorted_anew(self.before, self.after, path):
                samples = replace(samples, read=samples.read / _MOST_SAMPLED)
            for found in _values(old, new, samples):
                if found[1] and not order.moves_on(self.before, self.after, path, self.passes):
                    yield found
        if old.lengths.count and new.lengths.count:
            samples = self.samples(old.lengths.count, new.lengths.count)
            effect = effects.lengths(old.lengths, new.lengths, samples)
            yield _shift("lengths", effect, old.lengths, new.lengths)

    def _presence(self, old: FieldStats | None, new: FieldStats | None) -> Found:
        a, b = (
            min((sum(field.dtypes.values()) + field.nulls) / (stage.elements or 1), 1)
            if field
            else 0
            for field, stage in ((old, self.before), (new, self.after))
        )
        samples = self.samples(self.before.elements, self.after.elements)
        effect = 1.0 if max(a, b) == 1 else effects.share(a, b, samples)
        sides = [field and _name(_types(field)) for field in (old, new)]
        return "schema", effect, sides[0], sides[1], "has vanished" if old else "is new"

    def _forms(self, old: FieldStats, new: FieldStats) -> Iterator[Found]:
        known, now = _types(old), _types(new)
        if known and now:
            gaps = old.missing or new.missing  # pandas turns a column with a gap into floats.
            alike = (lambda name: re.sub(r"u?int\d+", "float64", name)) if gaps else str
            others = [n for name, n in now.items() if alike(name) not in map(alike, known)]
            share = sum(others) / sum(now.values())
            samples = self.samples(sum(known.values()), sum(now.values()))
            a, b = _name(known), _name(now)
            effect = 1.0 if share == 1 else effects.share(0, share, samples)
            yield "schema", effect, a, b, f"went from {printable(a)} to {printable(b)}"
        if (was := _row_shape(old)) and (shape := _row_shape(new)):
            yield "schema", float(was != shape), was, shape, f"went from shape {was} to {shape}"


def _types(field: FieldStats) -> dict[str, int]:
    """Elements by type, under one name where libraries have several."""
    found: dict[str, int] = {}
    for name, count in field.dtypes.items() if field.count > field.missing else ():
        if "null" not in name:
            name = "time" if name.startswith(TIME_TYPES) else name
            name = re.sub(r"\w+", lambda word: _SAME_TYPES.get(word[0], word[0]), name)
            found[name] = found.get(name, 0) + count
    return found


def _name(types: dict[str, int]) -> str:
    return " or ".join(sorted(types)) or "null"


def _row_shape(field: FieldStats) -> str | None:
    """The shape, if it is steady. The first length is left out, since it may be the batch's."""
    shapes = {"x".join(["N", *map(str, shape[1:])]) for shape in field.shapes}
    steady = len(shapes) == 1 and sum(field.shapes.values()) >= _STEADY_ELEMENTS
    return shapes.pop() if steady else None


def _values(old: FieldStats, new: FieldStats, samples: Samples) -> Iterator[Found]:
    """Whole numbers get both tests, since a code has no order and a count has many values."""
    tests = [_shift("values", effects.numbers(old, new, samples), old, new)]
    if old.whole and new.whole:
        effect, label = effects.labels(old.whole, new.whole, samples)
        a, b = old.whole.get(label, 0) / old.finite, new.whole.get(label, 0) / new.finite
        evidence = f"changed its mix: the value {label} went from {a:.1%} to {b:.1%}"
        few = len(old.whole.keys() | new.whole.keys()) <= effects.MOST_LABELS
        tests.insert(0 if few else 1, ("labels", effect, {label: a}, {label: b}, evidence))
    yield from tests


def _shift(aspect: str, effect: float, old: Any, new: Any) -> Found:
    if not effect:
        return aspect, 0.0, None, None, ""
    a, b = ({f"p{p}": side.quantile(p / 100) for p in (10, 50, 90)} for side in (old, new))
    was, now = (" / ".join(f"{value:.5g}" for value in side.values()) for side in (a, b))
    evidence = f"has other {aspect}: percentiles 10 / 50 / 90 went from {was} to {now}"
    return aspect, effect, a, b, evidence
