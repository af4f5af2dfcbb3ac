"""`export(mlflow.log_metrics)`, as MLflow's own client finds it in a local store."""

import json

from tests.frameworks.programs import run_source

PROGRAM = """
import json, os, time

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
import pipestats as ps

mlflow.set_tracking_uri("sqlite:///runs.db")
client = mlflow.MlflowClient()


def steps():
    history = client.get_metric_history(run.info.run_id, "filter_is_english_/elements")
    return sorted((metric.step, metric.value) for metric in history)


def read(count):
    rows = [{"a/../b": 2.0, "gap": float("nan")}] * count
    list(ps.watch(rows, "filter(is_english)", fields=True, by=lambda row: "<g>" * 100))


with mlflow.start_run() as run:
    read(3)
    with ps.export(mlflow.log_metrics, every_seconds=0.1):
        while not steps():
            time.sleep(0.01)
        read(5)
runs = [one.data.metrics for one in client.search_runs([run.info.experiment_id])]
print(json.dumps({"runs": runs, "steps": steps()}))
"""


def test_each_window_is_a_step_of_the_active_run_and_no_name_is_refused(tmp_path):
    done = run_source(PROGRAM, tmp_path, timeout=120)
    found = json.loads(done.stdout.splitlines()[-1])
    (metrics,) = found["runs"]
    steps, counts = zip(*found["steps"], strict=True)
    assert steps == tuple(range(len(steps))) and (counts[0], sum(counts)) == (3, 8)
    assert [value for name, value in metrics.items() if name.endswith("/max")] == [2.0]
    assert sum("/groups/" in name for name in metrics) == 1
    assert "PipestatsWarning" not in done.stderr
