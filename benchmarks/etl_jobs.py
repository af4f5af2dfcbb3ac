"""Ordinary ETL jobs, for benchmarks/run_cost.py. This file doesn't import pipestats.

It runs the job once for each line on standard input, and prints its seconds.
"""

import io
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq


def table(rows):
    random = np.random.default_rng(0)
    columns = {name: random.random(rows) for name in "abc"}
    return pa.table(columns | {"city": random.choice(["Oslo", "Lima", "Pune"], rows)})


def with_pandas():
    text = table(100_000).to_pandas().to_csv(index=False).encode()

    def job():
        for chunk in pd.read_csv(io.BytesIO(text), chunksize=10_000):
            chunk[chunk["a"] > 0.8].to_csv(io.StringIO())

    return job


def with_arrow():
    pq.write_table(whole := table(1_000_000), source := io.BytesIO())

    def job():
        with pq.ParquetWriter(io.BytesIO(), whole.schema) as writer:
            for batch in pq.ParquetFile(source).iter_batches():
                writer.write_batch(batch.filter(pc.greater(batch["a"], 0.5)))

    return job


JOBS = {"pandas": with_pandas, "Arrow": with_arrow}

if __name__ == "__main__":
    job = JOBS[sys.argv[1]]()
    for _ in sys.stdin:
        start = time.perf_counter()
        job()
        print(time.perf_counter() - start, flush=True)
