"""Other libraries' datasets and loaders behave the same with and without the wrappers."""

import io
import itertools
import math
import pickle
import tarfile

import accelerate
import datasets
import dill
import grain
import pytest
import torch
import webdataset
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import pipestats as ps
from pipestats.integrations.torch import instrument

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


@pytest.fixture
def same(watch):
    """Runs `pipeline(wrap)` with and without `watch`, and returns what both gave."""

    def compare(pipeline):
        torch.manual_seed(0)
        expected = pipeline(lambda source, tag=None: source)
        torch.manual_seed(0)
        assert pipeline(watch) == expected
        return expected

    return compare


def report(agg):
    return " ".join(str(ps.report(aggregator=agg)).split())


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


class Resumable(data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Position:
    at = 0

    def __next__(self):
        if self.at == 10:
            raise StopIteration
        self.at += 1
        return self.at - 1

    state_dict, load_state_dict = Resumable.state_dict, Resumable.load_state_dict


class ResumableIterator(data.IterableDataset):
    def __iter__(self):
        return Position()


def hf_table():
    return datasets.Dataset.from_dict({"x": list(range(10))})


def hf_stream():
    return hf_table().to_iterable_dataset(num_shards=2)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "make", [lambda: list(range(10)), Stream, Resumable, ResumableIterator, hf_table, hf_stream]
)
def test_a_stateful_loader_resumes_at_the_same_place(make, workers, same, stats):
    def pipeline(wrap):
        def load():
            options = {"num_workers": workers, "collate_fn": list}
            return wrap(StatefulDataLoader(wrap(make(), "read"), 4, **options))

        first, second = load(), load()
        head = next(iter(first))
        second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
        return [head, *second], list(second)

    resumed, later = same(pipeline)
    assert resumed == list(data.DataLoader(make(), 4, collate_fn=list))
    rows = sum(map(len, resumed + later))
    assert (stats().elements, stats().rows, stats().errors) == (len(resumed + later), rows, 0)
    assert stats("read").elements >= rows  # workers read ahead, and a stateless source replays


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_loader_resumes_alike_with_its_sampler_as_a_stage(workers, agg, stats):
    def pipeline(wrap):
        torch.manual_seed(0)
        options = {"num_workers": workers, "collate_fn": list, "shuffle": True}
        first, second = (wrap(StatefulDataLoader(range(40), 4, **options)) for _ in range(2))
        head = next(iter(first))
        second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
        return head, list(second), list(second), torch.rand(()).item()

    assert pipeline(lambda one: instrument(one, "s", aggregator=agg)) == pipeline(lambda one: one)
    assert stats("s/sampler").elements == 20 + 2 * workers  # The first loader's workers read ahead.


@pytest.mark.parametrize("shards", [1, 2])
def test_a_hugging_face_stream_tells_of_too_few_shards(shards, agg, watch):
    stream = datasets.Dataset.from_dict({"x": range(20)}).to_iterable_dataset(shards)
    list(watch(data.DataLoader(stream, 2, num_workers=2)))
    named = ["only 1 shard" in one.message for one in ps.report(agg).problems]
    assert named == [True] * (shards == 1)


def test_a_hugging_face_table(same, stats):
    def pipeline(wrap):
        table = wrap(hf_table())
        batches = [batch["x"].tolist() for batch in data.DataLoader(table, 4, shuffle=True)]
        joined = datasets.concatenate_datasets([table, table])
        return batches, list(table), table[3], table[2:4], list(table["x"]), len(joined)

    same(pipeline)
    assert stats().elements == stats().rows == 21


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_shards_and_reshuffles_alike(workers, same, stats):
    def pipeline(wrap):
        stream = wrap(hf_stream().shuffle(seed=0, buffer_size=4))
        loader = data.DataLoader(stream, None, num_workers=workers)
        return [stream.set_epoch(epoch) or list(loader) for epoch in range(2)]

    first, second = same(pipeline)
    assert first != second
    assert stats().elements == 20


