"""Single slow elements, which are no sign of a slow worker."""

from __future__ import annotations

from collections.abc import Sequence

from pipestats.diagnosis.lanes import recounted
from pipestats.stats import Lane, StageStats, text
from pipestats.stats.histogram import NANO
from pipestats.stats.settings import LoaderSettings
from pipestats.stats.slowest import KEPT, SlowElement

_TIMES_USUAL = 10  # An outlier takes this many times as long as the other elements do,
_LEAST_SHARE = 0.1  # and this share of the stage's own time in its worker,
_LEAST_SECONDS = 0.1  # and longer than a busy machine holds a thread up.
_APART = 3  # The next slowest element may take this many times that usual time.


def outliers(stage: StageStats) -> list[SlowElement]:
    """The few elements that stand far out. Where all of the slowest do, none is an outlier."""
    others = stage.elements - sum(lane.startup_elements for lane in stage.lanes) - 1
    total = sum(lane.self_ns - lane.startup_self_ns for lane in stage.lanes) / NANO
    ordered = sorted(stage.slowest, key=lambda one: -one.own)
    for count in range(1, min(KEPT - 1, others // _TIMES_USUAL + 1, len(ordered) + 1)):
        found, following = ordered[:count], max([one.own for one in ordered[count:]], default=0.0)
        usual = max(
            (total - sum(one.own for one in found)) / (others + 1 - count), following / _APART
        )
        share = _LEAST_SHARE * total / len(stage.lanes)
        if found[-1].own > max(_TIMES_USUAL * usual, share, _LEAST_SECONDS):
            return found
    return []


def without_outliers(lanes: Sequence[Lane], stage: StageStats) -> list[Lane]:
    """One stage's lanes, with each outlier's time taken out of its worker's self time."""
    kept = list(lanes)
    for one in outliers(stage):
        places = [n for n, lane in enumerate(kept) if lane.worker == one.worker]
        if places:
            lane = kept[place := max(places, key=lambda n: kept[n].self_ns)]
            own = max(lane.self_ns - int(one.own * NANO), 0)
            kept[place] = recounted(lane, self_ns=own)
    return kept


def sentences(tag: str, stage: StageStats) -> list[str]:
    usual = text.duration(stage.latency_seconds.quantile(0.5))
    # A loader's first batch from each worker waits for that worker to start.
    firsts = range(stage.section(LoaderSettings).workers or 0)
    return [
        f"{text.quoted(tag)} took {text.duration(one.seconds)} for {one.place}, against a "
        f"usual {usual}. Look at that element."
        for one in outliers(stage)
        if one.index not in firsts
    ]
