"""`range`: an element's values lie far outside all the others'.

Magnitudes are counted by their power of two. A long tail fills the powers one after another, so
only a wide gap between two clusters of them shows a fault.
"""

from __future__ import annotations

import itertools

from pipestats.diagnosis.problems.data.field import Field, extent, joined
from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats.signs import Form

_BULK_GAP = 3  # So many empty powers part two usual magnitudes, which are then 8 times apart.
_PEAK_GAP = 5  # Single values vary more than that, and so do a short batch's or a dark image's.
_MOST_ODD = 0.1  # More elements than this, here and there, are a second kind of data.
_LEAST_PEAKS = 20  # Fewer say too little of a tail.
_LEAST_STEADY = 100  # So many single values on each side of a change show that both are steady.
_ABRUPT = 20  # A change of units reaches its new usual magnitude within so many elements.
_FAR = 20  # A placeholder lies this many times the others' whole span away from them.
_MOST_ALIKE = 0.25  # Counts with a long tail have more than this share at their commonest value.
_CODES = ("input_ids", "labels", "decoder_input_ids", "position_ids")  # They have no magnitude.

Cluster = dict[int, Form]


def problem(field: Field) -> Problem | None:
    tallies = field.signs.tallies
    is_sorted = tallies.get("changes") and not tallies.get("descents")
    if field.leaf in _CODES or (is_sorted and tallies["changes"] > tallies["pairs"] * _MOST_ODD):
        return None
    found = _bulk(field, bool(is_sorted)) or _peak(field, bool(is_sorted))
    return found if found or is_sorted else _step(field) or _placeholder(field)


def _clusters(field: Field, aspect: str, gap: int) -> list[Cluster]:
    """From the lowest to the highest."""
    forms = {int(n): f for n, f in field.signs.of(aspect).items() if n.lstrip("-").isdecimal()}
    clusters: list[Cluster] = []
    for power in sorted(forms):
        if not clusters or power - max(clusters[-1]) > gap:
            clusters.append({})
        clusters[-1][power] = forms[power]
    return clusters


def _gap(a: Cluster, b: Cluster) -> int:
    return max(min(a) - max(b), min(b) - max(a)) - 1


def _odd_ones(field: Field, clusters: list[Cluster]) -> list[tuple[Cluster, Cluster, bool]]:
    """Each odd cluster, with the usual one and whether the change has lasted."""
    forms = [joined(cluster.values()) for cluster in clusters]
    if len(clusters) == 2:
        for late, early in itertools.permutations(range(2)):
            if forms[early].first.time < forms[late].first.time and _sets_in(field, forms[late]):
                return [(clusters[late], clusters[early], True)]
    main = max(range(len(forms)), key=lambda n: forms[n].elements, default=None)
    if main is None:
        return []
    others = sorted(set(range(len(forms))) - {main}, key=lambda n: forms[n].first.time)
    rare = field.is_rare(sum(forms[n].elements for n in others), forms[main].elements, _MOST_ODD)
    return [(clusters[n], clusters[main], False) for n in others if rare]


def _sets_in(field: Field, form: Form) -> bool:
    """Whether it lasts, or holds most elements after a long time without any."""
    is_late = min(field.elements - form.span, form.elements) >= _LEAST_STEADY
    return field.is_lasting(form) or (is_late and 2 * form.elements > form.span)


def _is_image(field: Field) -> bool:
    return any("x" in shape for shape in field.signs.of("shape"))


def _bulk(field: Field, is_sorted: bool) -> Problem | None:
    for odd, usual, lasting in _odd_ones(field, _clusters(field, "bulk", _BULK_GAP)):
        gap, higher = _gap(odd, usual), min(odd) > max(usual)
        clear = higher or lasting or (gap > _PEAK_GAP and not _is_image(field))
        if clear and gap > max(usual) - min(usual) and not (is_sorted and lasting):
            return _scaled(field, odd, usual, lasting)
    return None