@pytest.mark.parametrize("make", [hf_table, hf_stream])
def test_interleave_datasets_takes_a_watched_one(make, same, agg):
    rows = same(lambda wrap: list(datasets.interleave_datasets([wrap(make()), make()])))
    assert rows[:4] == [{"x": 0}, {"x": 0}, {"x": 1}, {"x": 1}]
    assert '"s" saw nothing' in report(agg)


@pytest.mark.parametrize("make", [hf_table, hf_stream])
@pytest.mark.parametrize(("method", "argument"), [("map", lambda row: row), ("iter", 4)])
def test_a_derived_hugging_face_dataset_is_reported(make, method, argument, same, agg):
    same(lambda wrap: list(getattr(wrap(make()), method)(argument)))
    assert f'"s" saw nothing. Something used its .{method} and' in report(agg)


def add_rank(row, rank):
    return {"y": row["x"] + 1}


@pytest.mark.parametrize("processes", [None, 2])
def test_a_stage_in_hugging_face_map(processes, agg, stats):
    staged = ps.stage(add_rank, "s", aggregator=agg, by=lambda row: row["y"] % 2)
    mapped = hf_table().map(staged, with_rank=True, num_proc=processes)
    assert list(mapped["y"]) == list(range(1, 11))
    assert stats().elements == 10


MAPPING = """
import os
import datasets
import pipestats as ps

@ps.stage("add", key=lambda row: row["x"])
def add(row):
    return {"y": row["x"] + STEP}

STEP = int(os.environ["STEP"])
if not os.path.exists("table"):
    datasets.Dataset.from_dict({"x": [0, 1, 2]}).save_to_disk("table")
print(sum(datasets.load_from_disk("table").map(add)["y"]), ps.snapshot()["add"].elements)
"""


def test_the_map_cache_is_hit_by_the_next_run_unless_the_function_changed(script):
    runs = [script(MAPPING, env={"STEP": step}).stdout.split() for step in "112"]
    assert runs == [["6", "3"], ["6", "0"], ["9", "3"]]


@pytest.mark.parametrize("recurse", [False, True])
def test_dill(recurse, agg, watch, stats):
    @ps.stage("s", aggregator=agg)
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    originals = factorial, ps.stage(add_rank, "s", aggregator=agg), watch([1], rows=lambda _: 1)
    by_value, by_name, source = dill.loads(dill.dumps(originals, recurse=recurse))
    assert (by_value(3), by_name({"x": 1}, 0), list(source)) == (6, {"y": 2}, [1])
    assert stats().elements == 6


@pytest.fixture
def shards(tmp_path):
    paths = [str(tmp_path / f"{number}.tar") for number in range(2)]
    for number, path in enumerate(paths):
        with tarfile.open(path, "w") as tar:
            for sample in range(4):
                member = tarfile.TarInfo(f"{number}{sample}.txt")
                member.size = 2
                tar.addfile(member, io.BytesIO(b"ab"))
    return lambda: webdataset.WebDataset(paths, shardshuffle=False)


@pytest.mark.parametrize("workers", [0, 2])
def test_webdataset_shards_alike(workers, shards, same, stats):
    def pipeline(wrap):
        loader = webdataset.WebLoader(wrap(shards(), "read"), batch_size=None, num_workers=workers)
        return [sample["__key__"] for sample in wrap(loader)]

    assert len(set(same(pipeline))) == stats("read").elements == stats().elements == 8


def test_webdataset_with_epoch_and_with_length_keep_measuring(shards, same, stats):
    def pipeline(wrap):
        dataset = wrap(shards()).with_epoch(11).with_length(11, silent=True)
        return len(dataset), [sample["__key__"] for sample in dataset]

    assert same(pipeline)[0] == stats().elements == 11


def test_a_watched_webdataset_feeds_another_pipeline(shards, same, stats, agg):
    def pipeline(wrap):
        list(wrap(shards(), "mapped").map(len))
        return list(webdataset.DataPipeline(wrap(shards()), webdataset.to_tuple("txt")))

    assert len(same(pipeline)) == stats().elements == 8
    assert '"mapped" saw nothing. Something used its .map and' in report(agg)


