"""Reads an aggregator and gives its metrics, as text or as prometheus-client's objects."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

from pipestats.exporters.metrics import LAST_SUCCESS, Metric, Reading, buckets, metrics
from pipestats.exporters.state import Recent
from pipestats.notices import check_name
from pipestats.process import launched_rank
from pipestats.stats import Histogram, Snapshot

Labels = Mapping[str, str]

_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
# The list never grows, since that would break a program. A newer label gives way instead.
_RESERVED = (
    "event",
    "group",
    "kind",
    "le",
    "mode",
    "monitor",
    "name",
    "quantile",
    "tag",
    "verdict",
)


def check_labels(labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise TypeError(f"labels must be a dict of strings or None, not {type(labels).__name__}")
    for name in labels:
        if not (isinstance(name, str) and _LABEL_NAME.fullmatch(name)):
            raise ValueError(
                "labels must have names of ASCII letters, digits and underscores that start with "
                f"neither a digit nor two underscores, not {name!r}"
            )
        if name in _RESERVED:
            raise ValueError(
                f'labels can\'t have the name "{name}": the metrics use {", ".join(_RESERVED)}'
            )
    return {name: check_name(f'labels["{name}"]', value) for name, value in labels.items()}


def rank_label() -> dict[str, str]:
    return {"rank": str(rank.number)} if (rank := launched_rank()) else {}


class Exporter:
    def __init__(
        self, snapshot: Callable[[], Snapshot], labels: Labels, root: str | None = None
    ) -> None:
        self.labels = labels
        self._snapshot = snapshot
        self._recent = Recent(root)

    def read(self, **job: Any) -> Reading:
        snapshot = self._snapshot()
        return Reading(snapshot, self._recent.state(snapshot), **job)

    def text(self, **job: Any) -> bytes:
        """The text format. `job` has the other fields of a `Reading`.

        prometheus-client's encoder escapes every label again for each bucket. That takes nine
        times as long as this, all of it holding the GIL against the pipeline.
        """
        reading, lines = self.read(**job), []
        constant = [_pair(name, value) for name, value in self.labels.items()]
        for metric in metrics():
            name = metric.name
            lines.append(f"# HELP {name} {metric.help}\n# TYPE {name} {metric.type}\n")
            names = list(_label_names(metric, self.labels))
            for values, value in metric.rows(reading):
                pairs = ",".join([*constant, *map(_pair, names, values)])
                if isinstance(value, Histogram):
                    head = f'{name}_bucket{{{pairs},le="'
                    lines += [f'{head}{le}"}} {count}\n' for le, count in buckets(metric, value)]
                    lines.append(f"{name}_count{{{pairs}}} {value.count}\n")
                    lines.append(f"{name}_sum{{{pairs}}} {value.sum}\n")
                else:
                    series = f"{name}{{{pairs}}}" if pairs else name
                    lines.append(f"{series} {floatToGoString(value)}\n")  # type: ignore[no-untyped-call]
        return "".join(lines).encode()


def last_success_text(moment: float) -> bytes:
    """The gateway wants one help text for a metric in all of its groups."""
    name, help = next((one.name, one.help) for one in metrics() if one.name == LAST_SUCCESS)
    return f"# HELP {name} {help}\n# TYPE {name} gauge\n{name} {moment}\n".encode()


def families(exporters: Sequence[Exporter]) -> Iterator[Family]:
    """One family for each metric, with the series of all the exporters."""
    readings = [(exporter.labels, exporter.read()) for exporter in exporters]
    for metric in metrics():
        name = metric.name
        family = Family(name.removesuffix("_total"), metric.help, metric.type)
        for constant, reading in readings:
            names = list(_label_names(metric, constant))
            for values, value in metric.rows(reading):
                labels = {**constant, **dict(zip(names, values, strict=True))}
                if isinstance(value, Histogram):
                    for le, count in buckets(metric, value):
                        family.add_sample(f"{name}_bucket", {**labels, "le": le}, count)
                    family.add_sample(f"{name}_count", labels, value.count)
                    family.add_sample(f"{name}_sum", labels, value.sum)
                else:
                    family.add_sample(name, labels, value)
        yield family


def _label_names(metric: Metric, constant: Labels) -> Iterator[str]:
    """A name that a constant label has taken gets the prefix that Prometheus itself would give."""
    for name in metric.labels:
        while name in constant:
            name = f"exported_{name}"
        yield name


@functools.lru_cache(4096)
def _pair(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{name}="{escaped}"'
