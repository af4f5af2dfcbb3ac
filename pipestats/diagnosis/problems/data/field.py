"""One field of one stage as the checks see it, and what makes a form of it odd."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipestats.diagnosis import origin
from pipestats.diagnosis.lanes import STREAMS
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import FieldStats, Kind, Snapshot, StageStats
from pipestats.stats.incidents import Incident, Incidents, Sighting
from pipestats.stats.signs import FieldSigns, Form, Signs
from pipestats.stats.text import printable, quoted

LEAST_USUAL = 7  # It takes this many like elements to make a few others odd,
_LEAST_BEFORE = 3  # and this many to make a lasting change one.
_RARE = 0.03  # A form that is more common than this, and comes and goes, is a habit of the data.
_LASTING = 0.9  # A change has lasted if this share of the elements since then show it.


class Field(NamedTuple):
    snapshot: Snapshot
    tag: str
    path: str
    elements: int  # of the stage
    signs: FieldSigns
    stats: FieldStats | None  # A transform under `run --check` has none.

    @property
    def name(self) -> str:
        """Such as `dep_delay in "read"`."""
        return f"{printable(self.path) or 'The value'} in {quoted(self.tag)}"

    @property
    def leaf(self) -> str:
        return self.path.removesuffix("[]").rpartition(".")[2]

    def incidents(self, kind: str) -> list[Incident]:
        found = self.snapshot[self.tag].section(Incidents).of(kind)
        return [incident for incident in found if incident.field == self.path]

    def problem(self, kind: str, message: str, at: Sighting, count: int = 1) -> Problem:
        where = self.tag, self.path, at.index, at.key, at.worker
        return Problem(kind, message, *where, count, at.time)

    def is_rare(self, odd: int, usual: int, share: float = _RARE) -> bool:
        """A transform's usual outputs are thinned out. It is only asked where a fault came in."""
        share = 1 if self.stats is None else share
        return usual >= LEAST_USUAL and odd <= max(share * usual, 1)

    def is_lasting(self, form: Form) -> bool:
        before = self.elements - form.span
        return before >= _LEAST_BEFORE and form.elements >= max(_LASTING * form.span, 2)


def fields_of(snapshot: Snapshot, tag: str) -> Iterator[Field]:
    signs, stats = snapshot[tag].section(Signs), snapshot[tag].fields
    for path, one in signs.by_path.items():
        yield Field(snapshot, tag, path, signs.elements, one, stats.get(path))


def has_several_tables(stage: StageStats) -> bool:
    """Whether most fields give way to others between passes or writes, as in a loop over tables."""
    signs, writes = stage.section(Signs), all(lane.kind == Kind.SPAN for lane in stage.lanes)
    if not (writes or any(lane.kind in STREAMS and lane.passes > 1 for lane in stage.lanes)):
        return False
    come, gone = (
        {
            path
            for path, one in signs.by_path.items()
            if (form := one.forms.get(name)) and form.span < signs.elements
            if writes or form.first.index == 0
        }
        for name in ("present", "absent")
    )
    return bool(come and gone) and 2 * len(come | gone) > len(signs.by_path)


def has_ended(snapshot: Snapshot, tag: str) -> bool:
    """Whether the outermost streams of the stage's pipeline have all come to the end of a pass."""
    before = origin.upstream_stages(snapshot)
    related = [t for t in snapshot if t == tag or t in before[tag] or tag in before[t]]
    lanes = [lane for other in related for lane in snapshot[other].lanes if lane.elements]
    ends = [lane.closing_ns for lane in lanes if lane.kind in STREAMS and lane.caller is None]
    return bool(ends) and all(ends)


def joined(forms: Iterable[Form]) -> Form:
    """Several forms as one."""
    forms = list(forms)
    first = min((form.first for form in forms), key=lambda at: at.time)
    return Form(sum(form.elements for form in forms), max(form.span for form in forms), first)


def extent(form: Form, lasting: bool) -> str:
    """Such as `from element 7 (main) on`."""
    if lasting:
        return f"from {form.first.place} on"
    more = f" and {form.elements - 1:,} more times" if form.elements > 1 else ""
    return f"at {form.first.place}{more}"
