"""The part of `pipestats diff` that is about the data."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from pipestats.diagnosis import drift
from pipestats.stats import Snapshot, text


def compare(before: Snapshot, after: Snapshot) -> dict[str, Any]:
    compared = drift.comparable(before, after)
    return {
        "changes": [asdict(change) for change in drift.changes(before, after)],
        "compared": compared,
        "uncompared": {
            tag: lacking
            for lacking, other in (("after", before), ("before", after))
            for tag, stage in other.items()
            if stage.fields and tag not in compared
        },
    }


def obstacle(data: dict[str, Any]) -> str | None:
    """Why a lack of changes would prove nothing. A stage that has just gained fields is no bar."""
    for tag, side in data["uncompared"].items():
        if side == "after" or not data["compared"]:
            return f"{text.quoted(tag)} has no fields in {side.upper()}"
    return None if data["compared"] else "neither run has fields. Give a stage fields=True"


def lines(data: dict[str, Any]) -> list[str]:
    sentences = [f"{one['aspect'].upper()}: {one['message']}" for one in data["changes"]]
    if data["compared"] and not sentences:
        sentences.append(f"The data of {', '.join(map(text.quoted, data['compared']))} is alike.")
    for tag, side in data["uncompared"].items():
        sentences.append(f"{text.quoted(tag)} has no fields in {side.upper()} to compare.")
    return [line for sentence in sentences for line in text.wrap(sentence, "  ")]
