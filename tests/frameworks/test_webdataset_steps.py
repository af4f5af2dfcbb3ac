"""The steps of a webdataset are stages, and what its error handlers hide is a problem."""

import functools
import json
import pickle
import threading

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import pipestats as ps
from pipestats import notices
from pipestats.stats.settings import LoaderSettings
from tests.conftest import eventually

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    # The library leaves its files to the garbage collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    """Two shards of 20 samples. Every fourth has a label that isn't a number."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(2):
        with wds.TarWriter(f"{folder}/{shard}.tar", encoder=False) as tar:
            for n in range(20):
                text = json.dumps(shard * 20 + n).encode()
                tar.write({"__key__": f"{shard}_{n}", "json": text, "cls": b"1" if n % 4 else b"?"})
    return [f"{folder}/{shard}.tar" for shard in range(2)]


def samples(urls, **options):
    return wds.WebDataset(urls, shardshuffle=False, **options)


def is_even(sample):
    return sample["json"] % 2 == 0


def pairs(source):
    for sample in source:
        yield from (sample, sample)


def counts(stats, prefix="webdataset/"):
    return {tag.removeprefix(prefix): stage.elements for tag, stage in stats.snapshot().items()}


def dropped(stats):
    return [(p.tag, p.count, p.key) for p in ps.report(stats).problems if p.kind == "dropped"]


def test_each_step_is_a_stage_and_nothing_changes(urls):
    data = samples(urls).shuffle(8, seed=0).decode(only="json").select(is_even).compose(pairs)
    data = data.to_tuple("json").map_tuple(abs).batched(8, collation_fn=list)
    plain, pickled = list(data), pickle.dumps(data)
    with ps.auto(check=True) as stats:
        assert list(data) == plain
        assert pickle.dumps(data) == pickled
    assert counts(stats) == {
        **{"shards": 2, "open": 2, "tar_file_expander": 82, "group_by_keys": 40, "shuffle": 40},
        **{"decode": 40, "select(is_even)": 20, "pairs": 40, "to_tuple": 40},
        **{"map_tuple(abs)": 40, "batched(list)": 5, "webdataset": 5},
    }
    assert not ps.report(stats).problems


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_skipped_samples_are_a_problem(urls, start):
    data = samples(urls).decode(handler=wds.ignore_and_continue).to_tuple("json")
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    with ps.auto() as stats:
        found = [x for (x,) in wds.WebLoader(data, batch_size=None, **workers)]
    assert sorted(found) == [n for n in range(40) if n % 4]
    assert dropped(stats) in ([("loader/decode", 10, f"{shard}_0")] for shard in range(2))
    assert counts(stats, "loader/")["group_by_keys"] == 40
    assert "webdataset" not in stats.snapshot()
    assert stats.snapshot()["loader"].section(LoaderSettings).shards == 2


def test_a_handler_is_noted_however_it_is_given(urls):
    def label(sample):
        return int(sample["cls"])

    source = wds.SimpleShardList([*urls, "file:/no/secret@place/2.tar?token=3"])
    read = functools.partial(wds.tariterators.tarfile_samples, handler=wds.ignore_and_continue)
    with ps.auto() as stats:
        assert len(list(wds.DataPipeline(source, read, wds.map(label, lambda _: True)))) == 30
        assert not list(samples(urls).map(label, wds.ignore_and_stop))
        assert not list(samples("/no/3.tar", handler=wds.ignore_and_continue, empty_check=False))
    assert sorted(dropped(stats)) == [
        ("webdataset/map(label)", 10, "0_0"),
        ("webdataset/tarfile_samples", 1, "2.tar"),
        ("webdataset2/map(label)", 1, "0_0"),
        ("webdataset3/open", 1, "3.tar"),
    ]
    assert "secret" not in stats.snapshot().to_json()


def test_an_error_that_is_raised_is_no_drop(urls):
    with ps.auto() as stats, pytest.raises(wds.autodecode.DecodingError):
        list(samples(urls).decode())
    (problem,) = ps.report(stats).problems
    assert (problem.kind, problem.tag, problem.key) == ("error", "webdataset/decode", "0_0")


def test_a_call_that_hangs_has_its_samples_key(urls):
    hangs, release = threading.Event(), threading.Event()

    def load(sample):
        if sample["__key__"] == "1_7":
            hangs.set()
            release.wait()

    with ps.auto() as stats:
        reader = threading.Thread(target=list, args=[samples(urls).map(load)])
        reader.start()
        try:
            eventually(hangs.is_set)
            keys = {call.tag: call.key for call in stats.snapshot().in_flight}
        finally:
            release.set()
            reader.join()
    assert keys == {"webdataset": None, "webdataset/map(load)": "1_7"}


def test_equal_pipelines_in_one_loader_have_their_own_tags(urls):
    mix = wds.RandomMix([samples(urls), samples(urls[:1])], longest=True)
    with ps.auto() as stats:
        for _ in range(4):
            assert len(list(DataLoader(mix, batch_size=None))) == 60
    found = counts(stats, "loader/")
    assert (found["group_by_keys"], found["group_by_keys#2"]) == (160, 80)


def test_steps_are_not_taken_for_transforms():
    with ps.auto() as stats:
        data = wds.DataPipeline(lambda: iter(range(6)), pairs).with_epoch(30)
        assert len(list(DataLoader(data, batch_size=None))) == 30
    found = counts(stats, "loader/")
    assert found == {"loader": 30, "fetch": 30, "collate": 30, "lambda": 15, "pairs": 30}


def test_steps_after_a_loader_are_stages(urls):
    batches = samples(urls).decode(only="json").to_tuple("json").batched(4)
    with ps.auto() as stats:
        list(wds.WebLoader(batches, batch_size=None).unbatched())
    feeds = {row.tag: row.feeds for row in ps.report(stats).stages}
    assert (feeds["loader"], counts(stats)["unbatched"]) == ("webdataset/unbatched", 40)


def test_shards_are_counted_only_where_they_limit_the_workers(urls, monkeypatch):
    shards = functools.partial(ps.hooks.ask, "shards")
    assert shards(wds.WebDataset(urls, resampled=True, shardshuffle=False)) is None
    assert shards(samples(urls, workersplitter=None)) is None
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert shards(samples(urls * 2 + urls[:1], nodesplitter=wds.split_by_node)) == 2


def test_a_worker_without_a_shard_is_idle(urls):
    with ps.auto() as stats:
        list(DataLoader(samples(urls, empty_check=False), batch_size=None, num_workers=3))
    (problem,) = ps.report(stats).problems
    assert problem.kind == "idle-workers"
    assert "only 2 shards" in problem.message


def test_an_unknown_version_is_one_stage(urls, monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    data = samples(urls)
    monkeypatch.delattr(wds.filters, "FilterFunction")
    with pytest.warns(ps.PipestatsWarning, match="one stage"), ps.auto() as stats:
        assert len(list(data)) == 40
    assert counts(stats) == {"webdataset": 40}
