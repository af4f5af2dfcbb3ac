"""What `pipestats run` costs on ordinary loaders and ETL jobs, and whether its report says so.

A plain process and one under `run` take turns at short epochs, since a shared machine's speed
drifts by more than their difference. Pass loaders' names to run only those.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from etl_jobs import JOBS
from harness import show
from loaders import LOADERS

import pipestats as ps

SCRIPT = str(Path(__file__).with_name("loaders.py"))
ETL_SCRIPT = str(Path(__file__).with_name("etl_jobs.py"))
PAIRS, EPOCHS = 4, 12  # Processes differ by where their memory happens to lie, so pairs repeat.
CHECKED_PAIRS = 12  # With so many, the standard error of the ratio is under 0.01.
SLOW_SAMPLE, SLOWER, EACH_STAGE, SLOWER_CHECKED = 3e-3, 1.03, 2e-6, 1.08


def epoch(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def pair(name, saved, *flags):
    """Each epoch's seconds without and with `run`, the snapshot, and the cost that it states."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    script = ETL_SCRIPT if name in JOBS else SCRIPT
    both = [
        subprocess.Popen([sys.executable, *before, script, name], text=True, **pipes)
        for before in ((), ("-m", "pipestats", "run", *flags, "--save", saved))
    ]
    epochs = []
    for number in range(EPOCHS + 1):
        order = -1 if number % 2 else 1
        epochs.append([epoch(process) for process in both[::order]][::order])
    for process in both:
        process.communicate()
    snapshot = ps.Snapshot.from_json(Path(saved).read_text())
    report = " ".join(ps.report(snapshot).advice)  # The text leaves a small cost out.
    stated = float(re.search(r"and ([\d.]+)% of the loop's time", report)[1]) / 100
    return epochs[1:], snapshot, stated


def measure(name, saved):
    epochs, snapshots, stated = zip(*(pair(name, saved) for _ in range(PAIRS)), strict=True)
    epochs, snapshot = [times for one in epochs for times in one], snapshots[0]
    ratio = statistics.median(run / plain for plain, run in epochs)
    workers = len(snapshot["loader/fetch"].lanes) if LOADERS[name]()[1] else 1
    samples = snapshot["loader"].rows / (EPOCHS + 1)
    sample = statistics.median(plain for plain, _ in epochs) * workers / samples
    stages = len(snapshot)
    limit = SLOWER + (0 if sample >= SLOW_SAMPLE else EACH_STAGE * stages / sample)
    measured, said = 1 - 1 / ratio, statistics.median(stated)
    print(
        f"{name}: {sample * 1e6:,.1f} us a sample; {stages} stages add "
        f"{(ratio - 1) * sample / stages * 1e6:.1f} us each; measuring is {measured:.1%} of the "
        f"time, and is stated as {said:.1%}"
    )
    factor = max(said / measured, measured / said) if min(said, measured) > 0 else float("inf")
    return [(f"{name}: run / python", ratio, round(limit, 3)), (f"{name}: stated cost", factor, 2)]


def measure_job(name, saved):
    epochs = [times for _ in range(PAIRS) for times in pair(name, saved)[0]]
    ratio = statistics.median(run / plain for plain, run in epochs)
    return [(f"{name}: run / python", ratio, SLOWER)]


def measure_check(name, saved, pairs=PAIRS):
    epochs = [times for _ in range(pairs) for times in pair(name, saved, "--check")[0]]
    ratio = statistics.median(run / plain for plain, run in epochs)
    return [(f"{name}: run --check / python", ratio, SLOWER_CHECKED)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or [*LOADERS, *JOBS]:
            show((measure_job if name in JOBS else measure)(name, f"{folder}/run.json"))
            if name == "JPEG":
                show(measure_check(name, f"{folder}/run.json", CHECKED_PAIRS))
            elif name in ("small images", "tiny tensors"):  # Quick samples have no target for it.
                work, ratio, _ = measure_check(name, f"{folder}/run.json")[0]
                print(f"{work}: {ratio:.2f}")
