"""`schema` and `shape`: a field appears or vanishes, or departs from a steady type or shape."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from pipestats.diagnosis import origin
from pipestats.diagnosis.lanes import STREAMS
from pipestats.diagnosis.problems.data.field import LEAST_USUAL, Field, extent, has_ended, joined
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Kind
from pipestats.stats.incidents import Incidents
from pipestats.stats.settings import Tuning
from pipestats.stats.signs import Form, Signs
from pipestats.stats.text import printable

_MOST_ABSENCES = 2  # A field that more elements lack, here and there, is optional.
_LEAST_RECORDS = 20  # It takes this many single records, lacking or not, to rule that out.
# Among this many records, a key that one in a hundred lacks is all but sure to lack a third time.
_SURE_RECORDS = 1500
_SURE_LENGTHS = 100  # Among this many elements, a length that varies has shown that it does.
_MOST_FORMS = 3  # With more types or shapes than this, none is steady.
_MOST_CHANNELS = 4
_READ_AHEAD = 1.5  # The samples that were read and those in the batches differ by less than this.
_STEP, _POSITION = re.compile(r"(?<=.)[.\[]"), re.compile(r"\[\d+\]")  # in a path
_PYTHON_NUMBER = re.compile(r"\b(int|float)\b")

Upstream = Callable[[], list[str]]  # It gives the tags of the stages before a field's.


def so_far(field: Field) -> Problem | None:
    """What would be a problem if the stream ended here."""
    if (problem := _presence(field)) and _may_be_optional(field, problem):
        return problem
    return _shapes(field) if _may_vary(field) else None


def presence(field: Field) -> Problem | None:
    problem = _presence(field)
    return problem if problem and not _may_be_optional(field, problem) else None


def shapes(field: Field) -> Problem | None:
    return None if _may_vary(field) else _shapes(field)


def _may_be_optional(field: Field, problem: Problem) -> bool:
    """Early in a stream, a key that a few records lack may be one that comes and goes."""
    is_few = problem.count < _LEAST_RECORDS and field.elements < _SURE_RECORDS
    return is_few and not _is_column(field) and _goes_on(field)


def _may_vary(field: Field) -> bool:
    """A length, such as the number of an image's boxes, may at first be steady by chance."""
    forms = field.signs.of("shape")
    rests = {name.partition("x")[2] for name in forms}
    is_length = len(forms) > len(rests) == 1 and "x" not in min(rests) and "" not in forms
    return is_length and field.elements < _SURE_LENGTHS and _goes_on(field)


def _goes_on(field: Field) -> bool:
    snapshot = field.snapshot
    has_failed = snapshot.program.section(Incidents).of("crash") or any(
        stage.errors for stage in snapshot.values()
    )
    return bool(field.stats) and not (has_failed or has_ended(snapshot, field.tag))


def _is_column(field: Field) -> bool:
    """A table's columns are never optional, but a record's keys may be."""
    stats, present = field.stats, field.signs.forms["present"]
    if stats is None or stats.shapes or stats.lengths.count == present.elements:
        return False  # A record's array or list has many values too.
    return stats.count > 2 * present.elements


def _presence(field: Field) -> Problem | None:
    present, absent = field.signs.forms.get("present"), field.signs.forms.get("absent")
    if present is None or "[]" in field.path or _parent_is_missing_too(field):
        return None
    least = 0 if _is_column(field) else _LEAST_RECORDS
    if field.is_lasting(present) and min(field.elements - present.span, present.span) >= least:
        message = f"{field.name} appears only {extent(present, True)}."
        return field.problem(
            "schema", f"{message} Check what changed there.", present.first, present.elements
        )
    if absent is None or field.elements < least or present.elements < min(least, LEAST_USUAL):
        return None
    lacking = field.elements - present.elements
    # A key that few records have is absent nearly always, so it must have been there before.
    was_steady = lacking <= absent.elements and absent.span - absent.elements <= _MOST_ABSENCES
    lasting = field.is_lasting(absent) and was_steady
    is_odd = lacking <= _MOST_ABSENCES and field.is_rare(lacking, present.elements)
    if lasting or (is_odd and not (_is_in_a_batch(field) and _may_end_a_pass(field, absent))):
        message = f"{field.name} is missing {extent(absent, lasting)}. Check what changed there."
        return field.problem("schema", message, absent.first, absent.elements)
    return None


def _parent_is_missing_too(field: Field) -> bool:
    """Where a record is None, its own path has a null and its fields are absent."""
    fields = field.snapshot[field.tag].fields
    parents = (fields.get(field.path[: step.start()]) for step in _STEP.finditer(field.path))
    return any(parent and parent.nulls for parent in parents)


def _is_in_a_batch(field: Field) -> bool:
    """A tuple may be a batch of samples, and a short list has the paths of a tuple."""
    is_list = not field.path and any(name.startswith("list") for name in field.signs.of("type"))
    return is_list or bool(_POSITION.search(field.path))


