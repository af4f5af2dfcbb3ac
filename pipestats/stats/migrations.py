"""From each released version of snapshot JSON to the next."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def _to_version_2(body: Json) -> None:
    """Counters move into `counts`, findings into `sections`, and a worker becomes a value."""
    hosts = {}
    for stage in body["stages"].values():
        buffer = stage.pop("buffer") or {}
        stage["counts"] = _counts(stage) | {f"buffer_{name}": n for name, n in buffer.items()}
        kept = {"findings": {"items": stage["findings"]}, "touched": {"names": stage["touched"]}}
        stage["sections"] = {name: value for name, value in kept.items() if stage[name]}
        for lane in stage["lanes"]:
            hosts[lane["seat"]] = lane["host"]
            lane["counts"], lane["owner"] = _counts(lane), _worker(lane, lane["host"])
    for call in body["in_flight"]:
        call["owner"] = _worker(call, hosts.get(call["seat"], ""))


def _counts(value: Json) -> Json:
    others = ("first", "last")  # An editor may have saved these times as whole numbers.
    return {name: n for name, n in value.items() if type(n) is int and name not in others}


def _worker(value: Json, host: str) -> Json:
    process, _, thread = value["seat"].partition("/")
    name, role = value["worker"].removeprefix(f"{host}/"), "other"
    if thread.startswith("main#"):
        role = "main" if name == "main" else "loader" if re.fullmatch(r"worker \d+", name) else role
    rank = re.fullmatch(r"rank (0|[1-9]\d*)", host)
    origin = {"host": "", "rank": int(rank[1])} if rank else {"host": host, "rank": None}
    return {**origin, "process": process, "thread": thread, "role": role}


# The first entry reads version 1. Each changes the JSON in place.
MIGRATIONS: list[Callable[[Json], None]] = [_to_version_2]
