import copy
import gc
import io
import math
import multiprocessing

import pytest

import pipestats as ps
from tests.conftest import eventually

torch = pytest.importorskip("torch")
data = pytest.importorskip("torch.utils.data")
DataLoader = data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Numbers(data.Dataset):
    def __init__(self, length=10, bad=None):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return math.nan if index == self.bad else float(index)


class BulkOnly(Numbers):
    def __getitems__(self, indices):
        return [Numbers.__getitem__(self, index) for index in indices]

    def __getitem__(self, index):
        raise AssertionError("the bulk read was lost")


class Stream(data.IterableDataset):
    start, stop = 0, 10

    def __iter__(self):
        return iter(range(self.start, self.stop))


def shard(worker):
    dataset = data.get_worker_info().dataset
    dataset.start, dataset.stop = 5 * worker, 5 * worker + 5


def epochs(loader, count=2):
    torch.manual_seed(0)
    return [[batch.tolist() for batch in loader] for _ in range(count)], torch.rand(1).item()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Numbers, BulkOnly])
def test_a_map_style_dataset(dataset, workers, watch, stats):
    def load(source):
        return DataLoader(source, 4, shuffle=True, num_workers=workers)

    watched = watch(dataset(), "read")
    assert not isinstance(watched, data.IterableDataset)
    assert epochs(watch(load(watched))) == epochs(load(dataset()))
    assert (stats("read").elements, stats().elements, stats().rows) == (20, 6, 20)


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_init_fn_shards_an_iterable_dataset(persistent, watch, stats):
    def load(source):
        options = {"worker_init_fn": shard, "persistent_workers": persistent}
        return DataLoader(source, 4, num_workers=2, **options)

    assert epochs(watch(load(watch(Stream(), "read")))) == epochs(load(Stream()))
    assert (stats("read").elements, stats().elements, stats().rows) == (20, 8, 20)


def test_a_loader_keeps_its_type_and_attributes(watch):
    loader = DataLoader(Numbers(), 4)
    watched = watch(loader)
    assert isinstance(watched, DataLoader)
    assert (len(watched), len(iter(watched))) == (3, 3)
    assert (watched.dataset, watched.sampler) == (loader.dataset, loader.sampler)
    assert len(type(watched)(watched.dataset, batch_size=5)) == 2
    with pytest.raises(ValueError, match="should not be set"):
        watched.batch_size = 2


def test_a_rebuilt_loader_is_reported(watch, agg):
    watched = watch(DataLoader(Numbers(), 4))
    list(DataLoader(watched.dataset, watched.batch_size))
    report = " ".join(str(ps.report(aggregator=agg)).split())
    assert '"s" saw nothing. Something used its .dataset and' in report


def test_break_ends_the_workers_at_once(watch):
    loader = watch(DataLoader(Numbers(), 2, num_workers=1, collate_fn=list))
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        for _ in loader:
            assert set(multiprocessing.active_children()) > before
            break
        eventually(lambda: set(multiprocessing.active_children()) <= before)
    finally:
        gc.enable()


@pytest.mark.parametrize("dataset", [Numbers, BulkOnly])
def test_a_finding_has_the_index_of_the_dataset_that_is_watched(dataset, watch, stats):
    base = watch(dataset(bad=7), "base", on_nonfinite="count")
    list(DataLoader(watch(data.Subset(base, [9, 7, 5]), on_nonfinite="count"), 2))
    assert (stats("base").first_nonfinite.index, stats().first_nonfinite.index) == (7, 1)
    assert stats("base").elements == stats().elements == 3


def test_a_function_inside_a_watched_split_takes_its_index_and_key(watch, agg, stats):
    decode = ps.stage(float, "decode", aggregator=agg, on_nonfinite="count")

    class Lines(data.Dataset):
        def __getitem__(self, index):
            return decode("nan" if index == 7 else "0"), f"line {index}"

    split = watch(data.Subset(Lines(), [9, 7, 5]), key=lambda sample: sample[1])
    list(DataLoader(split, 3, sampler=[2, 0, 1]))
    finding = stats("decode").first_nonfinite
    assert (finding.index, finding.key) == (1, "line 7")


