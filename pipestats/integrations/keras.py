"""Keras 3: `model.fit(..., callbacks=[PipestatsCallback(monitors)])`."""

from __future__ import annotations

from typing import Any

import keras

from pipestats.integrations._trainer import DrivingCallback, counting_rows, find_in_callers
from pipestats.notices import private_api, warn
from pipestats.wrap.watch import wrap_iterable

__all__ = ["PipestatsCallback"]

Logs = dict[str, Any] | None

_UNMEASURED = "the training data isn't measured: wrap it with pipestats.watch()"


class PipestatsCallback(DrivingCallback, keras.callbacks.Callback):  # type: ignore[misc]
    """Drives `monitors` through `fit`, and measures the training data as the stage `tag`.

    The options are `watch`'s. `run` is the Run, with its `stop_reason`.
    """

    def on_train_begin(self, logs: Logs = None) -> None:
        self._driver.begin()
        if keras.backend.backend() != "torch":
            warn(f"pipestats: only Keras' torch back end is supported, so {_UNMEASURED}.")
            return
        with private_api("Keras", _UNMEASURED):
            from keras.src.trainers.epoch_iterator import EpochIterator

            if epochs := find_in_callers(EpochIterator, _UNMEASURED):
                self._watch(epochs)

    def _watch(self, epochs: Any) -> None:
        """Whatever `fit` was given, Keras reads it through a loader, often one of its own."""
        get_loader = epochs._get_iterator

        def watched(loader: Any) -> Any:
            if (probe := self._driver.probe(loader)) is None:
                return loader
            return counting_rows(iter(wrap_iterable(loader, probe)))

        epochs._get_iterator = lambda: watched(get_loader())
        # With `steps_per_epoch`, older releases go on with the pass that they built the model from.
        if (begun := getattr(epochs, "_current_iterator", None)) is not None:
            epochs._current_iterator = watched(begun)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._driver.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._driver.begin_step()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._driver.end_step(logs)
        self._heed()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._driver.begin_step("eval")

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._driver.end_step(logs)
        self._heed()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        values = (logs or {}).items()
        self._driver.log_epoch("eval", {k: v for k, v in values if k.startswith("val_")})
        self._driver.log_epoch("train", {k: v for k, v in values if not k.startswith("val_")})
        self._driver.end_epoch()
        self._heed()

    def on_train_end(self, logs: Logs = None) -> None:
        self._driver.end()

    def _heed(self) -> None:
        if self._driver.stopped:
            self.model.stop_training = True
