"""What `fields=True` costs, as ratios to the least work that gives min, max, sum and nulls.

Run with `python benchmarks/fields.py`. whylogs needs old versions of numpy and protobuf, so to time
it too, install it with pyarrow in a venv of its own and give that venv's python as the argument,
or as WHYLOGS_PYTHON to `make bench`.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from harness import best, show

import pipestats as ps

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import flights

BATCH, RECORDS, IMAGES, ROUNDS = 10_000, 40_000, 1000, 5

WHYLOGS = f"""
import sys, time, pandas, whylogs.core
frame, profile = pandas.read_parquet(sys.argv[1]), whylogs.core.DatasetProfile()
batches = [frame[at : at + {BATCH}] for at in range(0, len(frame), {BATCH})]
profile.track(batches[0])
start = time.perf_counter()
for batch in batches:
    profile.track(batch)
print(time.perf_counter() - start)
"""


def arrow_floor(batches: Sequence[pa.RecordBatch]) -> None:
    for batch in batches:
        for column in batch.columns:
            pc.min_max(column), column.null_count
            if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
                pc.sum(column)


def python_floor(records: Sequence[dict[str, Any]]) -> None:
    found = {name: [np.inf, -np.inf, 0, 0] for name in records[0]}
    for record in records:
        for name, value in record.items():
            figures = found[name]
            if value is None:
                figures[3] += 1
            elif isinstance(value, (int, float)):
                figures[0] = min(figures[0], value)
                figures[1] = max(figures[1], value)
                figures[2] += value


def numpy_floor(images: Sequence[torch.Tensor]) -> None:
    for image in images:
        array = image.numpy()
        array.min(), array.max(), array.sum()


def added(
    elements: Sequence[Any], floor: Callable[[], None], **options: Any
) -> tuple[float, float]:
    """The seconds that the options add to a watched pass, and the floor's seconds."""

    def read(**options: Any) -> None:
        for _ in ps.watch(elements, "read", aggregator=ps.InMemoryAggregator(), **options):
            pass

    rivals = {"with": lambda: read(fields=True, **options), "without": read, "floor": floor}
    times = best(rivals, ROUNDS)
    return times["with"] - times["without"], times["floor"]


def whylogs_seconds(python: str, table: pa.Table) -> float:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, path := f"{folder}/flights.parquet")
        quiet = {"WHYLOGS_NO_ANALYTICS": "1"}
        return float(subprocess.check_output([python, "-c", WHYLOGS, path], env=quiet))


def main(whylogs_python: str | None = None) -> None:
    table = pa.Table.from_batches(flights.read_flights()).combine_chunks()
    batches = table.to_batches(BATCH)
    frames = [batch.to_pandas() for batch in batches]
    records = table.slice(0, RECORDS).to_pylist()
    images = [torch.randn(3, 224, 224) for _ in range(4)] * (IMAGES // 4)
    whylogs = whylogs_python and whylogs_seconds(whylogs_python, table)

    def compare(work: str, count: int, times: tuple[float, float], target: float) -> None:
        ours, floor = (seconds / count * 1e6 for seconds in times)
        show([(f"{work}: {ours:.2f} us / {floor:.2f} us", ours / floor, target)])

    for name, tables in (("Arrow", batches), ("pandas", frames)):
        ours, floor = added(tables, lambda: arrow_floor(batches))
        compare(f"a row in {name} batches / pyarrow.compute", len(table), (ours, floor), 5)
        if whylogs:
            compare(f"a row in {name} batches / whylogs", len(table), (ours, whylogs), 0.1)
    compare("a dict row / Python", RECORDS, added(records, lambda: python_floor(records)), 1.5)
    for name, scan in (("", {}), (", scanned too", {"on_nonfinite": "count"})):
        times = added(images, lambda: numpy_floor(images), **scan)
        compare(f"a 3x224x224 tensor{name} / numpy", IMAGES, times, 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
