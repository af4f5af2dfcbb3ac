"""Protocol buffer messages, whose payload is their wire size."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import Message

from pipestats.measure.rule import Parts, Rule, container, leaf


def _fields(message: Any) -> Parts:
    fields = message.ListFields()
    return Parts([value for _, value in fields], [field.name for field, _ in fields])


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, Message):
        return leaf(lambda message: int(message.ByteSize()), _fields)
    # The classes of repeated fields are private, and differ between the upb and Python back ends.
    if cls.__name__.startswith("Repeated"):
        return container(Parts)
    return None
