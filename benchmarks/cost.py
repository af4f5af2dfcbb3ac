"""What leaving pipestats on costs, beside the other ways to get such numbers.

Pass any of `elements`, `steps` and `imports` to run only those parts.
"""

import io
import logging
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from harness import best, show
from prometheus_client import CollectorRegistry, Histogram

import pipestats as ps

COUNT = 3 * 4096  # whole laps of the ring; short rounds find the quiet moments of a shared machine
ARRAY = np.zeros(256, np.float32)
BYTES, ARRAYS = [bytes(1024)] * COUNT, [ARRAY] * COUNT
DICTS = [{"image": ARRAY, "label": 3, "weight": 0.5, "name": "img/0137.png"}] * COUNT


def drain(iterable):
    for _ in iterable:
        pass


class Floor:
    """Only reads the clock twice."""

    def __init__(self, iterable):
        self.iterator = iter(iterable)

    def __iter__(self):
        return self

    def __next__(self):
        start = time.perf_counter()
        element = next(self.iterator)
        self.latency = time.perf_counter() - start
        return element


class ByHand(Floor):
    """What one would write: two histograms, with labels bound beforehand."""

    def __init__(self, iterable, observers, size=len):
        super().__init__(iterable)
        (self.observe_latency, self.observe_size), self.size = observers, size

    def __next__(self):
        start = time.perf_counter()
        element = next(self.iterator)
        self.observe_latency(time.perf_counter() - start)
        self.observe_size(self.size(element))
        return element


def prometheus_observers():
    registry = CollectorRegistry()
    latency = Histogram("latency", "", ["tag"], registry=registry)
    size = Histogram("size", "", ["tag"], registry=registry, buckets=[4**n for n in range(2, 16)])
    return latency.labels("x").observe, size.labels("x").observe


def opentelemetry_observers():
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    meter, tag = MeterProvider([InMemoryMetricReader()]).get_meter("bench"), {"tag": "x"}
    latency, size = meter.create_histogram("latency"), meter.create_histogram("size")
    return lambda value: latency.record(value, tag), lambda value: size.record(value, tag)


def grain_pipeline(timed, maps):
    from grain import MapDataset, ReadOptions, experimental

    modes = experimental.ExecutionTrackingMode
    dataset = MapDataset.source(BYTES).to_iter_dataset(ReadOptions(0, 0))
    for _ in range(maps):
        dataset = dataset.map(same)
    options = experimental.DatasetOptions(
        execution_tracking_mode=modes.STAGE_TIMING if timed else modes.DISABLED
    )
    return experimental.WithOptionsIterDataset(dataset, options)


def same(element):
    return element


def dict_size(element):
    return sum(
        v.nbytes if type(v) is np.ndarray else len(v) if type(v) is str else 8
        for v in element.values()
    )


