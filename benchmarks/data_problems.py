"""Real data with a planted fault: does the report name its field and first element?

Healthy streams must have no problem at all. Pass words to run only the cases whose name holds them
all, a number as the seed, and `-v` to print every problem.
"""

import sys

import numpy as np
from data_cases import FAULTS, HEALTHY
from harness import show_shares
from torch.utils.data import DataLoader

import pipestats as ps
from pipestats.diagnosis import drift

EARLY_LOOKS = (0, 3, 30, 300)  # A stream with rules is also judged after these elements.


def problems(case):
    agg, elements, found = ps.InMemoryAggregator(), case.elements, []
    stream = ps.watch(elements, "data", aggregator=agg, fields=True, expect=case.expect)
    with ps.Run([], agg) as run:
        for number, _ in enumerate(
            run.steps(stream) if isinstance(elements, DataLoader) else stream
        ):
            if case.expect and number in EARLY_LOOKS:
                found += ps.report(agg).problems
    if case.baseline:
        list(
            ps.watch(
                case.baseline, "data", aggregator=(old := ps.InMemoryAggregator()), fields=True
            )
        )
        changes = drift.changes(old.snapshot(), agg.snapshot())
        found += [ps.Problem("drift", one.message, field=one.field) for one in changes if one.field]
    return [*found, *ps.report(agg).problems]


def main(words, seed=0):
    named, alone, healthy = [], [], []
    for cases in (*FAULTS, *HEALTHY):
        for case in cases(np.random.default_rng(seed)):
            if not all(word in case.name for word in words if word != "-v"):
                continue
            found = problems(case)
            if case.field is None:
                healthy.append(good := not found)
            else:
                places = [(problem.field, problem.index) for problem in found]
                named.append((case.field, case.index) in places)
                alone.append(all(field == case.field for field, _ in places))
                good = named[-1] and alone[-1]
            said = ", ".join(f"{one.kind} {one.field} {one.index}" for one in found)
            planted = f": {case.field} {case.index}" if case.field else ""
            missed = "" if good else f"  <- missed{planted}"
            print(f"{case.name:<60} {said or '-'}{missed}", flush=True)
            for problem in found if "-v" in words or not good else ():
                print(f"    {problem}")
    targets = (
        ("planted field and element named", named, 0.95),
        ("no other field blamed", alone, 1),
        ("healthy, and nothing blamed", healthy, 1),
    )
    show_shares(targets)


if __name__ == "__main__":
    seeds = [int(word) for word in sys.argv[1:] if word.isdigit()]
    main([word for word in sys.argv[1:] if not word.isdigit()], *seeds)
