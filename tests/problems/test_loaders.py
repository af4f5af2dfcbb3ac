"""The sample behind a DataLoader's failure, and the batch that the loop received last."""

import contextlib
import gc
import math
import os
import threading
import traceback
import weakref

import numpy as np
import pytest

import pipestats as ps
from pipestats import measure
from pipestats.adapters.torch import Torch
from tests.conftest import eventually

torch = pytest.importorskip("torch")
data = torch.utils.data

from pipestats.integrations.torch import instrument  # noqa: E402

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
EITHER = pytest.mark.parametrize("workers", [{}, FORKED], ids=["main", "fork"])

pytestmark = pytest.mark.filterwarnings("error::pipestats.PipestatsWarning")


class Files(data.Dataset):
    """Each sample is its own index, unless a transform changes it."""

    def __init__(self, transform=int, folder="cats", size=40):
        self.samples = [(f"{folder}/{n}.jpg", 0) for n in range(size)]
        self.transform = transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.transform(index)


class Explained(Files):
    def __getitem__(self, index):
        try:
            return self.transform(index)
        except OSError as error:
            raise ValueError(index) from error


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(100 * info.id, 100 * info.id + 20 + 8 * info.id) if info else range(20))


def decode(index):
    if index == 21:
        raise OSError
    return index


@pytest.fixture
def loader(agg):
    def make(dataset, wrap=instrument, scan="off", batch_size=4, **options):
        torch.manual_seed(0)
        plain = data.DataLoader(dataset, batch_size, **options)
        return wrap(plain, "train", aggregator=agg, on_nonfinite=scan)

    return make


@pytest.fixture
def report(agg):
    return lambda: ps.report(aggregator=agg)


@pytest.fixture
def crash(agg, report):
    def run(batches, step=lambda batch: None):
        try:
            with ps.Run([], agg):
                for batch in batches:
                    step(batch)
        except Exception as error:
            # Left to the garbage collector, torch's iterator would wait 5 s for each worker.
            traceback.clear_frames(error.__traceback__)
        return report().problems

    return run


@pytest.mark.parametrize(
    ("cls", "workers"),
    [
        (Files, {}),
        (Explained, {}),
        (Explained, FORKED),
        (Files, {"num_workers": 1, "multiprocessing_context": "spawn"}),
    ],
)
@pytest.mark.usefixtures("quick_torch")
def test_a_failing_transform_is_one_problem_with_the_file(loader, crash, cls, workers):
    split = data.Subset(cls(decode), range(39, 9, -1))
    (one,) = crash(loader(split, shuffle=True, **workers))
    assert (one.tag, one.index, one.key, one.count) == ("train/decode", 21, "cats/21.jpg", 1)
    assert one.worker.startswith("worker" if workers else "main")
    assert "OSError" in one.message
    assert "crashed the run" in one.message


def test_a_concatenation_has_its_parts_files(watch, report):
    whole = watch(data.ConcatDataset([Files(), watch(Files(decode, "dogs"), "dogs")][::-1]))
    for index in (21, -59):
        with contextlib.suppress(OSError):
            whole[index]
    nan = data.ConcatDataset([Files(), data.Subset(Files(lambda _: math.nan, "dogs"), [5, 9])])
    watch(nan, "nan", on_nonfinite="count")[-1]
    assert [one.key for one in report().problems] == ["dogs/21.jpg", "dogs/9.jpg"]


def test_the_sample_that_crashed_the_run_is_named_rather_than_the_first(loader, crash, agg):
    def read(index):
        if index == 1:
            eventually(lambda: agg.snapshot()["train/fetch"].errors)
        return 1 / (index not in (1, 5))

    first = crash(loader(Files(read), **FORKED))[0]
    assert (first.index, first.count) == (1, 2)


def test_a_stall_has_the_file(loader, agg):
    release = threading.Event()
    batches = loader(Files(lambda index: index != 21 or release.wait()))
    thread = threading.Thread(target=list, args=(batches,))
    thread.start()
    try:
        eventually(lambda: any(call.index == 21 for call in agg.snapshot().in_flight))
        stalls = eventually(lambda: ps.report(aggregator=agg, stall_after=0.01).stalls)
    finally:
        release.set()
        thread.join()
    assert [(one.index, one.key) for one in stalls] == [(21, "cats/21.jpg")]


def test_a_dead_worker_has_the_file(loader, report):
    batches = loader(Files(lambda index: os._exit(0) if index == 1 else index), **FORKED)
    iterator = iter(batches)
    (stall,) = eventually(lambda: [one for one in report().stalls if one.dead])
    assert (stall.index, stall.key) == (1, "cats/1.jpg")
    del iterator