def test_grain_transformations_read_through_the_wrapper(same, stats):
    def pipeline(wrap):
        source = wrap(grain.MapDataset.source(wrap(list(range(10)), "source")).seed(1), "dataset")
        stream = wrap(source.shuffle().map(abs).to_iter_dataset(), "stream")
        return [batch.tolist() for batch in wrap(stream.batch(4))]

    same(pipeline)
    assert [stats(tag).elements for tag in ("source", "dataset", "stream", "s")] == [10, 10, 10, 3]


def test_grains_bulk_read_is_measured(watch, stats):
    dataset = watch(grain.MapDataset.source([0.0, 1.0, math.nan]), on_nonfinite="count")
    assert dataset.map(float)._getitems([1, 2])[0] == 1.0
    assert (stats().elements, stats().first_nonfinite.index) == (2, 2)


def test_a_grain_iterator_resumes_at_the_same_place(same, stats):
    def pipeline(wrap):
        dataset = wrap(grain.MapDataset.range(10).shuffle(seed=0).to_iter_dataset())
        first, second = iter(dataset), iter(dataset)
        head = list(itertools.islice(first, 4))
        second.set_state(first.get_state())
        return [*head, *second]

    assert sorted(same(pipeline)) == list(range(10))
    assert stats().elements == 10


def test_a_grain_loader_resumes_at_the_same_place(same, stats):
    def pipeline(wrap):
        sampler = grain.samplers.IndexSampler(10, shuffle=True, num_epochs=1, seed=0)
        loader = wrap(grain.DataLoader(data_source=wrap(range(10), "read"), sampler=sampler))
        first, second = iter(loader), iter(loader)
        head = list(itertools.islice(first, 4))
        second.set_state(first.get_state())
        return [*head, *second]

    assert sorted(same(pipeline)) == list(range(10))
    assert stats().elements == 10


def test_grain_worker_processes(script):
    done = script(
        """
        import grain
        import pipestats as ps

        if __name__ == "__main__":
            double = ps.stage(lambda x: 2 * x, "double")
            dataset = ps.watch(grain.MapDataset.range(6), "read").map(double).to_iter_dataset()
            options = grain.MultiprocessingOptions(num_workers=2)
            print(list(ps.watch(dataset.mp_prefetch(options), "train")))
            print([stage.elements for stage in ps.snapshot().values()])
        """
    )
    assert done.stdout.splitlines() == ["[0, 2, 4, 6, 8, 10]", "[6, 6, 6]"]


@pytest.fixture(scope="module")
def accelerator():
    return accelerate.Accelerator(cpu=True)


@pytest.mark.parametrize("collate", [None, lambda samples: torch.tensor([samples] * 7)])
@pytest.mark.parametrize("make", [lambda: list(range(10)), Stream])
def test_a_prepared_loader_is_measured(make, collate, accelerator, same, stats):
    def pipeline(wrap):
        loader = data.DataLoader(wrap(make(), "read"), 4, collate_fn=collate)
        loader = wrap(accelerator.prepare(loader))
        assert accelerator.prepare(loader) is loader
        return [(batch.tolist(), accelerator.gradient_state.end_of_dataloader) for batch in loader]

    assert [last for _, last in same(pipeline)] == [False, False, True]
    assert (stats("read").elements, stats().elements, stats().rows) == (10, 3, 10)


def test_prepare_rebuilds_a_watched_loader_and_the_report_says_so(accelerator, same, agg):
    def pipeline(wrap):
        loader = accelerator.prepare(wrap(data.DataLoader(range(10), 4, shuffle=True)))
        return [batch.tolist() for batch in loader]

    same(pipeline)
    assert '"s" saw nothing. Something used its .dataset' in report(agg)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("make", [lambda: list(range(10)), Stream, hf_stream])
def test_accelerate_shards_alike(make, rank, accelerator, same, stats):
    def pipeline(wrap):
        loader = data.DataLoader(wrap(make(), "read"), 2, collate_fn=list)
        return list(wrap(accelerate.data_loader.prepare_data_loader(loader, None, 2, rank)))

    assert sum(map(len, same(pipeline))) == stats().rows < 10
