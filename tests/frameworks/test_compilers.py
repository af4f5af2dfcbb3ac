"""TorchScript and torch.compile take code that uses wrappers."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import pipestats as ps

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")

AGG = ps.InMemoryAggregator()
X = torch.ones(2)


@ps.stage("s", aggregator=AGG)
def double(x):
    return 2 * x


def calls_a_stage(x):
    return double(x) + 1


class Decorated(nn.Module):
    @ps.stage("s", aggregator=AGG)
    def forward(self, x):
        return x + 1


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = double

    def forward(self, x):
        return self.function(x)


def linear():
    return ps.stage(nn.Linear(2, 2), "s", aggregator=AGG)


MODELS = {
    "function": lambda: double,
    "caller": lambda: calls_a_stage,
    "module": linear,
    "submodule": lambda: nn.Sequential(linear(), nn.ReLU()),
    "forward": Decorated,
    "attribute": Holder,
}


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "eager", **options})


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(("compiler", "calls"), [(torch.jit.script, 3), (compiled, 6)])
def test_a_compiled_stage_gives_the_same_and_the_original_still_counts(compiler, calls, make):
    model, before = make(), AGG.snapshot()
    result = compiler(model)
    for _ in range(3):
        assert torch.equal(result(X), model(X))
    assert (AGG.snapshot() - before)["s"].elements == calls


def total(values):
    return sum(x for x in values), isinstance(values, list)


@pytest.mark.parametrize("kind", [list, tuple, iter, torch.utils.data.DataLoader])
def test_compiled_code_reads_a_watched_source(kind, watch, stats):
    function, (expected, is_list) = compiled(total), total(kind([X] * 3))
    for _ in range(2):
        result = function(watch(kind([X] * 3)))
        assert (result[0].tolist(), result[1]) == (expected.tolist(), is_list)
    assert stats().elements == 6


def test_what_a_stage_wraps_is_still_compiled():
    graphs = []
    compiled(double, backend=lambda graph, _: graphs.append(graph) or graph)(X)
    assert "mul" in graphs[-1].code


def test_a_whole_graph_fails_with_the_remedy():
    with pytest.raises(Exception, match=r"pipestats\.unwrap"):
        compiled(calls_a_stage, fullgraph=True)(X)


def test_compiled_code_reads_a_loader_under_run(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "total = torch.compile(lambda loader: sum(x for x in loader), backend='eager')\n"
        "print(total(torch.utils.data.DataLoader(range(4))).item())\n"
    )
    command = [sys.executable, "-m", "pipestats", "run", str(tmp_path / "job.py")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("6\n")
    assert "Dynamo" not in done.stderr
