"""What needs a real GPU. All of it is skipped without one."""

import contextlib
import itertools
import math
import sys

import pytest

import pipestats as ps
from pipestats.integrations.torch import instrument
from tests.cli.conftest import PIPESTATS, execute, write

torch = pytest.importorskip("torch")
data = torch.utils.data

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
BUSY_CYCLES = 4 * 10**9  # The GPU takes about two seconds for them.


@contextlib.contextmanager
def never_waiting():
    """torch's debug mode misses a wait for an event, so the GPU must also still be busy after."""
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    done = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not done.query()


def planted(dtype=torch.float32):
    x = torch.zeros(4, 6, device="cuda")
    x[1, 2], x[3, 0] = math.nan, math.nan
    return x.to(dtype)


@pytest.mark.filterwarnings("error::pipestats.PipestatsWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"size": "sampled"}, {"fields": True}, {"on_nonfinite": "count", "fields": True}],
    ids=str,
)
def test_measuring_never_waits_for_the_gpu(watch, stats, options):
    batch = {
        "x": planted(),
        "y": torch.arange(4, device="cuda"),
        "w": torch.ones((), device="cuda"),
    }
    list(watch([batch] * 10, "warm-up", **options))  # CUDA waits as it first loads a kernel.
    with never_waiting():
        list(itertools.islice(watch([batch] * 10, **options), 8))
    found = stats()
    assert (found.size_bytes.max, found.failures) == (4 * 24 + 8 * 4 + 4, 0)
    assert found.nan == (16 if "on_nonfinite" in options else 0)
    assert "fields" not in options or found.fields["x"].shapes == {(4, 6): 8}


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e5m2"]
)
@pytest.mark.parametrize(
    "view",
    [lambda x: x, torch.t, lambda x: x[1::2], lambda x: x.expand(3, 4, 6), lambda x: x[1, 2]],
)
def test_a_scan_finds_what_it_finds_on_the_host(dtype, view):
    x = planted(getattr(torch, dtype))
    found = ps.count_nonfinite(view(x))
    assert found.nan and found == ps.count_nonfinite(view(x.cpu()))


def test_a_scan_sees_the_values_of_its_moment_on_a_side_stream(watch, stats):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(3 << 20, device="cuda", requires_grad=True) + 0
        torch.cuda._sleep(BUSY_CYCLES // 100)
        x.detach()[-1:].fill_(math.inf)
        for one in watch([x], on_nonfinite="count"):
            one.detach().zero_()
    assert (stats().inf, stats().first_nonfinite.path) == (1, f"[{(3 << 20) - 1}]")


def test_a_nan_raises_and_stops_a_run(agg, watch):
    with pytest.raises(ps.NonFiniteError, match=r"\[1, 2\]"):
        list(watch([planted()], on_nonfinite="raise"))
    losses = torch.tensor([1, 1, math.nan, 1], device="cuda", requires_grad=True)
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        for loss in run.steps(losses):
            run.log(loss=loss)
    assert run.global_step == 3 and "NaN" in run.stop_reason


def test_logging_a_loss_never_waits_for_the_gpu(agg):
    loss = torch.ones((), device="cuda")
    with ps.Run([], agg) as run, never_waiting():
        for _ in itertools.islice(run.steps(range(9)), 5):
            run.log(loss=loss)


@pytest.mark.parametrize("mode", [{}, FORKED, {**FORKED, "persistent_workers": True}], ids=str)
def test_batches_are_pinned_and_forks_survive_pending_scans(agg, watch, mode):
    samples = data.TensorDataset(torch.rand(32, 100), torch.arange(32))
    loader = data.DataLoader(samples, 4, pin_memory=True, **mode)
    loader = instrument(loader, "t", aggregator=agg, on_nonfinite="count", fields=True)
    move = ps.stage(lambda x: x.cuda(non_blocking=True), "s", aggregator=agg, on_nonfinite="count")
    for _ in range(2):
        assert all(x.is_pinned() and y.is_pinned() and move(x).is_cuda for x, y in loader)
        move(samples[0][0])
    snapshot = agg.snapshot()
    assert (snapshot["t/pin"].elements, snapshot["t"].fields["[1]"].max) == (16, 31)
    assert not any(stage.failures or stage.unscanned for stage in snapshot.values())


@pytest.mark.parametrize("action", ["count", "raise"])
def test_a_graph_is_captured_with_a_stage_inside_and_a_scan_pending(agg, stats, action):
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    double = ps.stage(lambda x: 2 * x, "s", aggregator=agg, on_nonfinite=action)
    double(x)
    with pytest.warns(ps.PipestatsWarning, match="being captured"), torch.cuda.graph(graph):
        y = double(x)
        list(ps.watch(range(3), "layers", aggregator=agg))  # A pass's end reads pending scans.
        agg.snapshot()
    x.fill_(3)
    graph.replay()
    assert (y.tolist(), stats().unscanned, stats().failures) == ([6] * 8, 1, 0)


TRAINING = """
    import sys, torch
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    x, y = torch.rand(256, 16), torch.rand(256, 1)
    x[77, 3] = float("nan")
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.01)
    inputs, targets = torch.zeros(8, 16, device="cuda"), torch.zeros(8, 1, device="cuda")
    forward = lambda: (model(inputs) - targets).square().mean()
    if sys.argv[1] == "compiled":
        forward = torch.compile(forward, mode="reduce-overhead")

    def step():
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step()
        return loss.detach().clone()

    if sys.argv[1] == "graph":
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            static = step()
        step = lambda: graph.replay() or static.clone()

    losses = []
    loader = DataLoader(TensorDataset(x, y), 8, num_workers=2, pin_memory=True,
                        multiprocessing_context="fork")
    for epoch in range(2):
        for number, (a, b) in enumerate(loader):
            torch.cuda.set_sync_debug_mode("error" if number > 3 else "default")
            inputs.copy_(a, non_blocking=True), targets.copy_(b, non_blocking=True)
            losses.append(step())
            torch.cuda.set_sync_debug_mode("default")
    print(torch.stack(losses).tolist())
"""


@pytest.mark.parametrize("how", ["eager", "graph", "compiled"])
def test_training_has_the_same_losses_under_run(tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "job.py", TRAINING)
    plain = execute(sys.executable, "job.py", how)
    assert plain.returncode == 0, plain.stderr
    for options in ([], ["--check"]):
        done = execute(*PIPESTATS, "run", *options, "--save", "run.json", "job.py", how)
        assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
        assert "Warning: pipestats" not in done.stderr and "loader/pin" in done.stderr
    problems = ps.report(ps.Snapshot.from_json((tmp_path / "run.json").read_text())).problems
    found = {
        problem.field == "loss": problem for problem in problems if problem.kind == "nonfinite"
    }
    assert found[False].index == 77
    # A graph's replay calls no `backward`.
    assert how == "graph" or "step 10" in found[True].message
