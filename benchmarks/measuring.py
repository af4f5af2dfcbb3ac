"""What the measurements cost, as ratios to the obvious way of getting the same answer.

Run with `python benchmarks/measuring.py`. It needs pandas and torch.
"""

from __future__ import annotations

import timeit
import tracemalloc
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from pipestats.measure import QUICK_SIZES, count_nonfinite, sizeof

MIB = 2**20
REPEATS = 15
SECONDS_PER_TIMING = 0.01


def ratio(ours: str, theirs: str, x: object) -> float:
    """The best time of one statement over that of another, timed in turns."""
    names = {**globals(), "x": x}
    timers = [timeit.Timer(statement, globals=names) for statement in (ours, theirs)]
    loops = [max(1, int(SECONDS_PER_TIMING / min(timer.repeat(3, 1)))) for timer in timers]
    best = [float("inf")] * 2
    for _ in range(REPEATS):
        for side, timer in enumerate(timers):
            best[side] = min(best[side], timer.timeit(loops[side]) / loops[side])
    return best[0] / best[1]


def walk(x: object) -> int:
    """The recursive size function that anyone would write first."""
    if isinstance(x, (list, tuple)):
        return sum(walk(item) for item in x)
    if isinstance(x, dict):
        return sum(walk(item) for item in x.values())
    if isinstance(x, (int, float)):
        return 8
    if isinstance(x, str):
        return len(x.encode())
    return x.nbytes


def annotations(count: int) -> list[dict[str, object]]:
    """COCO's records, of 59 leaves each."""
    rng = np.random.default_rng(0)
    ids = {"image_id": 1, "category_id": 1, "iscrowd": 0, "area": 1.0}
    return [
        {"id": i, **ids, "bbox": rng.random(4).tolist(), "segmentation": [rng.random(50).tolist()]}
        for i in range(count)
    ]


def quick_ratio(x: object) -> float:
    """The wrappers' own call, against the recursive walk."""
    assert sizeof(x) == QUICK_SIZES[type(x)](x) == walk(x)
    return ratio("QUICK_SIZES[type(x)](x)", "walk(x)", x)


def peak_mib(scan: Callable[[object], object], x: object) -> float:
    tracemalloc.start()
    try:
        scan(x)
        return tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()


def size_rows() -> list[tuple[str, float, float]]:
    rng = np.random.default_rng(0)
    fields = {"image": np.zeros((8, 8), "f4"), "label": 3, "weight": 0.5, "name": "cat.jpg"}
    numbers = {f"c{i}": rng.random(1000) for i in range(100)}
    text = {name: [f"row {n}" for n in range(1000)] for name in numbers}
    mixed = {**numbers, **{f"c{i}": text[f"c{i}"] for i in range(10)}}
    found = [
        ("size of a dict of four fields / a recursive walk", quick_ratio(fields), 0.5),
        (
            "size of 2,048 token ids / a recursive walk",
            quick_ratio(rng.integers(0, 50_000, 2048).tolist()),
            0.3,
        ),
        ("size of 1,000 COCO annotations / a recursive walk", quick_ratio(annotations(1000)), 0.2),
    ]
    # A text column has to be read through a Python object of its own, and making that object
    # alone takes over half of what `nbytes` spends on a column.
    for kind, columns in (("numbers", numbers), ("a tenth text", mixed), ("all text", text)):
        batch = ratio("sizeof(x)", "x.nbytes", pa.record_batch(columns))
        frame = ratio("sizeof(x)", "x.memory_usage()", pd.DataFrame(columns))
        found.append((f"size of a 100-column Arrow batch, {kind} / nbytes", batch, 0.5))
        found.append((f"size of a 100-column DataFrame, {kind} / memory_usage()", frame, 0.2))
    return found


def scan_rows() -> list[tuple[str, float, float]]:
    rng = np.random.default_rng(0)
    singles = rng.standard_normal(64 * MIB // 4, "f4")
    halves = np.tile(singles.astype("f2"), 2)
    scan, in_numpy = "count_nonfinite(x)", "np.isfinite(x).all()"
    all_nan = np.full((4096, 4096), np.nan).T
    return [
        ("scan of 64 MiB of float32 / isfinite().all()", ratio(scan, in_numpy, singles), 0.7),
        # No scan can beat one read, so this row only shows how much is left to gain.
        (
            "scan of 64 MiB of float32 / one plain read",
            ratio(scan, "x.view('u4').max()", singles),
            float("inf"),
        ),
        ("scan of 64 MiB of float16 / isfinite().all()", ratio(scan, in_numpy, halves), 0.2),
        (
            "scan of a 64 MiB torch tensor / isfinite().all()",
            ratio(scan, "x.isfinite().all()", torch.from_numpy(singles)),
            0.2,
        ),
        (
            "scan of 1,000 COCO annotations / a recursive size walk",
            ratio(scan, "walk(x)", annotations(1000)),
            0.2,
        ),
        ("memory to scan 128 MiB of NaN / 16 MiB", peak_mib(count_nonfinite, all_nan) / 16, 1.0),
    ]


def rows() -> list[tuple[str, float, float]]:
    """Each piece of work, its measured ratio, and the most that the ratio should be."""
    return size_rows() + scan_rows()


if __name__ == "__main__":
    for work, measured, target in rows():
        verdict = "" if measured <= target else "  MISSED"
        print(f"{work:<68}{measured:6.3f}  target {target:g}{verdict}")
