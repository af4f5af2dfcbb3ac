"""The small charts in the tables: a share as a bar, and histograms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pipestats.render.html.markup import Markup, element, svg
from pipestats.stats import Histogram, text

_BAR_WIDTH, _WIDTH, _HEIGHT = 130, 380, 24
# Four to each doubling. A histogram's counts are exact at such bounds.
_BOUNDS = sorted({0} | {(step << power) >> 2 for power in range(50) for step in (4, 5, 6, 7)})


def bar(share: float) -> Markup:
    return svg(
        _BAR_WIDTH,
        10,
        text.percent(share),
        element("rect", width=_BAR_WIDTH, height=10, rx=2, cls="ps-track"),
        element("rect", width=_BAR_WIDTH * min(share, 1.0), height=10, rx=2, cls="ps-bar"),
    )


class Axis:
    """One scale for several histograms, so that they can be compared down a column."""

    def __init__(self, histograms: Iterable[Histogram], show: Callable[[float], str]) -> None:
        used = list(histograms)
        low, high = min(h.lowest for h in used), max(h.highest for h in used)
        first = sum(bound < low for bound in _BOUNDS)
        last = sum(bound < high for bound in _BOUNDS)
        self._bounds = _BOUNDS[max(min(first, len(_BOUNDS)) - 4, 0) : last + 4]
        self._step = _WIDTH / len(self._bounds)
        self._base = 2 if used[0].scale == 1 else 10  # round numbers of bytes, or of seconds
        self._show: Callable[[float], str] = lambda value: show(value / used[0].scale)

    def labels(self) -> Markup:
        edges = np.arange(1, len(self._bounds) + 1) * self._step
        places = {
            self._base**n: np.interp(float(self._base**n), self._bounds, edges) for n in range(50)
        }
        ticks = [value for value, x in places.items() if max(edges[0], 25) < x < _WIDTH - 25]
        ticks = ticks[:: math.ceil(len(ticks) / 5) or 1]
        look = {"y": 12, "text_anchor": "middle", "cls": "ps-note"}
        labels = (element("text", self._show(tick), x=places[tick], **look) for tick in ticks)
        return svg(_WIDTH, 16, "A logarithmic axis", labels)

    def draw(self, histogram: Histogram) -> Markup:
        totals = [0, *histogram.at_most(self._bounds[:-1]), histogram.count]
        counts = [more - fewer for fewer, more in itertools.pairwise(totals)]
        bins = zip(counts, map(self._show, self._bounds), strict=True)
        return columns([(count, f"{count:,} up to {bound}") for count, bound in bins], _WIDTH)


def columns(bins: Sequence[tuple[float, str]], width: int) -> Markup:
    """A histogram of amounts, each with the words that pointing at it shows."""
    bars = [element("path", d=f"M0 {_HEIGHT - 0.5}h{width}", cls="ps-grid")]
    step, most = width / len(bins), max(amount for amount, _ in bins)
    thick = min(step * 0.85, 2.0 * _HEIGHT)
    for number, (amount, words) in enumerate(bins):
        if amount:
            # A lone outlier stays visible: it is often what one is looking for.
            height = max(_HEIGHT * amount / most, 2.0)
            place = {"x": number * step, "y": _HEIGHT - height, "height": height}
            title = element("title", words)
            bars.append(element("rect", title, width=thick, cls="ps-bar", **place))
    return svg(width, _HEIGHT, "A histogram", bars)
