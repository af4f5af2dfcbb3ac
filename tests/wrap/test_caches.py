"""A cache hits and misses as it would without the wrappers in its key."""

import hashlib
import pickle

import joblib
import pytest

import pipestats as ps

CACHING = """
import joblib
import pipestats as ps
from dask.base import tokenize

memory = joblib.Memory("cache", verbose=0)

@ps.stage("add", key=lambda x: x)
def add(x, verbose=False):
    print("add")
    return x + STEP

@memory.cache
def total(values, function):
    print("total")
    return sum(map(function, values))

memory.cache(add, ignore=["verbose"])(1, verbose=VERBOSE)
total(ps.watch([1, LAST], "values"), ps.stage(abs, "abs"))
words = ps.watch({*"abcdefgh", str(LAST)}, "words")
print(tokenize(add), tokenize(words), tokenize(ps.watch(iter([LAST]), "iterator")))
"""


def test_across_runs_only_a_change_of_code_or_data_misses(script):
    def run(step, last, seed):
        source = CACHING.replace("STEP", step).replace("LAST", last).replace("VERBOSE", seed)
        lines = script(source, env={"PYTHONHASHSEED": seed}).stdout.splitlines()
        return lines[:-1], lines[-1].split()

    first, same, changed = run("1", "2", "1"), run("1", "2", "2"), run("5", "3", "1")
    assert (first[0], same[0], changed[0]) == (["add", "total"], [], ["add", "total"])
    assert first[1] == same[1]
    assert not set(first[1]) & set(changed[1])


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def scale(self, x):
        return self.factor * x


def test_a_staged_methods_object_is_part_of_joblibs_key(tmp_path, agg):
    memory = joblib.Memory(tmp_path, verbose=0)
    stages = [ps.stage(Scaler(factor).scale, "s", aggregator=agg) for factor in (2, 3, 2)]
    assert [memory.cache(stage)(1) for stage in stages] == [2, 3, 2]
    assert agg.snapshot()["s"].elements == 2


def content_hash(value):
    return hashlib.sha256(pickle.dumps(value)).digest()


@pytest.mark.parametrize("key", [joblib.hash, content_hash])
@pytest.mark.parametrize("wrap", [ps.watch, ps.prefetch])
def test_a_key_has_the_data_and_not_the_aggregator(wrap, key):
    keys = [key(wrap([n], "s", aggregator=ps.InMemoryAggregator())) for n in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_bytes_that_were_taken_for_a_key_warn_when_they_are_used(watch):
    def fingerprint(value):
        return pickle.dumps(value)

    with pytest.warns(ps.PipestatsWarning, match="could not be pickled"):
        assert list(pickle.loads(fingerprint(watch([1])))) == [1]


def test_a_name_further_up_the_stack_makes_no_key(watch, stats):
    def clone(value):
        return pickle.loads(pickle.dumps(value))

    def fingerprint(value):
        return list(clone(value))

    assert (fingerprint(watch([1])), stats().elements) == ([1], 1)
