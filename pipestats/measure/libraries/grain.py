"""Grain's records. Their metadata is the loader's own, and holds a random generator."""

from __future__ import annotations

from typing import Any

from pipestats.measure.rule import Parts, Rule, same_as


def _data(record: Any) -> Parts:
    return same_as(record.data)


def rule_for(cls: type) -> Rule | None:
    is_record = (cls.__module__, cls.__name__) == ("grain._src.python.record", "Record")
    return Rule(_data, _data) if is_record else None
