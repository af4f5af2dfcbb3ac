import copy
import functools
import gc
import inspect
import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipestats as ps
from pipestats.adapters.call_patch import CallPatch
from pipestats.integrations.torch import instrument

torch = pytest.importorskip("torch")
data = torch.utils.data


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Jitter:
    def __call__(self, x):
        return x + torch.rand(()) + random.random()


def double(x):
    return 2 * x


class Numbers(data.Dataset):
    def __init__(self, transform=None):
        self.transform = transform or Compose([Jitter(), double])
        self.offset = self.reads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(torch.tensor(float(index + self.offset)))


class Stream(data.IterableDataset):
    def __init__(self):
        self.transform, self.shard = Compose([Jitter(), double]), slice(None)

    def __iter__(self):
        for index in range(10)[self.shard]:
            yield self.transform(torch.tensor(float(index)))


def shard(worker):
    info = data.get_worker_info()
    info.dataset.shard = slice(worker, None, info.num_workers)


def epochs(loader):
    random.seed(0)
    torch.manual_seed(0)
    return [[batch.tolist() for batch in loader] for _ in range(2)], torch.rand(()).item()


def counts(agg):
    return {tag.removeprefix("t/"): stage.elements for tag, stage in agg.snapshot().items()}


def read(agg, dataset, **options):
    return torch.cat(list(instrument(data.DataLoader(dataset, 4), "t", aggregator=agg, **options)))


@pytest.mark.parametrize(
    ("dataset", "settings", "start"),
    [
        (Numbers, {"shuffle": True}, None),
        (Numbers, {"shuffle": True, "num_workers": 2}, "fork"),
        (Numbers, {"shuffle": True, "num_workers": 1, "persistent_workers": True}, "spawn"),
        (Stream, {}, None),
        (Stream, {"num_workers": 2, "worker_init_fn": shard, "persistent_workers": True}, "fork"),
    ],
)
@pytest.mark.usefixtures("quick_torch")
def test_samples_order_and_seeds_are_unchanged(agg, dataset, settings, start):
    plain = data.DataLoader(dataset(), 5, multiprocessing_context=start and "fork", **settings)
    loader = data.DataLoader(dataset(), 5, multiprocessing_context=start, **settings)
    assert epochs(instrument(loader, "t", aggregator=agg)) == epochs(plain)
    batches = dict.fromkeys(["t", "collate", *["sampler"] * (dataset is Numbers)], 4)
    assert counts(agg) == {**batches, "fetch": 20, "Jitter": 20, "double": 20}
    assert agg.snapshot().feeds >= {("t/Jitter", "t/fetch"), ("t/fetch", "t"), ("t/collate", "t")}


def test_each_part_gets_its_own_time(agg, clock):
    def slow(x):
        clock.sleep(0.03)
        return x

    def collate(samples):
        clock.sleep(0.005)
        return samples

    loader = data.DataLoader(Numbers(Compose([double, slow])), 2, collate_fn=collate)
    for _ in instrument(loader, "t", aggregator=agg):
        clock.sleep(0.01)
    seconds = {tag: round(stage.self_seconds, 6) for tag, stage in agg.snapshot().items()}
    assert seconds.pop("t/sampler") == 0
    assert seconds == {"t": 0, "t/fetch": 0, "t/double": 0, "t/slow": 0.3, "t/collate": 0.025}
    assert ps.report(agg).bottleneck == "t/slow"


def test_a_shared_dataset_is_left_as_it_was(agg):
    dataset = Numbers()
    before, other = pickle.dumps(dataset.transform), data.DataLoader(dataset, 2)
    for _ in instrument(data.DataLoader(dataset, 5), "t", aggregator=agg):
        assert pickle.dumps(dataset.transform) == before
        list(other)
    assert (counts(agg)["double"], dataset.reads) == (10, 30)


def test_transforms_are_put_back_after_an_error_or_a_shuffle(agg):
    def meddle(x):
        transforms.reverse()
        raise KeyError("mine")

    transforms = [double, meddle]
    with pytest.raises(KeyError, match="mine"):
        read(agg, Numbers(Compose(transforms)))
    assert transforms[0] is meddle and transforms[1] is double


