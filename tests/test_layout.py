"""The package's shape, and the import paths that have been released."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

import pipestats as ps
from pipestats import notices

PACKAGE = Path(ps.__file__).parent

RELEASED = {
    "aggregators": "Accumulator InMemoryAggregator StatsAggregator default_aggregator snapshot",
    "diagnosis": "Report Stall diagnose",
    "integrations.distributed": "gather",
    "integrations.ray": "collect",
    "integrations.torch": "instrument",
    "measure": "UnmeasurableError count_nonfinite register_type sizeof",
    "monitors": "BaseMonitor EveryN NaNMonitor Run TerminateOnNaN Watchdog report",
    "prometheus": "PrometheusAggregator push serve write_textfile",
    "stats": "Buffer Finding GroupStats Histogram InFlight Lane RunStats Snapshot StageStats",
    "wrap": "bytes_produced_stats latency_stats prefetch span stage unwrap watch",
}


def imported(node):
    """What runs, at the top or in a function, but not what only a type checker reads."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_no_import_goes_in_a_circle():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for name, path in paths.items():
        targets = imported(ast.parse(path.read_text()))
        modules = (one if one in paths else one.rpartition(".")[0] for one in targets)
        graph[name] = set(modules) & paths.keys()
    assert "pipestats.stats" in graph["pipestats.wrap.call"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_import_path_works(module):
    loaded = importlib.import_module(f"pipestats.{module}")
    for name in RELEASED[module].split():
        assert getattr(loaded, name) is getattr(ps, name, getattr(loaded, name))


def test_a_private_name_that_has_gone_warns_once(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(notices, "_said", set())

    class Changed(torch.utils.data.DataLoader):
        _auto_collation = property(lambda self: self.renamed)

        def __iter__(self):
            return iter([[1, 2], [3, 4]])

    loader, agg = torch.utils.data.DataLoader(range(4), 2), ps.InMemoryAggregator()
    loader.__class__ = Changed
    with pytest.warns(ps.PipestatsWarning, match="a batch counts as one row") as caught:
        for _ in range(2):
            assert list(iter(ps.watch(loader, "x", aggregator=agg))) == [[1, 2], [3, 4]]
    assert (len(caught), agg.snapshot()["x"].rows) == (1, 4)
