"""What would show a fault in a field: the forms that its elements took, and who came first.

Workers only count. The diagnosis judges, once it has all of their counts, so that a bad first
element is found like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pipestats.stats import codec
from pipestats.stats.counters import summed
from pipestats.stats.fields import grouped_by_path
from pipestats.stats.incidents import Sighting
from pipestats.stats.sections import Section

MOST_FORMS = 200  # of one field
START = 512  # A field's first so many numbers or lengths show whether its stream is in some order.


class Form(NamedTuple):
    """The elements in which a field had one type, shape or magnitude, or was present or absent."""

    elements: int
    span: int  # all the elements from the first such one on, in the workers that met one
    first: Sighting


class Extreme(NamedTuple):
    value: codec.AnyFloat
    at: Sighting


@dataclass(frozen=True)
class FieldSigns:
    forms: dict[str, Form] = field(default_factory=dict)  # by a name such as "shape 3x8x8"
    tallies: dict[str, int] = field(default_factory=dict)  # such as "pairs" and "changes"
    lowest: Extreme | None = None
    highest: Extreme | None = None
    start: tuple[codec.AnyFloat, ...] = ()  # evenly spaced quantiles of those, from one worker

    def of(self, aspect: str) -> dict[str, Form]:
        """The forms whose name begins with this word, by the rest of their name."""
        named = ((*name.partition(" "), form) for name, form in self.forms.items())
        return {rest: form for word, _, rest, form in named if word == aspect}

    @classmethod
    def merged(cls, parts: Sequence[FieldSigns]) -> FieldSigns:
        if len(parts) == 1:
            return parts[0]
        forms: dict[str, Form] = {}
        for name, new in (item for part in parts for item in part.forms.items()):
            if old := forms.get(name):
                first = new.first if new.first.time < old.first.time else old.first
                forms[name] = Form(old.elements + new.elements, old.span + new.span, first)
            elif len(forms) < MOST_FORMS:
                forms[name] = new
        lows, highs = [p.lowest for p in parts if p.lowest], [p.highest for p in parts if p.highest]
        return cls(
            forms,
            summed(part.tallies for part in parts),
            min(lows, key=lambda one: (one.value, one.at.time), default=None),
            min(highs, key=lambda one: (-one.value, one.at.time), default=None),
            next((part.start for part in parts if part.start), ()),
        )

    def encode(self) -> dict[str, Any]:
        """It is written often, so it takes a shorter way than the codec's."""
        forms = {
            name: {"elements": form.elements, "span": form.span, "first": vars(form.first)}
            for name, form in self.forms.items()
        }
        ends = {"lowest": codec.encode(self.lowest), "highest": codec.encode(self.highest)}
        return {"forms": forms, "tallies": self.tallies, "start": self.start, **ends}


@dataclass(frozen=True)
class Signs(Section, name="signs"):
    elements: int = 0
    by_path: dict[str, FieldSigns] = field(default_factory=dict)
    expected: dict[str, codec.AnyFloat] = field(default_factory=dict)  # the null share allowed

    @classmethod
    def merged(cls, parts: Sequence[Signs]) -> Signs:
        found = grouped_by_path(part.by_path for part in parts)
        return cls(
            sum(part.elements for part in parts),
            {path: FieldSigns.merged(signs) for path, signs in found.items()},
            {path: share for part in parts for path, share in part.expected.items()},
        )

    def since(self, earlier: Signs) -> Signs:
        """Only the whole is evidence, so a window has none."""
        return Signs()

    def renamed(self, rename: Callable[[str], str]) -> Signs:
        def moved(at: Sighting) -> Sighting:
            return replace(at, worker=at.worker and rename(at.worker))

        def move(one: FieldSigns) -> FieldSigns:
            forms = {name: f._replace(first=moved(f.first)) for name, f in one.forms.items()}
            ends = [end and end._replace(at=moved(end.at)) for end in (one.lowest, one.highest)]
            return FieldSigns(forms, one.tallies, ends[0], ends[1], one.start)

        return replace(self, by_path={path: move(one) for path, one in self.by_path.items()})