def test_transforms_are_put_back_when_threads_overlap(agg):
    inside, leave = threading.Event(), threading.Event()

    def hold(x):
        if x == 0:
            inside.set()
            leave.wait(60)
        return x

    dataset = Numbers(hold)
    staged = instrument(data.DataLoader(dataset), "t", aggregator=agg).dataset
    thread = threading.Thread(target=staged.__getitem__, args=(0,))
    thread.start()
    assert inside.wait(60) and staged[1] == 1
    leave.set()
    thread.join()
    assert dataset.transform is hold


def test_later_changes_to_the_dataset_take_effect_and_are_measured(agg):
    dataset = Numbers(Compose([double]))
    batches = iter(instrument(data.DataLoader(dataset), "t", aggregator=agg))
    assert next(batches) == 0
    dataset.offset = 100
    assert next(batches) == 202
    dataset.transform.transforms.append(torch.neg)
    assert next(batches) == -204
    dataset.transform = torch.square
    assert next(batches) == 103**2
    assert [counts(agg)[name] for name in ("double", "neg", "square")] == [3, 1, 1]


@pytest.mark.parametrize(
    ("transform", "names"),
    [
        (Compose((double, Compose([torch.neg, torch.abs]))), ["double", "neg", "abs"]),
        (Compose([lambda x: x, lambda x: x + 1]), ["lambda", "lambda#2"]),
        (torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), ["ReLU", "Tanh"]),
        (functools.partial(torch.mul, 3), ["mul"]),
    ],
)
def test_kinds_of_transform(agg, transform, names):
    assert read(agg, Numbers(transform)).tolist() == [Numbers(transform)[i] for i in range(10)]
    samples = dict.fromkeys(["fetch", *names], 10)
    assert counts(agg) == {"t": 3, "sampler": 3, "collate": 3, **samples}


class Twice:
    def __call__(self, x):
        return 2 * x


class Fourfold(Twice):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_dataset_that_inspects_its_transforms_sees_the_real_ones(agg):
    class Choosy(Numbers):
        def __getitem__(self, index):
            assert b"pipestats" not in pickle.dumps(self.transform)
            chosen = [t for t in self.transform.transforms if type(t) is not Twice]
            assert chosen[0] is first
            return Compose(chosen)(torch.tensor(index))

    first = Fourfold()
    assert read(agg, Choosy(Compose((first, Twice())))).tolist() == list(range(0, 40, 4))
    assert (counts(agg)["Fourfold"], counts(agg)["Twice"]) == (10, 0)


def test_a_transforms_class_is_left_as_it_was(agg):
    classes = Twice, torch.nn.ReLU
    before = [vars(cls).get("__call__") for cls in classes]
    for _ in instrument(
        data.DataLoader(Numbers(Compose([c() for c in classes]))), "t", aggregator=agg
    ):
        assert [vars(cls).get("__call__") for cls in classes] == before
    assert (counts(agg)["Twice"], counts(agg)["ReLU"]) == (10, 10)


def test_a_users_own_stage_keeps_its_tag(agg):
    read(agg, Numbers(Compose([ps.stage(double, "mine", aggregator=agg)])))
    assert counts(agg) == {"t": 3, "sampler": 3, "collate": 3, "fetch": 10, "mine": 10}


def test_a_nan_inside_a_split_of_a_concatenation_has_its_index_in_the_whole(agg):
    parts = [Numbers(Compose([lambda x: x - 1, torch.sqrt])) for _ in range(2)]
    read(agg, data.Subset(data.ConcatDataset(parts), [3, 4, 15, 16, 17, 10]), on_nonfinite="count")
    origin = ps.report(agg).nonfinite_origin
    assert (origin.tag, origin.index, counts(agg)["sqrt"]) == ("t/sqrt", 10, 6)


def test_bulk_reads_stay_bulk(agg):
    class Bulk(Numbers):
        def __getitems__(self, indices):
            return [self.transform(torch.tensor(-index)) for index in indices]

    assert read(agg, data.Subset(Bulk(double), [1, 2])).tolist() == [-2, -4]
    assert counts(agg)["double"] == 2


