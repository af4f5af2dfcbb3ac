"""Under `auto`, each step of a Grain pipeline is a stage, and the pipeline stays as it is."""

import gc
import math
import pickle
import time
import weakref

import cloudpickle
import grain
import numpy as np
import pytest
from grain._src.python.dataset.transformations import batch, interleave
from torch.utils.data import DataLoader

import pipestats as ps
from pipestats import notices
from pipestats.adapters.objects import Stage

INLINE = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def is_odd(x):
    return x % 2


def double(x):
    return 2 * x


def download(x):
    time.sleep(0.02)
    return x


class Jitter(grain.transforms.RandomMap):
    def random_map(self, x, rng):
        return x + rng.random()


class Large(grain.transforms.Filter):
    def filter(self, x):
        return x >= 4


def numbers(length=12):
    return grain.MapDataset.source(list(range(length)))


def counts(stats):
    return {tag: stage.elements for tag, stage in stats.snapshot().items()}


def report(stats):
    return ps.report(aggregator=stats)


def test_each_step_is_a_stage_and_what_a_filter_leaves_out_is_no_element():
    def read():
        items = numbers(120).seed(3).shuffle().filter(is_odd).random_map(Jitter())
        return [batch.tolist() for batch in items.to_iter_dataset().map(double).batch(4)]

    expected = read()
    with ps.auto() as stats:
        assert read() == expected
    assert counts(stats) == {
        "grain": 15,
        "grain/batch": 15,
        "grain/map(double)": 60,
        "grain/to_iter_dataset": 60,
        "grain/random_map(Jitter)": 60,
        "grain/filter(is_odd)": 60,
        "grain/shuffle": 120,
        "grain/source(list)": 120,
    }
    lanes = stats.snapshot()["grain/random_map(Jitter)"].lanes
    assert {lane.consumer for lane in lanes} == {"grain/to_iter_dataset"}
    assert not report(stats).problems


def test_a_wait_for_threads_goes_to_the_slow_step_and_the_advice_is_grains():
    with ps.auto() as stats:
        items = numbers(40).map(download).map(double).to_iter_dataset(grain.ReadOptions(2, 4))
        list(grain.experimental.ThreadPrefetchIterDataset(items, prefetch_buffer_size=2))
    found = report(stats)
    assert found.bottleneck == "grain/map(download)"
    assert "In Grain, set ReadOptions(num_threads=...)." in found.advice
    assert "buffer" not in str(found)


class Table:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        raise AssertionError

    def _getitems(self, indices):
        return indices


@pytest.mark.parametrize("source", [Table(), list(range(12))])
def test_bulk_reads_count_each_element_once(source, monkeypatch):
    monkeypatch.setattr(batch, "_is_experiment_enrolled", lambda name: "pushdown" in name)
    name, items = f"source({type(source).__name__})", grain.MapDataset.source(source)
    with ps.auto() as stats:
        batches = list(items.map(download).batch(4).to_iter_dataset(grain.ReadOptions(1, 1)))
        odd = items.filter(is_odd)
        assert (odd._getitems([0, 1, 3]), odd._getitems([2])) == ([None, 1, 3], [None])
    assert np.concatenate(batches).tolist() == list(range(12))
    assert counts(stats) == {
        **dict.fromkeys(("grain", "grain/to_iter_dataset", "grain/batch"), 3),
        **dict.fromkeys(("grain/map(download)", f"grain/{name}"), 12),
        **{"grain2": 2, "grain2/filter(is_odd)": 2, f"grain2/{name}": 4},
    }
    assert stats.snapshot()["grain/map(download)"].latency_seconds.sum >= 12 * 0.02


def test_epochs_share_tags_and_pipelines_that_share_a_source_do_not():
    with ps.auto() as stats:
        source = numbers()
        train, val = source[:8].to_iter_dataset(INLINE), source[8:].to_iter_dataset(INLINE)
        for _ in range(2):
            for step, _ in enumerate(train):
                if step == 3:
                    assert list(val) == [8, 9, 10, 11]
    assert (counts(stats)["grain/source(list)"], counts(stats)["grain2/source(list)"]) == (16, 8)
    assert "grain3" not in counts(stats)


def test_an_interleaves_datasets_share_their_stages():
    def read():
        parts = grain.MapDataset.range(5).map(lambda _: numbers(3).to_iter_dataset(INLINE))
        return list(grain.experimental.InterleaveIterDataset(parts, cycle_length=2))

    expected = read()
    with ps.auto() as stats:
        assert read() == expected
    inner = "grain/interleave/to_iter_dataset", "grain/interleave/source(list)"
    assert counts(stats) == dict.fromkeys(("grain", "grain/interleave", *inner), 15)
    assert {lane.consumer for lane in stats.snapshot()[inner[0]].lanes} == {"grain/interleave"}


def test_a_mixture_shows_each_part():
    with ps.auto() as stats:
        parts = [numbers().repeat(), numbers().repeat()]
        list(grain.MapDataset.mix(parts, [3, 1])[:40])
    assert [counts(stats)[f"grain/source(list){n}"] for n in ("", "#2")] == [30, 10]