def test_joined_and_split_datasets(watch, stats):
    def pipeline(wrap):
        torch.manual_seed(0)
        joined = data.ConcatDataset([wrap(Numbers(3)) + wrap(Numbers(4)), wrap(Numbers(3))])
        parts = [*data.random_split(joined, [6, 4]), wrap(Stream()) + wrap(Stream())]
        return [epochs(DataLoader(part, 4), 1) for part in parts]

    assert pipeline(watch) == pipeline(lambda x: x)
    assert stats().elements == 30


def test_a_distributed_sampler_shards_and_reshuffles_alike(watch, stats):
    def pipeline(wrap, rank):
        dataset = wrap(Numbers(), "read")
        loader = wrap(DataLoader(dataset, 2, sampler=data.DistributedSampler(dataset, 2, rank)))
        return [loader.sampler.set_epoch(epoch) or epochs(loader, 1) for epoch in range(2)]

    for rank in range(2):
        assert pipeline(watch, rank) == pipeline(lambda x, tag=None: x, rank)
    assert stats("read").elements == stats().rows == 20


class Pipe(data.IterDataPipe):
    def __iter__(self):
        yield from range(6)


def test_a_datapipe(watch, stats):
    def pipeline(wrap):
        return epochs(DataLoader(wrap(Pipe().shuffle()), 4, shuffle=True))

    assert pipeline(watch) == pipeline(lambda x: x)
    assert stats().elements == 12


def time_first(samples):
    return torch.zeros(7, len(samples))


def pairs(samples):
    return [torch.zeros(len(samples), 7), torch.zeros(len(samples))]


COLLATES = {
    "default": None,
    "list": list,
    "time first": time_first,
    "pair in a list": pairs,
    "dict": lambda samples: {"epoch": 1, "x": time_first(samples)},
    "tuple": lambda samples: (["name"] * len(samples), 1),
}


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("dataset", [Numbers, Stream])
@pytest.mark.parametrize("collate", COLLATES.values(), ids=COLLATES)
def test_rows_are_samples_whatever_the_collate(collate, dataset, drop_last, watch, stats):
    list(watch(DataLoader(dataset(), 4, collate_fn=collate, drop_last=drop_last)))
    assert stats().rows == (8 if drop_last else 10)


ROWS = {
    "text": (lambda: DataLoader(["a"] * 10, 4), 10),
    "records": (lambda: DataLoader([{"tags": [], "x": ([1, 2, 3], "a")}] * 10, 4), 10),
    "packed": (lambda: DataLoader([torch.ones(3)] * 10, 4, collate_fn=torch.cat), 10),
    "own batches": (lambda: DataLoader(Numbers(), batch_sampler=[[0], [1, 2, 3]]), 4),
    "unbatched": (lambda: DataLoader([torch.ones(3)] * 10, batch_size=None), 10),
    "batches as samples": (
        lambda: DataLoader(torch.ones(10, 3), None, sampler=data.BatchSampler(range(10), 4, False)),
        10,
    ),
    "iterator": (lambda: iter(DataLoader(Numbers(), 4, collate_fn=time_first)), 10),
}


@pytest.mark.parametrize(("make", "rows"), ROWS.values(), ids=ROWS)
def test_a_loaders_default_rows(make, rows, watch, stats, agg):
    list(watch(make()))
    list(ps.prefetch(make(), "ahead", aggregator=agg))
    assert stats().rows == stats("ahead").rows == rows


def test_a_loader_goes_on_after_a_failed_batch(watch, stats):
    def collate(samples):
        assert samples[0] != 4
        return time_first(samples)

    iterator = iter(watch(DataLoader(Numbers(), 4, collate_fn=collate)))
    next(iterator)
    with pytest.raises(AssertionError):
        next(iterator)
    list(iterator)
    assert (stats().elements, stats().rows, stats().errors) == (2, 6, 1)


