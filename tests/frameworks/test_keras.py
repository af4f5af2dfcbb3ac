import math
import os
import time

import numpy as np
import pytest

os.environ["KERAS_BACKEND"] = "torch"

import keras

import pipestats as ps
from pipestats.integrations.keras import PipestatsCallback
from tests.frameworks.programs import documented, run_source
from tests.frameworks.training import Notes, loader, watchdog_runs

pytestmark = pytest.mark.filterwarnings("error::pipestats.PipestatsWarning")

X, Y = np.linspace(0, 1, 88, dtype="f4").reshape(22, 4), np.ones((22, 1), "f4")


class SlowBatches(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0.1)
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


class Model(keras.Sequential):
    trained_rows = 0

    def train_step(self, data):
        self.trained_rows += len(data[0])
        return super().train_step(data)


def fit(*data, callback=None, epochs=2, **options):
    assert keras.backend.backend() == "torch", "something imported Keras before this file did"
    keras.utils.set_random_seed(0)
    model = Model([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(*data, epochs=epochs, verbose=0, callbacks=[callback] if callback else [], **options)
    return model


def test_a_nan_loss_stops_training_at_its_step(agg):
    callback = PipestatsCallback([ps.TerminateOnNaN()], aggregator=agg)
    assert fit(loader(nan_at=9), callback=callback).optimizer.iterations.numpy() == 3
    assert callback.run.stop_reason == 'TerminateOnNaN: NaN in "loss" at train step 3'


def test_a_nan_in_validation_stops_training(agg):
    callback = PipestatsCallback([ps.TerminateOnNaN()], aggregator=agg)
    model = fit(loader(), callback=callback, validation_data=(X * math.nan, Y))
    assert model.optimizer.iterations.numpy() == 6
    assert "at eval step 1" in callback.run.stop_reason


@pytest.mark.parametrize("slow", [lambda: loader(seconds=0.03), SlowBatches])
def test_slow_data_is_named_and_counted_even_in_a_loader_of_keras_own(agg, slow):
    fit(slow(), callback=PipestatsCallback(aggregator=agg))
    report, stage = ps.report(agg), agg.snapshot()["train_loader"]
    assert (report.verdict, report.bottleneck) == ("input-bound", "train_loader")
    assert (stage.elements, stage.rows) == (12, 44)


@pytest.mark.parametrize(
    ("slow", "tags"),
    [(lambda: loader(seconds=0.03), ["mine"]), (SlowBatches, ["mine", "train_loader"])],
)
def test_data_that_the_user_wrapped_is_named_by_its_tag(agg, slow, tags):
    fit(ps.watch(slow(), "mine", aggregator=agg), callback=PipestatsCallback(aggregator=agg))
    assert (ps.report(agg).bottleneck, list(agg.snapshot())) == ("mine", tags)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}])
def test_training_is_unchanged(agg, options):
    plain = fit(X, Y, batch_size=4, epochs=4, **options)
    callback = PipestatsCallback(aggregator=agg)
    watched = fit(X, Y, batch_size=4, epochs=4, callback=callback, **options)
    assert watched.history.history == plain.history.history
    assert agg.snapshot()["train_loader"].rows == watched.trained_rows > 0


def test_a_pass_that_keras_has_begun_counts_once_if_the_user_wrapped_its_loader(agg):
    data = ps.watch(loader(), "mine", aggregator=agg)
    fit(data, callback=PipestatsCallback(aggregator=agg), epochs=1, steps_per_epoch=3)
    assert {tag: stage.elements for tag, stage in agg.snapshot().items()} == {"mine": 4}


def test_hooks_come_in_order(agg):
    notes = Notes()
    callback = PipestatsCallback([notes], aggregator=agg)
    model = fit(loader(length=8), callback=callback, validation_data=(X, Y), initial_epoch=1)
    model.evaluate(X, Y, verbose=0, callbacks=[callback])
    assert notes.calls == ["begin", "epoch 1", "train 1", "train 2", "eval 1", "end"]


def test_a_monitors_error_comes_out_of_fit(agg):
    monitors = [ps.NaNMonitor(every_n_steps=1), ps.Watchdog()]
    callback = PipestatsCallback(monitors, aggregator=agg, on_nonfinite="count")
    with pytest.raises(ps.NonFiniteError, match=r'"train_loader".*element 2'):
        fit(loader(nan_at=9), callback=callback)
    assert not watchdog_runs()


def test_a_callback_serves_again_after_a_fit_that_failed(agg):
    class Failing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            raise KeyError

    callback = PipestatsCallback([ps.Watchdog()], aggregator=agg)
    with pytest.raises(KeyError):
        fit(X, Y).fit(X, Y, verbose=0, callbacks=[callback, Failing()])
    fit(loader(), callback=callback)
    assert callback.run.global_step == 12
    assert not watchdog_runs()


def test_the_documented_program(tmp_path):
    output = run_source(documented("trainers.md")["Keras"], tmp_path).stdout
    assert 'NaN in "loss" at train step 6' in output and "train_loader" in output
