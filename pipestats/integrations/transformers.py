"""Hugging Face Transformers: `Trainer(..., callbacks=[PipestatsCallback(monitors)])`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from pipestats.adapters.base import replace_until
from pipestats.integrations._trainer import DrivingCallback, counting_rows, find_in_callers
from pipestats.notices import private_api
from pipestats.wrap.watch import wrap_iterable
from pipestats.wrap.wrapper import unwrap

__all__ = ["PipestatsCallback"]


class PipestatsCallback(DrivingCallback, TrainerCallback):  # type: ignore[misc]
    """Drives `monitors` through `train`, and measures the training loader as the stage `tag`.

    A step is an optimizer's step. The options are `watch`'s. `run` is the Run, with its
    `stop_reason`.
    """

    _loss: Any = None
    _batches: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.begin(state.global_step)
        self._driver.undo.callback(setattr, self, "_batches", None)
        # A callback is shown neither the fetches nor a step's loss, and the logged losses are
        # averages from which NaN has been filtered. So some of the Trainer's methods are observed.
        if trainer := find_in_callers(Trainer, "it sees neither the loader nor the loss"):
            self._observe(trainer, "training_step", self._training_step)
            self._observe(trainer, "prediction_step", self._prediction_step)
            if probe := self._driver.probe(kwargs["train_dataloader"]):
                self._probe = probe
                self._observe(trainer, "get_batch_samples", self._get_batch_samples)

    @private_api("Transformers", "the training loader or the loss isn't seen")
    def _observe(self, trainer: Any, name: str, observer: Callable[..., Any]) -> None:
        method = getattr(trainer, name)

        def observed(*args: Any, **kwargs: Any) -> Any:
            with self._driver.ending_on_error():
                return observer(method, *args, **kwargs)

        replace_until(self._driver.undo, trainer, name, observed)

    def _training_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = method(*args, **kwargs)  # this batch's part of the step's loss
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        return loss

    def _prediction_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._driver.begin_step("eval")
        result = method(*args, **kwargs)
        self._driver.end_step({} if result[0] is None else {"loss": result[0]})
        return result

    def _get_batch_samples(
        self, method: Callable[..., Any], /, epoch_iterator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if unwrap(self._batches) is not epoch_iterator:
            self._batches = counting_rows(wrap_iterable(epoch_iterator, self._probe))
        return method(self._batches, *args, **kwargs)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.begin_epoch(int(state.epoch or 0))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loss = None
        self._driver.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.end_step({} if self._loss is None else {"loss": self._loss})
        control.should_training_stop |= self._driver.stopped

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        self._driver.begin_step("eval")
        self._driver.end_step(metrics)
        control.should_training_stop |= self._driver.stopped

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches = None  # holding it would keep the loader's workers alive
        self._driver.end_epoch()
        control.should_training_stop |= self._driver.stopped

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.end()