def _step(field: Field) -> Problem | None:
    """Single values in two units may fill neighbouring powers, so only time parts them."""
    forms = {power: f for one in _clusters(field, "peak", _PEAK_GAP) for power, f in one.items()}
    powers = [] if field.signs.of("bulk") else sorted(forms, key=lambda n: forms[n].first.time)
    for cut in range(1, len(powers)):
        early, late = ({n: forms[n] for n in sorted(part)} for part in (powers[:cut], powers[cut:]))
        before, after, middle = joined(early.values()), joined(late.values()), _middle(late)
        is_steady = min(before.elements, after.elements) >= _LEAST_STEADY
        is_abrupt = after.span - late[middle].span <= _ABRUPT
        is_apart = _gap(early, late) >= 0 and min(abs(middle - n) for n in early) >= _BULK_GAP
        is_far = abs(middle - _middle(early)) >= _PEAK_GAP
        if is_steady and is_abrupt and is_apart and is_far and field.is_lasting(after):
            return _scaled(field, late, early, True)
    return None


def _scaled(field: Field, odd: Cluster, usual: Cluster, lasting: bool) -> Problem:
    powers, form = _middle(odd) - _middle(usual), joined(odd.values())
    size = f"about {2 ** abs(powers):,} times {'larger' if powers > 0 else 'smaller'} than usual"
    message = f"{field.name} has values {size} {extent(form, lasting)}."
    advice = "Check its units, and whether it was scaled."
    return field.problem("range", f"{message} {advice}", form.first, form.elements)


def _placeholder(field: Field) -> Problem | None:
    """One whole number far from a well-filled span of others, such as the year 0."""
    counts = field.stats.whole if field.stats and not _is_image(field) else None
    for end in (field.signs.highest, field.signs.lowest):
        if not (end and counts and len(counts) > 1 and int(end.value) in counts):
            continue
        value = int(end.value)
        others = {other: count for other, count in counts.items() if other != value}
        low, high, usual = min(others), max(others), sum(others.values())
        is_filled = 2 * len(others) > high - low and max(others.values()) <= _MOST_ALIKE * usual
        is_far = max(low - value, value - high) > _FAR * (high - low)
        if is_filled and is_far and usual >= _LEAST_STEADY and counts[value] <= _MOST_ODD * usual:
            message = (
                f"{field.name} holds {value} at {end.at.place}, where all other values lie from "
                f"{low} to {high}. Check for a placeholder."
            )
            return field.problem("range", message, end.at)
    return None


def _middle(cluster: Cluster) -> int:
    """The median power."""
    half = sum(form.elements for form in cluster.values()) / 2
    totals = itertools.accumulate(form.elements for form in cluster.values())
    return next(power for power, total in zip(cluster, totals, strict=True) if total >= half)


def _peak(field: Field, is_sorted: bool) -> Problem | None:
    clusters = _clusters(field, "peak", _PEAK_GAP)
    sizes = [sum(form.elements for form in cluster.values()) for cluster in clusters]
    # Values near zero lie many powers apart, and are no fault.
    usual_from = next((n for n, size in enumerate(sizes) if size > sum(sizes) * _MOST_ODD), 0)
    for odd, usual, lasting in _odd_ones(field, clusters[usual_from:]):
        tail = max(usual) - _middle(usual)
        known = field.signs.of("bulk") or joined(usual.values()).elements >= _LEAST_PEAKS
        if min(odd) - max(usual) > 2 * tail + 1 and known and not (is_sorted and lasting):
            form = joined(odd.values())
            reached, bound = 2.0 ** (min(odd) - 1), 2.0 ** min(max(usual), 1023)
            message = (
                f"{field.name} reaches a magnitude of {reached:.3g} or more "
                f"{extent(form, lasting)}, where the others stay under {bound:.3g}. "
                "Check for a placeholder or other units."
            )
            return field.problem("range", message, form.first, form.elements)
    return None
