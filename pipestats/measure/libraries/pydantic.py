"""pydantic models: their fields and extras, without private attributes or bookkeeping."""

from __future__ import annotations

from typing import Any

from pipestats.measure.rule import Parts, Rule, container


def _fields(model: Any) -> Parts:
    fields = vars(model)
    if extra := getattr(model, "__pydantic_extra__", None):
        fields = {**fields, **extra}
    return Parts(fields.values(), fields)


def rule_for(cls: type) -> Rule | None:
    # By name, since pydantic 2 also ships version 1's separate BaseModel.
    is_model = any(
        base.__name__ == "BaseModel" and base.__module__.startswith("pydantic.")
        for base in cls.__mro__
    )
    return container(_fields) if is_model else None
