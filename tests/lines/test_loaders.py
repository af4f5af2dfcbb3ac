"""Lines in a DataLoader's workers, under `pipestats run`, and beside torch.compile."""

import re
import time
from pathlib import Path

import pytest

import pipestats as ps
from pipestats.integrations.torch import instrument
from pipestats.stats.lines import Lines
from tests.cli.conftest import PIPESTATS, execute
from tests.lines.conftest import drive

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("quick_torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "monolithic_dataset.py"


class Blur:
    def __call__(self, value):
        time.sleep(0.002)
        return value


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = Blur()

    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.003)
        return self.transform(index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in range(48):
            time.sleep(0.003)
            yield number


class Order:
    """It has a slow line, since a quick sampler gets lines only if it happens to lose its core."""

    def __iter__(self):
        for index in range(96):
            time.sleep(0.001)
            yield index


def collate(samples):
    time.sleep(0.004)
    return samples


@pytest.mark.parametrize(
    ("dataset", "start"), [(Samples, "fork"), (Samples, "spawn"), (Stream, "fork"), (Stream, None)]
)
def test_a_loaders_parts_have_lines(agg, dataset, start):
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    sampler = Order() if dataset is Samples else None
    loader = torch.utils.data.DataLoader(
        dataset(), 2, sampler=sampler, collate_fn=collate, **workers
    )
    list(instrument(loader, "x", aggregator=agg, lines=True))
    top = {line.tag: (line.function, line.source) for line in ps.report(agg).lines[::-1]}
    fetch = "__iter__" if dataset is Stream else "__getitem__"
    indexed = {
        "x/Blur": ("__call__", "time.sleep(0.002)"),
        "x/sampler": ("__iter__", "time.sleep(0.001)"),
    }
    assert top == {
        "x/fetch": (fetch, "time.sleep(0.003)"),
        "x/collate": ("collate", "time.sleep(0.004)"),
        **(indexed if dataset is Samples else {}),
    }


def test_workers_that_start_anew_keep_to_the_budget(agg, monkeypatch):
    monkeypatch.setattr("pipestats.wrap.budget.SHARE", 1e-9)
    loader = torch.utils.data.DataLoader(Stream(), 2, num_workers=1, multiprocessing_context="fork")
    loader = instrument(loader, "x", aggregator=agg, lines=True)
    for _ in range(3):
        list(loader)
    assert 5 <= agg.snapshot()["x/fetch"].section(Lines).calls <= 16


@pytest.mark.system
def test_run_prints_the_slow_line_of_a_monolithic_dataset():
    pytest.importorskip("PIL")
    report = execute(*PIPESTATS, "run", EXAMPLE, "--samples", "160", "--workers", "0").stderr
    slow = r'in "loader/fetch":\n +\d+%  monolithic_dataset.py:\d+ in __getitem__\n.*MedianFilter'
    assert re.search(slow, report), report


def test_it_steps_aside_for_compiled_code_but_not_for_an_optimizer(agg, stage):
    graphs = []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(0) or graph)
    optimizer = torch.optim.SGD([torch.ones(2, requires_grad=True)], 0.1)
    drive(stage(lambda _: (time.sleep(0.001), compiled(torch.ones(2))), "compiled"), 30)
    drive(stage(lambda _: (time.sleep(0.001), optimizer.step()), "step"), 30)
    calls = {tag: stats.section(Lines).calls for tag, stats in agg.snapshot().items()}
    assert (len(graphs), calls["compiled"]) == (1, 0)
    assert calls["step"] > 0 or torch.__version__ < "2.4"  # There optimizers use the same wrapper.
