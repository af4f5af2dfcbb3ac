"""An ordinary ETL script. One of its lines is slow, and one of its trips is bad: which?

    pipestats run --check examples/etl_trips.py

It makes up its data, and needs only numpy and Arrow.
"""

import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

SCHEMA = pa.schema({"weekday": pa.int64(), "speed": pa.float64()})


def convert(trips):
    speed = pc.divide(trips["km"], trips["hours"])
    dates = trips["date"].to_pylist()
    days = [datetime.strptime(d, "%Y-%m-%d").weekday() for d in dates]
    return pa.table({"weekday": days, "speed": speed}, SCHEMA)


def make_trips(count=200_000):
    rng = np.random.default_rng(0)
    dates = (np.datetime64("2024-01-01") + rng.integers(0, 366, count)).astype(str)
    km, hours = rng.uniform(5, 30, count), rng.uniform(0.25, 1, count)
    hours[77_123] = 0  # This trip's meter failed.
    return pa.table({"date": dates, "km": km, "hours": hours})


def main():
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "trips.parquet"), Path(folder, "speeds.parquet")
        pq.write_table(make_trips(), source)
        with pq.ParquetWriter(target, SCHEMA) as writer:
            for trips in pq.ParquetFile(source).iter_batches(1000):
                writer.write_table(convert(trips))


if __name__ == "__main__":
    main()