def sample(index):
    return {"image": torch.zeros(3, 8), "label": np.int64(0) if index == 20 else 0}


def except_at(at, odd, usual=sample):
    return Files(lambda index: odd if index == at else usual(index))


@pytest.mark.parametrize(("at", "size"), [(21, 4), (1, 4), (20, 2), (21, 2)])
@pytest.mark.parametrize(
    ("odd", "field", "how"),
    [
        ({"image": torch.zeros(1, 8), "label": 0}, "image", "shape [1, 8], where the rest"),
        ({"image": torch.zeros(3, 8), "label": None}, "label", "type NoneType, where the rest"),
        (None, None, "type NoneType"),
    ],
)
def test_the_sample_that_fails_to_collate(loader, crash, at, size, odd, field, how):
    (one,) = crash(loader(except_at(at, odd), batch_size=size))
    assert (one.tag, one.index, one.key) == ("train/collate", at, f"cats/{at}.jpg")
    assert one.field == field
    assert how in one.message


def test_a_missing_key_in_a_worker(loader, crash):
    (one,) = crash(loader(except_at(21, {"image": torch.zeros(3, 8)}), **FORKED))
    assert (one.index, one.worker) == (21, "worker 1")
    assert "lacks the key label" in one.message


def test_of_a_first_batch_of_two_neither_is_blamed(loader, crash):
    (one,) = crash(loader(except_at(1, {"image": torch.zeros(1, 8), "label": 0}), batch_size=2))
    assert (one.index, one.key, one.field) == (None, None, "image")
    assert "samples 0, 1" in one.message


def test_a_failed_first_batch_is_not_taken_for_the_usual(loader, report):
    batches = iter(loader(Files(lambda n: torch.zeros(2 if n in (1, 21) else 3))))
    for _ in range(10):
        with contextlib.suppress(RuntimeError):
            next(batches)
    assert "also at cats/21.jpg" in report().problems[0].message


def pad(samples):
    samples.sort(key=len, reverse=True)
    return torch.nn.utils.rnn.pad_sequence(samples)


def test_a_collate_that_sorts_and_pads_names_the_sample_with_another_width(loader, crash):
    clips = except_at(21, torch.zeros(99, 4), lambda index: torch.zeros(1 + index, 8))
    (one,) = crash(loader(clips, collate_fn=pad))
    assert one.index == 21
    assert "last dimension 4" in one.message


@pytest.mark.parametrize("failing", [0, 20])
def test_a_collate_that_pads_and_fails_for_another_reason_blames_no_length(loader, crash, failing):
    def collate(samples):
        assert samples[0][0] != failing
        return pad(samples)

    (one,) = crash(loader(Files(lambda n: torch.full([2 + (n % 4 == 3)], n)), collate_fn=collate))
    assert one.index is None
    assert f"samples {failing}, {failing + 1}" in one.message


def last_batches_are_right(batches, report, epochs=1):
    for _ in range(epochs):
        for batch in batches:
            assert report().last_batch == tuple(batch.reshape(-1).tolist())
        assert report().last_batch == tuple(batch.reshape(-1).tolist())


@pytest.mark.parametrize("wrap", [instrument, ps.watch])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 7, "persistent_workers": True, **FORKED}, {"in_order": False, **FORKED}],
)
def test_the_last_batch_under_shuffling_and_splits(loader, report, wrap, options):
    if "in_order" in options and not hasattr(data.DataLoader([]), "in_order"):
        pytest.skip("this torch has no in_order")
    split = data.Subset(data.Subset(Files(), range(39, 0, -1)), torch.arange(5, 31))
    last_batches_are_right(loader(split, wrap, shuffle=True, **options), report, epochs=2)


def test_the_last_batch_of_a_distributed_sampler(loader, report):
    sampler = data.DistributedSampler(Files(), num_replicas=2, rank=1)
    last_batches_are_right(loader(Files(), sampler=sampler), report)


def test_the_last_batch_of_a_loader_that_is_wrapped_twice(loader, watch, report):
    last_batches_are_right(watch(loader(Files(), shuffle=True, **FORKED)), report)


def test_the_last_batch_is_unknown_for_a_stream_and_behind_a_thread(agg, loader, report):
    list(loader(Stream()))
    assert report().last_batch is None
    with contextlib.closing(iter(ps.prefetch(loader(Files()), "ahead", aggregator=agg))) as ahead:
        next(ahead)
        assert report().last_batch is None


