"""Runs a driver's scenarios in order, and saves what each returned and which warnings it gave."""

import json
import time
import traceback
import warnings
from pathlib import Path

import pipestats as ps

SCENARIOS = []
scenario = SCENARIOS.append


def count(tag, aggregator=None):
    snapshot = ps.snapshot(aggregator)
    return snapshot[tag].elements if tag in snapshot else 0


def apply(function, elements):
    return [function(element) for element in elements]


def play(*arguments):
    results = {}
    for one in SCENARIOS:
        began = time.monotonic()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                value = one(*arguments)
            except Exception:
                value = traceback.format_exc()
        said = [str(w.message) for w in caught if w.category is ps.PipestatsWarning]
        results[one.__name__] = value, said
        print(f"{one.__name__} ({time.monotonic() - began:.1f} s): {value} {said}", flush=True)
    Path("results.json").write_text(json.dumps(results))