def loader(workers=0):
    sampler = grain.samplers.IndexSampler(12, shuffle=True, num_epochs=1, seed=0)
    operations = [Large(), Jitter(), grain.transforms.Batch(2)]
    return grain.DataLoader(
        data_source=range(12), sampler=sampler, operations=operations, worker_count=workers
    )


def test_a_loaders_operations_are_stages_and_it_resumes_as_before():
    def read():
        first, second = iter(loader()), iter(loader())
        head, state = next(first).tolist(), first.get_state()
        second.set_state(state)
        return head, state, [batch.tolist() for batch in second]

    expected = read()
    with ps.auto():
        assert read() == expected
    with ps.auto() as stats:
        list(loader())
    assert counts(stats) == {
        **dict.fromkeys(("grain", "grain/batch"), 4),
        **dict.fromkeys(("grain/random_map(Jitter)", "grain/filter(Large)"), 8),
        **dict.fromkeys(("grain/to_iter_dataset", "grain/sampler", "grain/source(range)"), 12),
    }
    assert stats.snapshot()["grain"].size_bytes.sum == 4 * 2 * 8


def test_worker_processes(script):
    source = """
        import os, time
        import grain
        import pipestats as ps

        class Slow(grain.MapDataset):
            def __len__(self):
                return 60

            def __getitem__(self, index):
                # On a busy machine one worker starts seconds later, which would be the real cause.
                open(f"began{index % 2}", "w").close()
                while not os.path.exists(f"began{1 - index % 2}"):
                    time.sleep(0.01)
                time.sleep(0.03)
                return index

        if __name__ == "__main__":
            with ps.auto() as stats:
                items = Slow().to_iter_dataset(grain.ReadOptions(0, 0)).map(lambda x: 2 * x)
                options = grain.MultiprocessingOptions(num_workers=2)
                print(list(items.mp_prefetch(options).map(lambda x: x // 2)) == list(range(60)))
            slow = stats.snapshot()["grain/mp_prefetch/Slow"]
            print(slow.elements, sorted(lane.worker for lane in slow.lanes))
            print(stats.snapshot()["grain/map(lambda)"].elements)
            print(ps.report(aggregator=stats).bottleneck)
        """
    expected = ["True", "60 ['worker 0', 'worker 1']", "60", "grain/mp_prefetch/Slow"]
    assert script(source).stdout.splitlines() == expected


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_inside_a_torch_loader(context):
    with ps.auto() as stats:
        workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
        batches = list(DataLoader(numbers().map(double), 6, **workers))
    assert batches[1].tolist() == [12, 14, 16, 18, 20, 22]
    assert counts(stats)["loader/map(double)"] == counts(stats)["loader/source(list)"] == 12
    assert "grain" not in counts(stats)


def test_errors_and_nan_name_their_step_and_index():
    def invert(x):
        return np.array([math.nan if x == 3 else 1 / (x - 5)])

    with ps.auto(check=True) as stats:
        items = numbers().map(invert).map(double).to_iter_dataset(grain.ReadOptions(1, 1))
        with pytest.raises(ZeroDivisionError):
            list(items)
    found = {(one.kind, one.tag, one.index) for one in report(stats).problems}
    assert found == {("error", "grain/map(invert)", 5), ("nonfinite", "grain/map(invert)", 3)}


def test_nothing_is_left_in_pickles_or_classes_or_kept_alive():
    class Own(grain.MapDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index

    class Derived(Own):
        def __getitem__(self, index):
            return super().__getitem__(index) + 1

    plain, method = numbers().map(double), vars(Own)["__getitem__"]
    expected, getitem = pickle.dumps(plain), type(plain).__getitem__
    with ps.auto() as stats:
        assert pickle.dumps(numbers().map(double)) == expected
        dataset = Derived().map(double)
        assert [dataset[np.int64(n)] for n in range(3)] == [2, 4, 6]
        assert b"pipestats.adapters" not in cloudpickle.dumps(dataset)
        iterator = iter(dataset.to_iter_dataset(INLINE))
        assert next(iterator) == 2
        gc.disable()
        try:
            alive = weakref.ref(iterator)
            del iterator
            assert alive() is None
            stages = [one for one in gc.get_objects() if type(one) is Stage]
            list(iter(numbers().map(double).to_iter_dataset(INLINE)))
            assert sum(type(one) is Stage for one in gc.get_objects()) == len(stages)
        finally:
            gc.enable()
    assert counts(stats)["grain/Derived"] == 3
    assert (vars(Own)["__getitem__"], type(plain).__getitem__) == (method, getitem)
    assert list(dataset) == [2, 4, 6]
    assert counts(stats)["grain/Derived"] == 3


def test_an_unknown_version_is_one_stage(monkeypatch):
    monkeypatch.delattr(interleave, "_add_prefetch_and_make_iterator")
    monkeypatch.setattr(notices, "_said", set())
    with pytest.warns(ps.PipestatsWarning, match="version of Grain"), ps.auto() as stats:
        assert len(list(numbers().map(double).to_iter_dataset().batch(4))) == 3
    assert counts(stats) == {"grain": 3}
