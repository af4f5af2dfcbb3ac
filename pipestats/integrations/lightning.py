"""PyTorch Lightning: `Trainer(callbacks=[PipestatsCallback(monitors)])`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from pipestats.integrations._trainer import DrivingCallback
from pipestats.notices import pass_signal, private_api
from pipestats.wrap.watch import wrap_iterable

__all__ = ["PipestatsCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _callback_classes() -> list[type]:
    """Each package asks for its own Callback, and the program may not have imported its one yet."""
    classes, errors = [], []
    for package in sorted(_PACKAGES, key=lambda name: name not in sys.modules):
        try:
            classes.append(importlib.import_module(package).Callback)
        except Exception as error:  # A package that the program doesn't use may be broken.
            pass_signal(error)
            errors.append(error)
    if not classes:
        raise errors[0]
    return classes


class PipestatsCallback(DrivingCallback, *_callback_classes()):  # type: ignore[misc]
    """Drives `monitors` through `fit`, and measures the training loader as the stage `tag`.

    The options are `watch`'s. `run` is the Run, with its `stop_reason`.
    """

    _replaced: tuple[Any, Any] | None = None  # the combined loader, and what it held
    _before_validation: Mapping[str, Any] = {}
    _validation_names: frozenset[str] = frozenset()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        done = trainer.global_step
        with private_api("Lightning", "a resumed run's steps count from its `global_step`"):
            done = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        self._driver.begin(done)
        self._driver.undo.callback(self._restore)
        self._watch(trainer)  # a resumed epoch has no `on_train_epoch_start`

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch(trainer)  # the loaders may have been loaded anew
        self._driver.begin_epoch(trainer.current_epoch)

    @private_api("Lightning", "the training loader isn't measured: wrap it with watch()")
    def _watch(self, trainer: Any) -> None:
        """Wrap the loaders that Lightning really reads: for DDP it has rebuilt the user's."""
        combined = trainer.fit_loop._combined_loader
        given, current = trainer.fit_loop._data_source.instance, list(combined.flattened)
        begun = combined._iterator  # before any hook was called
        for number, loader in enumerate(combined.flattened):
            probe = self._driver.probe(loader, given if len(current) == 1 else None, number)
            if probe is None:
                continue
            self._replaced = combined, combined.flattened
            current[number] = wrap_iterable(loader, probe)
            if begun and begun.iterators:
                begun.iterables = current
                begun.iterators[number] = wrap_iterable(begun.iterators[number], probe)
        combined.flattened = current

    def _restore(self) -> None:
        if self._replaced:
            (combined, loaders), self._replaced = self._replaced, None
            combined.flattened = loaders

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._driver.begin_step()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        values = _named(outputs)
        if "loss" not in values:  # as under manual optimization
            values = {**self._training_metrics(trainer), **values}
        elif pl_module.automatic_optimization and trainer.accumulate_grad_batches > 1:
            values["loss"] = values["loss"] * trainer.accumulate_grad_batches  # Lightning divided
        self._driver.end_step(values)
        trainer.should_stop |= self._driver.stopped

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._driver.active:
            with private_api("Lightning", "training's metrics may be logged as validation's"):
                self._before_validation = dict(trainer._logger_connector._callback_metrics)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._driver.begin_step("eval", str(dataloader_idx))

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._driver.end_step(_named(outputs))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._driver.active:
            before, metrics = self._before_validation, trainer.callback_metrics
            new = {name: value for name, value in metrics.items() if value is not before.get(name)}
            self._validation_names |= set(new)
            self._driver.log_epoch("eval", new)
            trainer.should_stop |= self._driver.stopped

    def _training_metrics(self, trainer: Any) -> dict[str, Any]:
        metrics = trainer.callback_metrics.items()
        return {name: value for name, value in metrics if name not in self._validation_names}

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._driver.log_epoch("train", self._training_metrics(trainer))
        self._driver.end_epoch()
        trainer.should_stop |= self._driver.stopped

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._driver.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._driver.end(exception)


def _named(outputs: Any) -> dict[str, Any]:
    """A step returns a mapping, a bare loss, or something of its own."""
    if isinstance(outputs, Mapping):
        return dict(outputs)
    return {"loss": outputs} if getattr(outputs, "ndim", None) == 0 else {}
