import math

import pytest
import torch
import transformers

import pipestats as ps
from pipestats.integrations.transformers import PipestatsCallback
from tests.frameworks.programs import documented, run_source
from tests.frameworks.training import Notes, Samples, watchdog_runs

pytestmark = pytest.mark.filterwarnings("error::pipestats.PipestatsWarning")


class Embedded(Samples):
    def sample(self, x, y):
        return {"inputs_embeds": x.expand(2, 4), "labels": y}


class InOrder(transformers.Trainer):
    """Older releases have no argument that turns shuffling off."""

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.fixture
def trainer(tmp_path):
    def make(*callbacks, data=None, evaluate=None, cls=InOrder, **arguments):
        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 8, "num_labels": 1}
        config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
        defaults = {
            "num_train_epochs": 2,
            "per_device_train_batch_size": 4,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        return cls(
            transformers.BertForSequenceClassification(config),
            transformers.TrainingArguments(str(tmp_path), **{**defaults, **arguments}),
            train_dataset=Embedded() if data is None else data,
            eval_dataset=evaluate,
            callbacks=list(callbacks),
        )

    return make


def logged_losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("accumulate", "step"), [(1, 3), (2, 2)])
def test_a_nan_that_the_trainers_logs_hide_stops_training(trainer, agg, accumulate, step):
    callback = PipestatsCallback([ps.TerminateOnNaN()], aggregator=agg)
    trained = trainer(
        callback, data=Embedded(nan_at=9), logging_steps=1, gradient_accumulation_steps=accumulate
    )
    trained.train()
    assert [math.isfinite(loss) for loss in logged_losses(trained)] == [True] * step
    assert trained.state.global_step == step
    assert callback.run.stop_reason == f'TerminateOnNaN: NaN in "loss" at train step {step}'


def test_a_nan_that_the_model_never_sees_stops_training(trainer, agg):
    class OwnLoss(InOrder):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / (self.state.global_step != 4)

    callback = PipestatsCallback([ps.TerminateOnNaN()], aggregator=agg)
    trainer(callback, cls=OwnLoss).train()
    assert callback.run.stop_reason == 'TerminateOnNaN: Inf in "loss" at train step 5'


@pytest.mark.parametrize(("strategy", "step"), [("steps", 2), ("epoch", 6)])
def test_a_nan_that_the_evaluations_mean_hides_stops_training(trainer, agg, strategy, step):
    callback = PipestatsCallback([ps.TerminateOnNaN()], aggregator=agg)
    trained = trainer(callback, evaluate=Embedded(nan_at=1), eval_strategy=strategy, eval_steps=2)
    trained.train()
    assert trained.state.global_step == step
    assert '"loss" at eval step 1' in callback.run.stop_reason


def test_a_nan_metric_stops_training(trainer, agg):
    callback = PipestatsCallback([ps.TerminateOnNaN("eval_score")], aggregator=agg)
    trained = trainer(callback, evaluate=Embedded(), eval_strategy="epoch")
    trained.compute_metrics = lambda prediction: {"score": math.nan}
    trained.train()
    assert trained.state.global_step == 6


def test_a_slow_loader_is_named_and_counted(trainer, agg):
    trainer(PipestatsCallback(aggregator=agg), data=Embedded(seconds=0.03)).train()
    report, stage = ps.report(agg), agg.snapshot()["train_loader"]
    assert (report.verdict, report.bottleneck) == ("input-bound", "train_loader")
    assert (stage.elements, stage.rows) == (12, 44)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_dataset_is_named(trainer, agg, workers):
    data = ps.watch(Embedded(48, seconds=0.03), "read", aggregator=agg)
    callback = PipestatsCallback(aggregator=agg)
    trainer(callback, data=data, num_train_epochs=1, dataloader_num_workers=workers).train()
    assert ps.report(agg).bottleneck == "read"


def test_a_loader_that_the_user_wrapped_counts_once(trainer, agg):
    class Wrapping(InOrder):
        def get_train_dataloader(self):
            return ps.watch(super().get_train_dataloader(), "mine", aggregator=agg)

    trainer(PipestatsCallback(aggregator=agg), cls=Wrapping).train()
    assert {tag: stage.elements for tag, stage in agg.snapshot().items()} == {"mine": 12}


def test_training_is_unchanged_and_monitors_see_the_real_loss(trainer, agg):
    def train(*callbacks):
        arguments = {"gradient_accumulation_steps": 2, "cls": transformers.Trainer}
        (trained := trainer(*callbacks, logging_steps=1, **arguments)).train()
        assert not {"training_step", "prediction_step", "get_batch_samples"} & set(vars(trained))
        return logged_losses(trained)

    notes = Notes()
    losses = train(PipestatsCallback([notes], aggregator=agg))
    # Transformers 4 rounds the losses that it logs to four places.
    assert losses == train()
    assert losses in (pytest.approx(notes.losses), [round(loss, 4) for loss in notes.losses])


def test_a_run_resumed_in_mid_epoch_counts_on_through_the_rebuilt_loader(trainer, agg, tmp_path):
    trainer(save_strategy="steps", save_steps=4, num_train_epochs=1).train()
    notes = Notes()
    resumed = trainer(PipestatsCallback([notes], aggregator=agg), num_train_epochs=1)
    resumed.train(str(tmp_path / "checkpoint-4"))
    resumed.evaluate(Embedded(4))
    assert notes.calls == ["begin", "epoch 0", "train 5", "train 6", "end"]
    assert agg.snapshot()["train_loader"].rows == 6


def test_errors_end_the_run(trainer, agg):
    monitors = [ps.NaNMonitor(every_n_steps=1), ps.Watchdog()]
    callback = PipestatsCallback(monitors, aggregator=agg, on_nonfinite="count")
    with pytest.raises(ps.NonFiniteError, match="inputs_embeds"):
        trainer(callback, data=Embedded(nan_at=9)).train()
    assert not watchdog_runs()
    with pytest.raises(ValueError, match="sleep length"):
        trainer(callback, data=Embedded(seconds=-1)).train()
    assert not watchdog_runs()


def test_the_documented_program(tmp_path):
    output = run_source(documented("trainers.md")["Transformers"], tmp_path).stdout
    assert "TerminateOnNaN: NaN in" in output and "train_loader" in output