def elements():
    from tqdm import tqdm

    prometheus, opentelemetry = prometheus_observers(), opentelemetry_observers()
    function, items = ps.stage(same, "stage"), ps.watch(ARRAYS, "items")
    rivals = {
        "floor: two clock reads": lambda: drain(Floor(BYTES)),
        "tqdm": lambda: drain(tqdm(BYTES, file=io.StringIO())),
        "prometheus-client wrapper": lambda: drain(ByHand(BYTES, prometheus)),
        "the same, sizing a dict": lambda: drain(ByHand(DICTS, prometheus, dict_size)),
        "OpenTelemetry SDK": lambda: drain(ByHand(BYTES, opentelemetry)),
        "watch, bytes": lambda: drain(ps.watch(BYTES, "bytes")),
        "watch, array": lambda: drain(ps.watch(ARRAYS, "arrays")),
        "stage, bytes": lambda: drain(map(function, BYTES)),
        "stage, array": lambda: drain(map(function, ARRAYS)),
        "the stage's function alone": lambda: drain(map(same, BYTES)),
        "watch, dict of four fields": lambda: drain(ps.watch(DICTS, "dicts")),
        "watch, bytes, rows=": lambda: drain(ps.watch(BYTES, "rows", rows=len)),
        "watch, bytes, key=": lambda: drain(ps.watch(BYTES, "key", key=len)),
        "watch, bytes, by=": lambda: drain(ps.watch(BYTES, "by", by=len)),
        "watch, array by index": lambda: drain(map(items.__getitem__, range(COUNT))),
        "watch, array, scanned": lambda: drain(ps.watch(ARRAYS, "scans", on_nonfinite="count")),
    }
    times = best(rivals, 80)
    # Grain's cost for one stage is what timing adds to four more of them, divided by four.
    grain = {(timed, maps): grain_pipeline(timed, maps) for timed in (0, 1) for maps in (1, 5)}
    both = best(
        {
            **{key: lambda d=d: drain(d) for key, d in grain.items()},
            "unit": rivals["prometheus-client wrapper"],
        },
        15,
    )
    added = (both[1, 5] - both[0, 5] - both[1, 1] + both[0, 1]) / 4
    unit = times["prometheus-client wrapper"]
    times["Grain's stage timing"] = added / both["unit"] * unit
    for name in ("stage, bytes", "stage, array"):
        times[name] -= times["the stage's function alone"]
    del times["the stage's function alone"]
    for name, seconds in times.items():
        print(f"{name:<40} {seconds / COUNT * 1e9:8,.0f} ns per element {seconds / unit:7.2f}")
    ours = [name for name in times if name.endswith(("bytes", "array"))]
    fields = times["watch, dict of four fields"]
    return [
        *((f"{name} / prometheus-client wrapper", times[name] / unit, 0.4) for name in ours),
        *((f"{name} / Grain", times[name] / times["Grain's stage timing"], 0.5) for name in ours),
        (
            "watch, dict / the wrapper on the same dicts",
            fields / times["the same, sizing a dict"],
            0.55,
        ),
        *((f"{n} / plain", times[n] / times["watch, bytes"], 2) for n in times if n.endswith("=")),
        ("watch, dict / the wrapper on bytes", fields / unit, 0.55),
    ]


def steps():
    agg, observers = ps.InMemoryAggregator(), prometheus_observers()
    data = ps.watch(BYTES[:2000], "train", aggregator=agg, on_nonfinite="count")
    drain(data)

    def loop(every, iterable):
        monitors = [
            ps.NaNMonitor(every_n_steps=every),
            ps.TerminateOnNaN(),
            ps.ThroughputMonitor(every_n_steps=every, min_elements_per_second=1),
            ps.Watchdog(60),
        ]
        with ps.Run(monitors, agg) as run:
            for _ in run.steps(iterable):
                run.log(loss=0.5)

    rivals = {"quiet": lambda: loop(10**9, BYTES), "polling": lambda: loop(1, data)}
    times = best({**rivals, "unit": lambda: drain(ByHand(BYTES, observers))}, 20)
    print(f"a step in which both monitors poll: {times['polling'] / 2000 * 1e6:.0f} us")
    return [
        ("a step of Run / prometheus-client wrapper's element", times["quiet"] / times["unit"], 4)
    ]


def imports():
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode, whatever this environment's settings are.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def seconds(code):
            timed = f"from time import perf_counter as t; s = t(); {code}; print(t() - s)"
            return float(subprocess.check_output([sys.executable, "-c", timed], env=env))

        codes = (
            "import numpy",
            "import pipestats",
            "import pipestats as p; p.Run, p.watch([], 'x')",
        )
        numpy, ours, used = map(min, zip(*([*map(seconds, codes)] for _ in range(25)), strict=True))
    print(f"import, then a first watch and Run / import numpy: {used / numpy:.2f}")
    return [("import pipestats / import numpy", ours / numpy, 1.3)]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    parts = [
        part for part in (elements, steps, imports) if part.__name__ in sys.argv or not sys.argv[1:]
    ]
    show([row for part in parts for row in part()])