def test_nonfinite_error_crosses_from_a_worker(watch):
    batches = iter(DataLoader(watch(Numbers(bad=1), on_nonfinite="raise"), 4, num_workers=1))
    with pytest.raises(ps.NonFiniteError):
        next(batches)
    assert len(list(batches)) == 2


def test_a_watched_tensor(watch, stats):
    tensor = torch.arange(6.0).reshape(3, 2)
    watched = watch(tensor)
    assert torch.equal(torch.cat([watched, watched * 2]), torch.cat([tensor, tensor * 2]))
    assert torch.equal(tensor + watched, torch.add(watched, other=watched))
    assert stats().elements == 0
    assert torch.equal(next(iter(DataLoader(data.TensorDataset(watched), 3)))[0], tensor)
    assert stats().elements == 3


def test_as_tensor_takes_a_watched_tensor(watch):
    class Exported:
        __dlpack__, __dlpack_device__ = torch.ones(1).__dlpack__, torch.ones(1).__dlpack_device__

    try:
        torch.as_tensor(Exported())
    except RuntimeError:
        pytest.skip("this torch's as_tensor doesn't know DLPack")
    tensor = torch.arange(6.0).reshape(3, 2)
    assert torch.equal(torch.as_tensor(watch(tensor)), tensor)


def test_a_module_as_a_stage_trains_alike(agg, stats):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    first, second = copy.deepcopy(plain)
    staged = ps.stage(first, "s", aggregator=agg).float().eval()
    model = torch.nn.Sequential(staged, ps.stage(second, "dropout", aggregator=agg))
    model.load_state_dict(plain.state_dict())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    gradients = []
    for module in (plain, copy.deepcopy(model), torch.load(file, weights_only=False), model):
        module.eval()(torch.ones(2)).sum().backward()
        gradients.append([parameter.grad.tolist() for parameter in module.parameters()])
    assert gradients == [gradients[0]] * 4
    assert stats().elements == 3


START_METHODS = """
import multiprocessing
import pipestats as ps
from torch.utils import data

@ps.stage("decode")
def decode(x):
    return float(x)

class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(self.numbers[self.worker :: 2])

    def __init__(self, numbers):
        self.numbers = numbers

class Decoded(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return decode("nan" if index == 7 else index)

class Both(Stream):
    def __iter__(self):
        for index in super().__iter__():
            yield self.items[index]

def shard(worker):
    data.get_worker_info().dataset.worker = worker

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch"])
    methods = multiprocessing.get_all_start_methods()
    for method in methods:
        stream = ps.watch(Both(range(10)), "stream")
        stream.items = ps.watch(Decoded(), method, on_nonfinite="count", key=lambda x: "bad")
        loader = ps.watch(
            data.DataLoader(
                stream, 5, num_workers=2, worker_init_fn=shard, persistent_workers=True,
                multiprocessing_context=method,
            ),
            "train",
        )
        for _ in range(2):
            batches = [batch.nan_to_num(7).tolist() for batch in loader]
            assert batches == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]], batches
        finding = ps.snapshot()[method].first_nonfinite
        assert (finding.index, finding.key, finding.worker) == (7, "bad", "worker 1"), finding
    for tag in ("decode", "stream", "train"):
        print(ps.snapshot()[tag].rows / len(methods))
"""


@pytest.mark.usefixtures("quick_torch")
def test_every_start_method(script):
    assert script(START_METHODS).stdout.split() == ["20.0"] * 3


def test_rows_of_a_batch_that_is_a_tuple_of_tuples(watch, stats):
    samples, batches = [(torch.zeros(7), 1)] * 6, [[0, 1, 2], [3], [4, 5]]
    loader = DataLoader(
        samples, batch_sampler=batches, collate_fn=lambda b: tuple(zip(*b, strict=True))
    )
    list(watch(loader))
    assert stats().rows == 6
