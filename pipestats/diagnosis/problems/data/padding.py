"""`padding`: most of a batch is padding, or a sample's labels are all ignored."""

from __future__ import annotations

from collections.abc import Iterator

from pipestats.diagnosis import origin
from pipestats.diagnosis.problems.data.field import Field, fields_of
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Snapshot, text
from pipestats.stats.histogram import NANO
from pipestats.stats.text import percent, printable, quoted

_MOSTLY = 0.5
_LEAST_ROWS = 32  # Fewer may be one long sample among short ones.


def problem(field: Field) -> Problem | None:
    tallies = field.signs.tallies
    if tallies.get("rows", 0) < _LEAST_ROWS or tallies["tokens"] >= _MOSTLY * tallies["slots"]:
        return None
    message = (
        f"{percent(1 - tallies['tokens'] / tallies['slots'])} of {quoted(field.tag)} is padding, "
        f"by its {printable(field.path)}. Batch samples of like length together, pad only to each "
        "batch's longest, or pack them."
    )
    time = min(form.first.time for form in field.signs.forms.values())
    return Problem("padding", message, field.tag, field.path, time=time)


def ignored(field: Field) -> Problem | None:
    for incident in field.incidents("ignored"):
        at = incident.sightings[0]
        row = "" if at.detail == "it" else f", in {printable(at.detail)}"
        more = f" {incident.count - 1:,} more elements are like it." if incident.count > 1 else ""
        message = (
            f"{field.name} holds only -100 at {at.place}{row}, so that sample teaches nothing, "
            f"and a loss over it alone is NaN.{more} Check whether truncation cut off its answer."
        )
        return field.problem("padding", message, at, incident.count)
    return None


def sentences(snapshot: Snapshot, root: str | None) -> Iterator[str]:
    """The loop's real tokens per second, and the share of its samples that were cut off."""
    # The stage with the mask may lie inside the loop's outermost one.
    tags = [root, *origin.upstream_stages(snapshot)[root]] if root and root in snapshot else []
    masks = [f for tag in tags for f in fields_of(snapshot, tag) if f.signs.tallies.get("slots")]
    for field in (mask for mask in masks if mask.tag == masks[0].tag):
        tallies = field.signs.tallies
        seconds = (
            max((a.covered_ns + a.gap_ns for a in snapshot[field.tag].lanes), default=0) / NANO
        )
        if seconds:
            padding = percent(1 - tallies["tokens"] / tallies["slots"])
            rate = text.amount(tallies["tokens"] / seconds)
            yield f"{quoted(field.tag)} gives {rate} tokens/s, and {padding} padding."
            full = {int(name[5:]): n for name, n in tallies.items() if name[5:].isdecimal()}
            # One sample is always the longest, and packed samples are all alike.
            if full and 1 < full[max(full)] < tallies["rows"]:
                share = percent(full[max(full)] / tallies["rows"])
                yield f"{share} of its samples fill all {max(full):,} places, as truncated ones do."
