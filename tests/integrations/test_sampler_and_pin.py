"""The stages of a DataLoader's own process."""

import gc
import multiprocessing
import types

import pytest

import pipestats as ps
from pipestats.integrations.torch import instrument

torch = pytest.importorskip("torch")
data = torch.utils.data

FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}
MODES = pytest.mark.parametrize("mode", [{}, FORKED, {**FORKED, "persistent_workers": True}])


class Lazy:
    def __init__(self, clock):
        self.clock = clock

    def __iter__(self):
        return self.clock.paced(0.03, ([n, n + 1] for n in range(30)))


class Eager(Lazy):
    def __iter__(self):
        return iter(list(super().__iter__()))


@MODES
def test_a_slow_sampler_is_the_bottleneck(agg, clock, mode):
    loader = instrument(
        data.DataLoader(range(31), batch_sampler=Lazy(clock), **mode), "t", aggregator=agg
    )
    for _ in range(2):
        list(clock.paced(0.005, loader))
    report, stage = ps.report(agg), agg.snapshot()["t/sampler"]
    assert (stage.elements, stage.self_seconds) == (60, pytest.approx(1.8))
    assert (stage.lanes[0].passes, report.bottleneck) == (2, "t/sampler")
    assert (report.stages[0].elements_in, report.stages[0].rows_in) == (120, 120)


@MODES
def test_work_in_a_samplers_iter_is_the_samplers(agg, clock, mode):
    loader = data.DataLoader(range(31), batch_sampler=Eager(clock), **mode)
    loader, began = instrument(loader, "t", aggregator=agg), clock()
    list(loader), list(loader)
    assert agg.snapshot()["t/sampler"].self_seconds == pytest.approx(clock() - began)
    assert agg.snapshot()["t"].self_seconds == pytest.approx(0, abs=1e-6)


@MODES
def test_the_sampler_stays_the_users_own(agg, mode):
    def epochs(wrap):
        sampler = data.DistributedSampler(range(20), 2, 0)
        loader = wrap(data.DataLoader(range(20), 4, sampler=sampler, **mode))
        assert loader.sampler is sampler and type(loader.batch_sampler) is data.BatchSampler
        return [
            (sampler.set_epoch(n), len(loader), torch.cat(list(loader)).tolist()) for n in (0, 1)
        ]

    assert epochs(lambda loader: instrument(loader, "t", aggregator=agg)) == epochs(lambda x: x)


def test_a_pass_that_is_left_ends_its_workers_without_a_collection(agg):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        next(iter(instrument(data.DataLoader(range(99), **FORKED), "t", aggregator=agg)))
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_a_samplers_error_is_its_own(agg):
    loader = data.DataLoader(range(9), batch_sampler=([1 // (2 - n)] for n in range(3)))
    with pytest.raises(ZeroDivisionError):
        list(instrument(loader, "t", aggregator=agg))
    assert [(p.kind, p.tag, p.index) for p in ps.report(agg).problems] == [
        ("error", "t/sampler", 2)
    ]


def test_nobody_is_told_to_scan_the_sampler(agg):
    loader = data.DataLoader([1.0, float("nan")])
    list(instrument(loader, "t", aggregator=agg, on_nonfinite="count"))
    (problem,) = ps.report(agg).problems
    assert problem.tag == "t/fetch" and "sampler" not in problem.message


def test_an_unwatched_loaders_sampler_is_not_taken_for_the_wait(agg):
    loader = data.DataLoader(range(4))
    instrument(loader, "t", aggregator=agg)
    assert len(list(loader)) == 4 and "t/sampler" not in agg.snapshot()


class Part:
    clock = None

    def pin_memory(self):
        self.clock.sleep(0.01)
        return "pinned"


@pytest.fixture
def accelerator(monkeypatch, clock):
    """torch believes that it has one, so its own pinning code runs."""
    monkeypatch.setattr(Part, "clock", clock)
    answers = {"is_available": True, "current_accelerator": types.SimpleNamespace(type="cuda")}
    names = ("current_device", "set_device", "current_device_index", "set_device_index")
    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        for name, answer in (dict.fromkeys(names, 0) | answers).items():
            if hasattr(module, name):
                monkeypatch.setattr(module, name, lambda *_, answer=answer, **__: answer)


@MODES
@pytest.mark.parametrize("is_stream", [False, True])
def test_pinning_is_a_stage_with_one_element_for_each_batch(agg, accelerator, mode, is_stream):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(6))

    def make():
        def collate(_):
            return {"x": [Part(), Part()]}

        dataset = Stream() if is_stream else range(6)
        return data.DataLoader(dataset, 2, collate_fn=collate, pin_memory=True, **mode)

    loader = instrument(make(), "t", aggregator=agg)
    assert [*loader, *make(), *loader] == [{"x": ["pinned", "pinned"]}] * 9
    snapshot = agg.snapshot()
    assert (snapshot["t/pin"].elements, snapshot["t/pin"].self_seconds) == (6, pytest.approx(0.12))
    assert ("t/pin", "t") in snapshot.feeds and ps.report(agg).stages[0].elements_in == 12
