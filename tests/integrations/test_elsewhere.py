"""A wrapper that is unpickled where its store doesn't exist."""

import json
from pathlib import Path

import pytest

SENDER = """
    import pickle, sys
    import pipestats as ps

    aggregator = ps.InMemoryAggregator() if sys.argv[1] == "own" else None
    data = ps.watch([1, -2, 3], "read", aggregator=aggregator, rows=lambda x: 10)
    with open("wrappers.pickle", "wb") as file:
        pickle.dump((data, ps.stage(abs, "abs", aggregator=aggregator)), file)
"""

RECEIVER = """
    import json, pathlib, pickle
    import pipestats as ps

    results = []
    for _ in range(3):
        data, function = pickle.loads(pathlib.Path("wrappers.pickle").read_bytes())
        results += map(function, data)
    print(json.dumps([results, {tag: stage.rows for tag, stage in ps.snapshot().items()}]))
"""


@pytest.mark.parametrize("warnings", ["always", "error"])
@pytest.mark.parametrize("aggregator", ["default", "own"])
def test_data_flows_and_one_warning_says_how_to_collect(script, tmp_path, aggregator, warnings):
    script(SENDER, aggregator)  # its store goes when it ends
    done = script(RECEIVER, env={"PYTHONWARNINGS": warnings})
    assert json.loads(done.stdout) == [[1, 2, 3] * 3, {"read": 90, "abs": 9}]
    assert done.stderr.count("unpickled where its store") == 1
    assert "pipestats.serve()" in done.stderr and "ray.collect()" in done.stderr
    assert not list((tmp_path / "tmp").iterdir())


def test_wrappers_that_the_first_release_pickled_still_load(script):
    source = """
        import pickle, sys, pipestats as ps
        data, function = pickle.load(open(sys.argv[1], "rb"))
        print(*map(function, data), ps.snapshot()["abs"].elements)
    """
    assert script(source, Path(__file__).with_name("released.pickle")).stdout == "1 2 2\n"


@pytest.mark.parametrize(
    ("aggregator", "host", "warnings"),
    [("default", "same", 0), ("default", "other", 1), ("own", "same", 1)],
)
def test_a_program_with_stages_is_warned_only_if_counts_may_be_missed(
    script, aggregator, host, warnings
):
    script(SENDER, aggregator)
    start = """
    import platform, sys, pipestats as ps
    ps.stage(abs, "abs")
    if sys.argv[1] == "other":
        platform.node = lambda: "another host"
    """
    done = script(start + RECEIVER, host)
    assert json.loads(done.stdout)[1] == {"read": 90, "abs": 9}
    assert done.stderr.count("unpickled where its store") == warnings
