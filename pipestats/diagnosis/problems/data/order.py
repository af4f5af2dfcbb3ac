"""`order`: a training stream's labels come in long runs."""

from __future__ import annotations

import re

from pipestats.diagnosis.problems import batches
from pipestats.diagnosis.problems.data.field import Field
from pipestats.diagnosis.problems.problem import Problem

# A tuple's second part is its label. Any other sorted field may be an id or a date.
_LABEL = re.compile(
    r"(class_?)?(labels?|targets?|y)(_ids?)?|class(_ids?)?|category|\[1\]", re.IGNORECASE
)
_LEAST_CHANGES = 20  # A shuffled stream must be expected to change its label this often,
_SHUFFLED = 0.2  # and one in long runs does so for less than this share of that.


def problem(field: Field) -> Problem | None:
    snapshot, tallies = field.snapshot, field.signs.tallies
    in_run = snapshot.run.root == field.tag and snapshot.run.steps.get("train")
    if not _LABEL.fullmatch(field.leaf) or not tallies.get("changes"):
        return None
    if not (in_run or batches.is_training_loader(snapshot, field.tag)):
        return None
    samples = snapshot.get(f"{field.tag}/fetch")
    stats = (samples and samples.fields.get(field.path)) or field.stats
    sequences = any(path.endswith("input_ids") for path in snapshot[field.tag].fields)
    sequences |= bool(samples and stats and stats.count > samples.elements)
    if not (stats and stats.whole) or sequences:  # The labels of one text come in runs anyway.
        return None
    unlike = 1 - sum((count / stats.finite) ** 2 for count in stats.whole.values())
    expected = unlike * tallies["pairs"]
    if expected < _LEAST_CHANGES or tallies["changes"] >= _SHUFFLED * expected:
        return None
    run = tallies["pairs"] / (tallies["changes"] + 1)
    message = (
        f"{field.name} comes in runs of about {run:,.0f} equal labels, where shuffled ones would "
        f"give {1 / unlike:.1f}. Shuffle the data that trains."
    )
    time = min(form.first.time for form in field.signs.forms.values())
    return Problem("order", message, field.tag, field.path, time=time)