def types(field: Field) -> Problem | None:
    kinds: dict[str, list[Form]] = {}
    forms = field.signs.of("type")
    # pandas reads whole numbers as floats where a chunk has a gap, and floats as whole numbers.
    is_column = not field.signs.of("shape")
    for name, form in forms.items():
        alike = _PYTHON_NUMBER.sub("number", name).replace("string", "str")
        alike = "int64 or float64" if is_column and name in ("int64", "float64") else alike
        if name not in ("list", "list[null]") or len(forms) == 1:  # An empty list has no type.
            kinds.setdefault(alike, []).append(form)
    names = {
        alike: next((n for n in forms if forms[n] in found), alike)
        for alike, found in kinds.items()
    }
    found = _odd(field, {names[alike]: joined(found) for alike, found in kinds.items()})
    return found and _problem(field, "schema", "type", *found)


def _shapes(field: Field) -> Problem | None:
    forms = field.signs.of("shape")
    if len(forms) < 2:
        return None
    # Finding them takes the whole graph, which most fields never need.
    upstream = functools.cache(lambda: origin.upstream_stages(field.snapshot)[field.tag])
    full: dict[str, str] = {}  # the commonest shape, by all of its axes but the first
    by_shape: dict[str, list[Form]] = {}
    by_axes: dict[str, list[Form]] = {}
    for name in sorted(forms, key=lambda name: -forms[name].elements):
        usual = full.setdefault(name.partition("x")[2], name)
        shape = usual if _is_last_batch(field, name, usual, forms[name], upstream) else name
        by_shape.setdefault(f"[{shape.replace('x', ', ')}]", []).append(forms[name])
        by_axes.setdefault(str(name.count("x") + bool(name)), []).append(forms[name])
    # Where lengths vary, the number of axes may still be steady.
    for aspect, groups in (("shape", {} if _is_masked(field) else by_shape), ("rank", by_axes)):
        if found := _odd(field, {name: joined(alike) for name, alike in groups.items()}):
            return _problem(field, "shape", aspect, *found)
    return None


def _is_masked(field: Field) -> bool:
    """What has an attention mask's shapes may vary in length, though most of it is truncated."""
    by_path = field.snapshot[field.tag].section(Signs).by_path
    masks = (signs for path, signs in by_path.items() if path.endswith("attention_mask"))
    return any(mask.of("shape").keys() == field.signs.of("shape").keys() for mask in masks)


def _is_last_batch(field: Field, name: str, usual: str, form: Form, upstream: Upstream) -> bool:
    """Whether it is only shorter, where a pass's last batch may be."""
    (length, _, rest), (most, _, others) = name.partition("x"), usual.partition("x")
    if not (length and most and rest == others and int(length) < int(most)):
        return False
    is_last = _may_end_a_pass(field, form, int(most) <= _MOST_CHANNELS)
    return is_last or _may_end_a_part(field, form, int(most), upstream)


def _may_end_a_part(field: Field, form: Form, size: int, upstream: Upstream) -> bool:
    """One pass over batches may hold several epochs or workers, each of which ends short."""
    stage, at = field.snapshot[field.tag], form.first.index
    if any(lane.kind not in STREAMS for lane in stage.lanes):
        return False
    if stage.section(Tuning).instead:  # Its steps can't be seen, and one of them may batch.
        return True
    if isinstance(at, int) and 1 < form.elements == field.elements // (at + 1):
        return True  # It recurs in step.
    ratios = (field.snapshot[tag].elements / (size * field.elements) for tag in upstream())
    return any(1 / _READ_AHEAD < ratio < _READ_AHEAD for ratio in ratios)


def _may_end_a_pass(field: Field, form: Form, may_be_channels: bool = False) -> bool:
    lanes = [lane for lane in field.snapshot[field.tag].lanes if lane.elements]
    kinds = {lane.kind for lane in lanes}
    if Kind.ITEM in kinds:
        return False
    if Kind.CALL in kinds:  # A function can't see where a pass ends.
        return not may_be_channels or field.tag.endswith("/collate")
    shortest = min(lane.elements // max(lane.passes, 1) for lane in lanes) if lanes else 0
    at_end = not isinstance(form.first.index, int) or form.first.index + 1 >= shortest
    return at_end or Kind.LOADER in kinds


def _odd(field: Field, forms: dict[str, Form]) -> tuple[str, str, Form, bool] | None:
    """The odd form's name, the usual one's, the form, and whether it has lasted."""
    if not 2 <= len(forms) <= _MOST_FORMS:
        return None
    earliest, *later = sorted(forms, key=lambda name: forms[name].first.time)
    if len(later) == 1 and field.is_lasting(forms[later[0]]):
        return later[0], earliest, forms[later[0]], True
    usual = max(forms, key=lambda name: forms[name].elements)
    others = [name for name in (earliest, *later) if name != usual]
    odd = joined(forms[name] for name in others)
    return (
        (others[0], usual, odd, False)
        if field.is_rare(odd.elements, forms[usual].elements)
        else None
    )


def _problem(
    field: Field, kind: str, aspect: str, odd: str, usual: str, form: Form, lasting: bool
) -> Problem:
    others = "before that it had" if lasting else "the others have"
    message = (
        f"{field.name} has the {aspect} {printable(odd)} {extent(form, lasting)}, where {others} "
        f"{printable(usual)}. Convert it, or leave it out."
    )
    return field.problem(kind, message, form.first, form.elements)