def test_the_last_batch_does_not_keep_the_dataset(loader, report):
    dataset = Files()
    reference = weakref.ref(dataset)
    list(loader(data.Subset(dataset, [3, 4]), ps.watch))
    del dataset
    gc.collect()
    assert reference() is None
    assert report().last_batch == (3, 4)


@EITHER
def test_following_a_loader_changes_no_batch_and_no_draw(loader, workers):
    def outcome(wrap):
        batches = loader(Files(lambda n: n + torch.rand(())), wrap, shuffle=True, **workers)
        return [batch.tolist() for batch in batches], torch.rand(()).item()

    assert outcome(lambda plain, *_, **__: plain) == outcome(ps.watch) == outcome(instrument)


@pytest.mark.parametrize("is_staged", [False, True])
def test_a_crash_in_the_loop_names_its_batch(agg, loader, crash, is_staged):
    def step(batch):
        assert 21 not in batch

    step = ps.stage(step, "step", aggregator=agg) if is_staged else step
    (one,) = crash(loader(Files(), **FORKED), step)
    assert 'last received batch 6 of "train", which held samples 20, 21, 22, 23.' in one.message


def test_a_crash_after_a_streams_batch_names_its_positions(loader, crash):
    (one,) = crash(loader(Stream(), **FORKED), lambda batch: 1 / (125 not in batch))
    assert "elements 24 to 27 of worker 1's stream" in one.message


def test_terminate_on_nan_logs_the_batch(agg, loader, report, caplog):
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        for batch in run.steps(loader(Files(), **FORKED)):
            run.log(loss=math.nan if 21 in batch else 1.0)
    assert run.stop_reason == 'TerminateOnNaN: NaN in "loss" at train step 6'
    assert "samples 20, 21, 22, 23" in caplog.text
    (one,) = report().problems
    assert (one.kind, one.field, one.tag) == ("nonfinite", "loss", "train")


def test_terminate_on_nan_does_not_name_another_loops_batch(agg, loader, report, caplog):
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        list(run.steps(loader(Files())))
        for _ in run.steps(range(3), "eval"):
            run.log(loss=math.inf)
    assert "samples" not in caplog.text
    assert [one.message for one in report().problems] == ["The loss was Inf at eval step 1."]


@pytest.fixture
def scanned(agg, loader, monkeypatch):
    """Makes loaders, with losses scanned as under `run --nan`."""
    monkeypatch.setattr("pipestats.adapters.torch.losses.default_aggregator", lambda: agg)
    adapter = Torch()
    adapter.options = {"on_nonfinite": "count"}
    adapter.patch(torch.autograd)
    yield lambda dataset: loader(dataset, scan="count")
    adapter.uninstall()


def loss_of(batch):
    return (torch.ones((), requires_grad=True) / (batch != 21)).sum()


def test_a_loss_names_its_step_and_batch_and_that_the_inputs_were_clean(agg, scanned, report):
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        for batch in run.steps(scanned(Files())):
            (loss := loss_of(batch)).backward()
            run.log(loss=loss)
    (one,) = report().problems
    assert (one.kind, one.field, one.count) == ("nonfinite", "loss", 1)
    assert 'Inf at step 6, after batch 6 of "train", which held samples 20, 21,' in one.message
    assert "scanned and clean" in one.message


def test_a_loss_names_the_sample_that_held_the_nan(scanned, report):
    for batch in scanned(except_at(21, math.nan, float)):
        (batch * torch.ones((), requires_grad=True)).sum().backward()
    source, loss = report().problems
    assert (source.index, loss.index, loss.key, loss.field) == (21, 21, "cats/21.jpg", "loss")
    assert "clean" not in loss.message


def test_a_loss_over_several_batches_names_them_all(scanned, report):
    batches = iter(scanned(Files()))
    for pair in zip(batches, batches, strict=True):
        for batch in pair:
            loss_of(batch).backward()
    assert "one of batches 5 to 6" in report().problems[0].message


def test_a_loss_on_a_device_is_read_later_with_its_own_batch(scanned, report, monkeypatch):
    reads = []

    def pending(value):
        found = measure.count_nonfinite(value)
        return measure.PendingScan(bool, lambda: reads.append(1) or found)

    batches = iter(scanned(Files()))
    for _ in range(8):
        loss = loss_of(next(batches))
        with monkeypatch.context() as patch:
            patch.setattr(measure, "scan_later", pending)
            loss.backward()
    assert not reads
    assert "step 6, after batch 6" in report().problems[0].message
