"""Runs each fault at full size, in a process of its own under a cap on memory and time.

Pass a name to run only that one, and a number after it for another size.
"""

import gc
import logging
import os
import resource
import subprocess
import sys
import threading
import time
import warnings

import faults
from harness import best

import pipestats as ps

SIZES = {
    "kills": 1000,
    "threads_at_once": 100_000,
    "forks_while_reading": 300,
    "interrupts": 20_000,
    "reentrant_snapshots": 20_000,
    "fuzzed_files": 20_000,
    "fuzzed_json": 20_000,
}
# These run at a tenth of the size first, and must leave no larger a footprint at the whole.
GROWING = {
    "short_threads": 10_000,
    "short_workers": 10_000,
    "short_iterators": 100_000,
    "dying_consumers": 30_000,
    "elements": 100_000_000,
}
# So do these, which have everything on. A tenth is enough to fill the history and the rings.
EVERYTHING = {"service": 1_500_000, "training": 2000}
# For 1,000 threads with 20 stages: the elements in each, and the most MiB on disk and resident.
CROWDS = {"crowd_with_few_elements": (5, 84, 300), "crowd_with_many_elements": (300, 84, 373)}
MEMORY_CAP, SECONDS_CAP = 4 * 2**30, 1800


def footprint(agg, rounds=10_000):
    gc.collect()
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * resource.getpagesize()
    files = list(os.scandir(agg._store.path))
    # Two footprints lie minutes apart, and a shared machine's speed drifts by half in that time.
    times = best({"snapshot": agg.snapshot, "unit": lambda: sorted(map(str, range(5000)))}, rounds)
    return {
        "MiB resident": resident / 2**20,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "files": len(files),
        "KiB on disk": sum(file.stat().st_size for file in files) / 1024,
        "units of time per snapshot": times["snapshot"] / times["unit"],
    }


def with_everything(name, size):
    import everything  # Its libraries would add to the other loads' memory.

    agg = getattr(everything, name)(size)
    with ps.serve(0, aggregator=agg) as server:
        return footprint(agg, 200) | {
            "series": everything.scrape(server.port).count("\npipestats_")
        }


def crowd(name):
    threading.stack_size(2**19)  # Stacks count against the cap on memory, touched or not.
    each, most_disk, most_resident = CROWDS[name]
    agg = faults.crowded_threads(1000, each)
    disk = sum(file.stat().st_size for file in os.scandir(agg._store.path)) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    print(f"{name}: exact; {disk:.0f} MiB on disk, at most {peak:.0f} MiB resident")
    fits = disk <= most_disk and peak <= most_resident
    sys.exit(0 if fits else f"{name}: the footprint is too large")


def run(name, size=None):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("error", RuntimeWarning)
    if name in CROWDS:
        crowd(name)
    fault, start = getattr(faults, name, None), time.perf_counter()
    size = int(size or {**SIZES, **GROWING, **EVERYTHING}[name])
    if name in SIZES:
        fault(size)
        print(f"{name}: {size:,} passed in {time.perf_counter() - start:.0f} s")
        return
    small, large = (
        footprint(fault(one)) if fault else with_everything(name, one) for one in (size // 10, size)
    )
    changes = ", ".join(f"{small[unit]:.4g} -> {large[unit]:.4g} {unit}" for unit in small)
    flat = all(large[unit] <= 1.5 * small[unit] for unit in small)
    print(f"{name}: {size:,} exact in {time.perf_counter() - start:.0f} s; from a tenth: {changes}")
    sys.exit(0 if flat else f"{name}: the footprint grew")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        logging.getLogger("pipestats").addHandler(logging.NullHandler())
        run(*sys.argv[1:])
    else:
        runs = [
            subprocess.run([sys.executable, __file__, name], timeout=SECONDS_CAP)
            for name in {**SIZES, **GROWING, **CROWDS, **EVERYTHING}
        ]
        sys.exit(any(done.returncode for done in runs))
