"""tf.data. Its steps run in native code, so a pipeline is one stage."""

from __future__ import annotations

import functools
import sys
import weakref
from types import ModuleType
from typing import Any

from pipestats.adapters.base import Adapter
from pipestats.notices import private_api

_NATIVE = (
    "Its work runs in tf.data's native code and threads, where pipestats can't see the steps. "
    "TensorFlow's profiler can. A slow map or interleave may gain from num_parallel_calls."
)


class TensorFlow(Adapter):
    modules = ("tensorflow",)

    def patch(self, module: ModuleType) -> None:
        with private_api("TensorFlow", "tf.data isn't measured: wrap it with watch()"):
            cls = sys.modules["tensorflow.python.data.ops.iterator_ops"].OwnedIterator
            self.replace(cls, "_next_internal", self._reading(module, cls._next_internal))

    def _reading(self, tf: Any, original: Any) -> Any:
        """The iterator stays the real one, since a `tf.function` or a checkpoint may get it."""
        from pipestats.wrap.hot_path import measured_next

        stages: dict[int, Any] = {}  # by the iterator's id
        is_eager = tf.executing_eagerly

        def begin(iterator: Any) -> Any:
            # It holds the iterator weakly, and adds no frame, which each operation would look at.
            reads = map(original, iter(weakref.ref(iterator), None))
            stage = stages[id(iterator)] = self._stage(iterator, reads.__next__)
            stage.ends = tf.errors.OutOfRangeError
            weakref.finalize(iterator, stages.pop, id(iterator))
            return stage

        @functools.wraps(original)
        def read(iterator: Any) -> Any:
            if is_eager():
                return measured_next(stages.get(id(iterator)) or begin(iterator))
            return original(iterator)

        return read

    def _stage(self, iterator: Any, read: Any) -> Any:
        from pipestats.adapters.objects import Stage
        from pipestats.adapters.steps import tags_of
        from pipestats.stats import Kind
        from pipestats.wrap.probe import Probe

        dataset = getattr(iterator, "_dataset", iterator)
        # Each iterator adds options to the user's dataset, and so has a dataset of its own.
        while type(dataset).__name__ == "_OptionsDataset":
            dataset = getattr(dataset, "_input_dataset", iterator)
        whole, steps = tags_of(self, dataset, "tf.data", ["tf.data"], "a tf.data pipeline")
        probe = Probe(whole or steps[0], Kind.ITERATOR, self.options | {"lines": False})
        for handle in probe.handles:
            probe.guarded("its store", handle.add, self.tuning(iterator))
        return Stage(probe, read)

    def tuning(self, source: Any) -> Any:
        for cls in type(source).__mro__:
            if cls.__module__.startswith("tensorflow.python.data."):
                from pipestats.stats.settings import Tuning

                return Tuning(instead=_NATIVE)
        return None
