import json
import math
import pickle

import lightning
import pytest
import torch

import pipestats as ps
from pipestats.integrations.lightning import PipestatsCallback
from tests.frameworks.programs import documented, run_source, torchrun
from tests.frameworks.training import Notes, Samples, loader, watchdog_runs

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error::pipestats.PipestatsWarning")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.losses = torch.nn.Linear(4, 1), []

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer(*callbacks, max_epochs=2, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=max_epochs,
        callbacks=list(callbacks),
        enable_checkpointing=False,
        **quiet,
        **options,
    )


def test_a_nan_loss_stops_training_at_its_step(agg):
    callback = PipestatsCallback([ps.TerminateOnNaN()], aggregator=agg)
    (fitted := trainer(callback)).fit(Model(), loader(nan_at=9))
    assert fitted.global_step == 3
    assert callback.run.stop_reason == 'TerminateOnNaN: NaN in "loss" at train step 3'


def test_a_nan_in_a_logged_validation_metric_stops_training(agg):
    callback = PipestatsCallback([ps.TerminateOnNaN(mode="eval")], aggregator=agg)
    (fitted := trainer(callback)).fit(Model(), loader(), loader(nan_at=1))
    assert fitted.global_step == 6
    assert '"val_loss" at the end of epoch 0' in callback.run.stop_reason


def test_a_loss_that_is_only_logged_is_checked(agg):
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch):
            self.log("my_loss", self.loss(batch))

    callback = PipestatsCallback([ps.TerminateOnNaN()], aggregator=agg)
    trainer(callback).fit(Manual(), loader(nan_at=9))
    assert '"my_loss" at train step 3' in callback.run.stop_reason


def test_a_slow_loader_is_named(agg):
    trainer(PipestatsCallback(aggregator=agg)).fit(Model(), loader(seconds=0.02))
    report = ps.report(agg)
    assert (report.verdict, report.bottleneck) == ("input-bound", "train_loader")


def test_a_slow_dataset_in_workers_is_named(agg):
    dataset = ps.watch(Samples(48, seconds=0.03), "read", aggregator=agg)
    slow = torch.utils.data.DataLoader(dataset, 4, num_workers=1)
    trainer(PipestatsCallback(aggregator=agg), max_epochs=1).fit(Model(), slow)
    assert ps.report(agg).bottleneck == "read"


@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("wrapped", [False, True])
def test_each_batch_counts_once(agg, wrapped, reload):
    data = ps.watch(loader(), "mine", aggregator=agg) if wrapped else loader()
    callback = PipestatsCallback(aggregator=agg)
    trainer(callback, max_epochs=3, reload_dataloaders_every_n_epochs=reload).fit(Model(), data)
    counts = {tag: (stage.elements, stage.rows) for tag, stage in agg.snapshot().items()}
    assert counts == {"mine" if wrapped else "train_loader": (18, 66)}


def test_several_loaders_are_a_stage_each(agg):
    class Two(Model):
        def training_step(self, batch):
            return self.loss(batch["a"]) + self.loss(batch["b"])

    data = {"a": loader(), "b": loader(seconds=0.02)}
    trainer(PipestatsCallback(aggregator=agg)).fit(Two(), data)
    assert [stage.elements for stage in agg.snapshot().values()] == [12, 12]
    assert ps.report(agg).bottleneck == "train_loader_1"


def test_training_is_unchanged_and_monitors_see_the_real_loss(agg):
    def fit(*callbacks):
        model = Model()
        shuffled = torch.utils.data.DataLoader(Samples(), 4, shuffle=True)
        (fitted := trainer(*callbacks, accumulate_grad_batches=2)).fit(model, shuffled)
        assert fitted.train_dataloader is shuffled
        return model.losses

    notes = Notes()
    assert fit() == fit(PipestatsCallback([notes], aggregator=agg)) == notes.losses


