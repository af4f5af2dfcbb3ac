"""The length of an element's pickle, without keeping the pickle."""

from __future__ import annotations

import pickle
from typing import Any

from pipestats.measure.registry import RULES
from pipestats.measure.results import UnmeasurableError
from pipestats.measure.rule import unmeasurable
from pipestats.notices import pass_signal


class _Counter:
    total = 0

    def write(self, data: Any) -> None:
        with memoryview(data) as view:
            self.total += view.nbytes


class _CarefulPickler(pickle.Pickler):
    latest: object = None

    def reducer_override(self, x: object) -> Any:
        """Called before any of an object's own pickling code, for all but the basic types."""
        if not RULES[type(x)].may_serialize(x):
            raise unmeasurable(x, "pickling it would load, consume or copy it from a device")
        self.latest = x
        return NotImplemented


def pickle_size(x: object) -> int:
    counter = _Counter()
    pickler = _CarefulPickler(counter, protocol=5)
    try:
        pickler.dump(x)
    except UnmeasurableError:
        raise
    except RecursionError:
        message = "can't pickle an element nested deeper than Python's recursion limit"
        raise UnmeasurableError(message, "depth limit") from None
    except Exception as error:
        pass_signal(error)
        culprit = x if pickler.latest is None else pickler.latest
        raise unmeasurable(culprit, f"pickling it raised {type(error).__name__}") from None
    return counter.total
