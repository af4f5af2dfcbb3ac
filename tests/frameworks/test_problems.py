"""Keys and the last batch where a framework stands between the loader and the loop."""

import io
import tarfile
import traceback

import pytest
import torch
from torch.utils.data import DataLoader

import pipestats as ps
from pipestats.adapters.dynamo import Dynamo
from pipestats.adapters.torch import Torch
from pipestats.integrations.torch import instrument

pytestmark = pytest.mark.filterwarnings("error::pipestats.PipestatsWarning")


@pytest.fixture
def report(agg, monkeypatch):
    """Patches torch as `pipestats run --nan` does."""
    monkeypatch.setattr("pipestats.adapters.torch.losses.default_aggregator", lambda: agg)
    adapters = Torch(), Dynamo()
    for adapter in adapters:
        adapter.install({"aggregator": agg, "on_nonfinite": "count"})
    yield lambda: ps.report(aggregator=agg)
    for adapter in adapters:
        adapter.uninstall()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["decode", "map", "nan", "truncated"])
def test_a_webdataset_sample_is_named_by_its_key(agg, tmp_path, fault, workers):
    webdataset = pytest.importorskip("webdataset")
    shard = tmp_path / "shard.tar"
    with tarfile.open(shard, "w") as archive:
        for number in range(12):
            content = {"decode": b"{", "map": b"null", "nan": b"NaN"}.get(fault, b"1.0")
            content = content if number == 7 else b"1.0"
            entry = tarfile.TarInfo(f"clip{number}.json")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    if fault == "truncated":
        shard.write_bytes(shard.read_bytes()[: 7 * 1024 + 513])
    samples = webdataset.WebDataset(str(shard), shardshuffle=False, empty_check=False).decode()
    samples = samples.map(lambda sample: {**sample, "json": sample["json"] + 1})
    loader = DataLoader(samples, 4, num_workers=workers)
    try:
        list(instrument(loader, "train", aggregator=agg, on_nonfinite="count"))
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # This ends the workers at once.
    (one,) = ps.report(aggregator=agg).problems
    assert (one.tag, one.key) == ("train/fetch", None if fault == "truncated" else "clip7")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_last_batch_of_a_stateful_loader_that_resumes(report, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    first, second = (
        stateful.StatefulDataLoader(range(40), 4, shuffle=True, num_workers=workers)
        for _ in range(2)
    )
    for _, batch in zip(range(3), first, strict=False):
        assert report().last_batch == tuple(batch.tolist())
    second.load_state_dict(first.state_dict())
    for number, batch in enumerate(second):
        assert report().last_batch in (tuple(batch.tolist()), *[None] * (number == 0))


@pytest.mark.parametrize("dispatches", [False, True])
def test_accelerate_reads_ahead(report, dispatches):
    loaders = pytest.importorskip("accelerate.data_loader")
    pytest.importorskip("accelerate").Accelerator(cpu=True)
    plain = DataLoader(range(18), 4, shuffle=True)
    options = {"put_on_device": True, "dispatch_batches": dispatches}
    loader = loaders.prepare_data_loader(plain, torch.device("cpu"), **options)
    for _ in range(2):
        for batch in loader:
            assert report().last_batch == (None if dispatches else tuple(batch.tolist()))


class Unsized(torch.utils.data.Sampler):
    def __init__(self):
        pass

    def __iter__(self):
        return iter(range(17, -1, -1))


@pytest.mark.parametrize("sampler", [None, Unsized()], ids=["sized", "unsized"])
def test_lightning_reads_ahead_where_the_length_is_unknown(report, sampler):
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def training_step(self, batch, _):
            seen.append(report().last_batch == tuple(batch.tolist()))

        def validation_step(self, batch, number):
            self.training_step(batch, number)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(Model(), DataLoader(range(18), 4, sampler=sampler), DataLoader(range(8), 4))
    assert seen == [True] * 16


@pytest.mark.parametrize("accumulated", [1, 3])
def test_the_hugging_face_trainer(report, tmp_path, accumulated):
    transformers, seen = pytest.importorskip("transformers"), []

    class Model(torch.nn.Linear):
        def forward(self, index):
            seen.append((report().last_batch, tuple(index.tolist())))
            return {"loss": self.bias.sum() / (21 not in index)}

    arguments = transformers.TrainingArguments(
        str(tmp_path),
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=accumulated,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    samples = [{"index": n} for n in range(48)]
    transformers.Trainer(Model(1, 1), arguments, train_dataset=samples).train()
    assert all(told == true or (accumulated > 1 and told is None) for told, true in seen)
    held = report().problems[0].message.partition("held samples ")[2].partition(".")[0]
    assert "21" in held.split(", ")
    assert len(held.split(", ")) <= 4 * accumulated


def test_the_loss_of_a_compiled_step_is_scanned_with_no_recompiling(report):
    graphs, weight = [], torch.ones((), requires_grad=True)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(batch):
        (weight / (batch != 21)).sum().backward()

    for batch in DataLoader(range(40), 4):
        step(batch)
    assert len(graphs) == 1
    assert "at step 6, after batch 6" in report().problems[0].message


def test_a_checkpoints_activations_are_no_loss(report):
    from torch.utils.checkpoint import checkpoint

    zero = torch.zeros(1, requires_grad=True)
    checkpoint(torch.log, zero, use_reentrant=True).exp().sum().backward()
    assert report().problems == ()
