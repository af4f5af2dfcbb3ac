"""What the trainers' callbacks share: a Run that is driven by hooks, and the loader's stage."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from pipestats.adapters.torch.batches import first_length
from pipestats.monitors import BaseMonitor, Run
from pipestats.notices import check_name, disabled, warn
from pipestats.wrap.options import checked
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import kind_of
from pipestats.wrap.wrapper import is_wrapper

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from pipestats.wrap.options import Options


class DrivingCallback:
    """The first base class of each trainer's callback."""

    def __init__(
        self,
        monitors: Iterable[BaseMonitor] = (),
        tag: str = "train_loader",
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self._driver = Driver(monitors, tag, options)
        self.run = self._driver.run


class Driver:
    """Outside a training run, as in a trainer's own `evaluate`, its methods do nothing."""

    def __init__(self, monitors: Iterable[BaseMonitor], tag: str, options: Mapping[str, Any]):
        self._tag, self._options = check_name("tag", tag), checked(options)
        self.run = Run(monitors, options.get("aggregator"))
        self.undo = contextlib.ExitStack()  # what was changed in the trainer, for one run
        self._step: Any = None

    @property
    def active(self) -> bool:
        return self.run.is_open

    @property
    def stopped(self) -> bool:
        return self.active and self.run.stop_reason is not None

    def begin(self, steps_done: int = 0) -> None:
        self.end(InterruptedError())  # not every trainer tells a callback that training failed
        self.run.open(steps_done)

    def end(self, error: BaseException | None = None) -> None:
        self.undo.close()
        if self.active:
            self.run.close(error)

    def begin_epoch(self, epoch: int) -> None:
        if self.active:
            with self.ending_on_error():
                self.run.begin_epoch(epoch)

    def end_epoch(self) -> None:
        if self.active:
            with self.ending_on_error():
                self.run.end_epoch()

    def begin_step(self, mode: str = "train", ds_id: str | None = None) -> None:
        if self.active:
            with self.ending_on_error():
                self._step = self.run.begin_step(mode, ds_id)

    def end_step(self, outputs: Mapping[str, Any] | None) -> None:
        step, self._step = self._step, None
        if self.active and step:
            with self.ending_on_error():
                self.run.log(**{str(name): value for name, value in (outputs or {}).items()})
                self.run.end_step(step)

    def log_epoch(self, mode: str, values: Mapping[str, Any]) -> None:
        if self.active and values:
            with self.ending_on_error():
                self.run.log_epoch(mode, values)

    @contextlib.contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise

    def probe(self, loader: Any, like: Any = None, number: int = 0) -> Probe | None:
        """The probe to measure the loop's loader with, or None if it needs none.

        `like` is the loader that the user gave: a rebuilt one takes over its tag and options.
        """
        if disabled():
            return None
        source = loader if is_wrapper(loader) else like
        probe: Probe
        if is_wrapper(source):
            probe = source._pipestats.probe
        else:
            tag = f"{self._tag}_{number}" if number else self._tag
            probe = Probe(tag, kind_of(loader), self._options)
        if not number:
            self.run.consumes("train", probe.tag)
        return None if is_wrapper(loader) else probe


def counting_rows(iterator: Any) -> Any:
    """For a watched iterator of batches that has no sampler to ask for their lengths."""
    iterator._pipestats.count_rows = first_length
    return iterator


def find_in_callers(cls: type, missing: str) -> Any:
    """The nearest caller's variable of this class: trainers hand a callback little of theirs."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), cls):
                return value
        frame = frame.f_back
    warn(f"pipestats: the callback wasn't called by a {cls.__name__}, so {missing}.")
    return None