def test_hooks_come_in_order_and_a_resumed_run_counts_on(agg, tmp_path):
    notes, data = Notes(), (loader(length=8), [loader(length=4), loader(length=4)])
    callback = PipestatsCallback([notes], aggregator=agg)
    (first := trainer(callback, max_epochs=1)).fit(Model(), *data)
    first.validate(Model(), data[1], verbose=False)
    first.save_checkpoint(tmp_path / "last.ckpt")
    trainer(callback).fit(Model(), *data, ckpt_path=tmp_path / "last.ckpt")
    assert notes.calls == [
        *("begin", "epoch 0", "train 1", "train 2", "eval 1", "eval 2", "end"),
        *("begin", "epoch 1", "train 3", "train 4", "eval 1", "eval 2", "end"),
    ]


def test_a_monitors_error_comes_out_of_fit(agg):
    monitors = [ps.NaNMonitor(every_n_steps=1), ps.Watchdog()]
    callback = PipestatsCallback(monitors, aggregator=agg, on_nonfinite="count")
    with pytest.raises(ps.NonFiniteError, match=r'"train_loader".*element 2'):
        trainer(callback).fit(Model(), loader(nan_at=9))
    assert not watchdog_runs()


def test_the_users_error_ends_the_run(agg):
    class Failing(Model):
        def training_step(self, batch):
            return math.sqrt(-1)

    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        trainer(PipestatsCallback([ps.Watchdog()], aggregator=agg)).fit(Failing(), loader())
    assert not watchdog_runs()


def test_a_pickled_callback_works_as_ddp_spawn_needs(agg):
    callback = PipestatsCallback([ps.TerminateOnNaN(), ps.Watchdog()], aggregator=agg)
    trainer(pickle.loads(pickle.dumps(callback))).fit(Model(), loader(nan_at=9))
    assert agg.snapshot()["train_loader"].elements == 3


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="list of BaseMonitor"):
        PipestatsCallback(ps.TerminateOnNaN())
    with pytest.raises(TypeError, match="unknown option nan="):
        PipestatsCallback(nan=True)


DDP = """
import json, os, pathlib, pipestats as ps
from pipestats.integrations.distributed import gather
from pipestats.integrations.lightning import PipestatsCallback
from tests.frameworks.test_lightning import Model, loader, trainer

rank = int(os.environ["RANK"])

class Unlucky(Model):
    def training_step(self, batch):
        bad = (rank, self.global_step) == (1, 8)
        return {"loss": self.loss(batch), "other_loss": float("nan") if bad else 0.0}

callback = PipestatsCallback([ps.TerminateOnNaN()])
fitted = trainer(callback, devices=2, strategy="ddp")
fitted.fit(Unlucky(), ps.watch(loader(length=96, seconds=0.05 * rank), "mine"))
report = gather()
seen = [type(fitted.train_dataloader.sampler).__name__, fitted.global_step, list(report.snapshot)]
seen += [report.snapshot["mine"].rows, report.bottleneck, report.straggler]
pathlib.Path(f"{rank}.json").write_text(json.dumps(seen))
"""


def test_under_ddp_the_rebuilt_loader_keeps_its_tag_and_ranks_stop_together(tmp_path):
    run_source(DDP, tmp_path, torchrun(2))
    for rank in (0, 1):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen == ["DistributedSampler", 9, ["mine"], 72, "mine", "rank 1"]


@pytest.mark.parametrize(
    ("package", "missing"),
    [
        ("pytorch_lightning", None),
        ("pytorch_lightning", "lightning"),
        ("lightning", "pytorch_lightning"),
    ],
)
def test_the_callback_works_with_the_package_that_is_imported_after_it(tmp_path, package, missing):
    start = f"import sys; sys.modules[{missing!r}] = None\n" if missing else ""
    start += "import pipestats.integrations.lightning\n"
    program = documented("trainers.md")["Lightning"].replace("[callback]", "callback")
    program = program.replace("import lightning", f"import {package} as lightning")
    done = run_source(start + program, tmp_path)
    assert 'NaN in "loss" at train step 6' in done.stdout and "train_loader" in done.stdout
    assert "PipestatsWarning" not in done.stderr


def test_the_documented_program(tmp_path):
    blocks = documented("trainers.md")
    assert list(blocks) == ["Lightning", "Transformers", "Keras", "TensorBoard"]
    output = run_source(blocks["Lightning"], tmp_path).stdout
    assert 'NaN in "loss" at train step 6' in output and "train_loader" in output
