"""A pipeline's `memory` works across runs with a stage among its steps."""

FITTING = """
import sys
import numpy as np
import pipestats as ps
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

@ps.stage("features")
def features(table):
    return table

pipeline = make_pipeline(FunctionTransformer(features), DummyRegressor(), memory="cache")
pipeline.fit(np.full((2, 1), int(sys.argv[1])), [1, 2])
print(ps.snapshot()["features"].elements)
"""


def test_a_pipelines_cache_is_hit_by_the_next_run_unless_the_data_changed(script):
    runs = [script(FITTING, value) for value in "112"]
    assert [(run.stdout.strip(), run.stderr) for run in runs] == [("1", ""), ("0", ""), ("1", "")]