@pytest.mark.parametrize("make", [list, torch.tensor, lambda r: dict(enumerate(r))])
def test_plain_containers_as_datasets(agg, make):
    assert read(agg, make(range(6))).tolist() == list(range(6))
    assert counts(agg)["fetch"] == 6


def test_rows_are_samples_where_a_batch_is_a_list_of_columns(agg):
    class Pairs(data.IterableDataset):
        def __iter__(self):
            return ((torch.ones(3), label) for label in range(11))

    for size in (8, 2, 16):
        list(instrument(data.DataLoader(Pairs(), size), f"by {size}", aggregator=agg))
        assert agg.snapshot()[f"by {size}"].rows == 11


def test_workers_end_at_a_break(agg):
    before = set(multiprocessing.active_children())
    loader = data.DataLoader(Numbers(), num_workers=1, multiprocessing_context="fork")
    gc.disable()
    try:
        for _ in instrument(loader, "t", aggregator=agg):
            break
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_frameworks_can_inspect_and_rebuild_it(agg):
    class Custom(data.DataLoader):
        pass

    dataset = Numbers()
    loader = instrument(Custom(dataset, 5), "t", aggregator=agg)
    assert isinstance(loader, Custom) and isinstance(loader.dataset, Numbers)
    assert (len(loader), ps.unwrap(loader.dataset)) == (2, dataset)
    rebuilt = type(loader)(loader.dataset, 2, collate_fn=loader.collate_fn)
    assert (type(rebuilt), len(list(rebuilt)), len(list(copy.deepcopy(loader)))) == (Custom, 5, 2)
    assert counts(agg)["double"] == 20


def test_a_second_call_replaces_the_first(agg):
    loader = instrument(data.DataLoader(Numbers(), 5), "old", aggregator=agg)
    list(instrument(loader, "t", aggregator=agg))
    used = {tag: count for tag, count in counts(agg).items() if count}
    assert used == {"t": 2, "sampler": 2, "collate": 2, "fetch": 10, "Jitter": 10, "double": 10}


def test_a_mistake_or_the_off_switch_leaves_the_loader_alone(monkeypatch):
    dataset = Numbers()
    loader = data.DataLoader(dataset)
    with pytest.raises(TypeError, match="must be a torch DataLoader"):
        instrument(dataset, "t")
    with pytest.raises(ValueError, match="on_nonfinite"):
        instrument(loader, "t", on_nonfinite="yes")
    monkeypatch.setenv("PIPESTATS_DISABLE", "1")
    assert instrument(loader, "t") is loader and loader.dataset is dataset


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_native_transform(agg):
    traced = torch.jit.trace(double, torch.ones(()))
    assert read(agg, Numbers(traced)).tolist() == list(range(0, 20, 2))
    assert counts(agg)["ScriptFunction"] == 10


def test_a_transform_keeps_its_signature_and_counts_once_on_any_thread(agg):
    class Nested:
        def __call__(self, x, depth=0):
            return self(x, depth - 1) if depth else x

    class Pooled(Numbers):
        def __getitem__(self, index):
            assert list(inspect.signature(self.transform.__call__).parameters) == ["x", "depth"]
            return pool.submit(self.transform, torch.tensor(index), 2).result()

    with ThreadPoolExecutor(1) as pool:
        assert read(agg, Pooled(Nested())).tolist() == list(range(10))
    assert counts(agg)["Nested"] == 10


def test_transforms_are_staged_once_for_each_batch(agg, monkeypatch):
    opened, original = [], CallPatch.open
    monkeypatch.setattr(CallPatch, "open", lambda *a: opened.append(1) or original(*a))
    read(agg, data.ConcatDataset([Numbers(Twice()), Numbers(Twice())]))
    assert (len(opened), counts(agg)["Twice"]) == (5, 20)


def test_a_worker_never_collects_what_it_inherited(agg):
    inherited = [[]]

    def collectable(_):
        return any(one is inherited for one in gc.get_objects())

    loader = data.DataLoader(
        [0], num_workers=1, collate_fn=collectable, multiprocessing_context="fork"
    )
    assert list(loader) == [True]
    assert list(instrument(loader, "t", aggregator=agg)) == [False]
