"""Under `auto`, each of torchdata's nodes is a stage, and the pipeline stays as it is."""

import time

import pytest
from torch.utils import data
from torchdata import nodes

import pipestats as ps
from pipestats import notices

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:'set_vital' is deprecated")


def double(x):
    return 2 * x


def download(x):
    time.sleep(0.02)
    return x


class Clips:
    def __getitem__(self, index):
        return index


class Odd(nodes.BaseNode):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def reset(self, initial_state=None):
        self.source.reset(initial_state)
        super().reset(initial_state)

    def next(self):
        return next(x for x in self.source if x % 2)

    def get_state(self):
        return self.source.state_dict()


def loader():
    node = nodes.Mapper(Odd(nodes.MapStyleWrapper(Clips(), range(24))), double)
    return nodes.Loader(nodes.Prefetcher(nodes.Batcher(node, 4), 2))


def counts(stats):
    return {tag: stage.elements for tag, stage in stats.snapshot().items()}


def test_each_node_is_a_stage_and_epochs_share_their_tags():
    expected = list(loader())
    with ps.auto() as stats:
        batches = loader()
        assert list(batches) == list(batches) == expected
    assert counts(stats) == {
        **dict.fromkeys(("nodes", "nodes/prefetch", "nodes/batch"), 6),
        **dict.fromkeys(("nodes/map(double)", "nodes/Odd"), 24),
        **dict.fromkeys(("nodes/source(Clips)", "nodes/sampler(range)"), 48),
    }
    snapshot = stats.snapshot()
    assert {a.consumer for a in snapshot["nodes/batch"].lanes if a.elements} == {"nodes/prefetch"}
    assert sum(lane.passes for lane in snapshot["nodes"].lanes) == 2


def test_it_resumes_as_before_and_counts_each_batch_once():
    def read():
        first, second = loader(), loader()
        head, state = next(iter(first)), first.state_dict()
        second.load_state_dict(state)
        return head, state, list(second)

    expected = read()
    with ps.auto() as stats:
        assert read() == expected
    assert (counts(stats)["nodes"], counts(stats)["nodes2"]) == (1, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "process", "multiprocessing_context": "fork", "prebatch": 2},
        {"method": "process", "multiprocessing_context": "spawn"},
    ],
    ids=["threads", "fork", "spawn"],
)
def test_a_wait_for_workers_goes_to_their_function(settings):
    with ps.auto() as stats:
        node = nodes.ParallelMapper(nodes.IterableWrapper(range(40)), download, 1, **settings)
        assert list(nodes.Loader(node)) == list(range(40))
        assert getattr(node.map_fn, "map_fn", node.map_fn) is download
    slow = "nodes/parallel_map/map(download)"
    assert counts(stats) == dict.fromkeys(
        ("nodes", "nodes/parallel_map", slow, "nodes/source(range)"), 40
    )
    report = ps.report(aggregator=stats)
    assert report.bottleneck == slow
    assert "In torchdata.nodes, set ParallelMapper(num_workers=...)." in report.advice


def test_a_wait_for_workers_goes_to_what_they_wait_for():
    with ps.auto() as stats:
        node = nodes.Mapper(nodes.IterableWrapper(range(30)), download)
        list(nodes.Prefetcher(nodes.ParallelMapper(node, double, 2), 2))
    assert ps.report(aggregator=stats).bottleneck == "nodes/map(download)"


def test_an_error_in_a_worker_is_one_problem():
    with ps.auto() as stats:
        node = nodes.ParallelMapper(nodes.IterableWrapper(range(9)), lambda x: 1 / (x - 5), 1)
        with pytest.raises(ZeroDivisionError):
            list(nodes.Loader(node))
    found = [(one.kind, one.tag) for one in ps.report(aggregator=stats).problems]
    assert found == [("error", "nodes/parallel_map/map(lambda)")]


class Stream(data.IterableDataset):
    def __iter__(self):
        parts = {"a": nodes.IterableWrapper(range(3)), "b": nodes.IterableWrapper([7] * 5)}
        weights, stop = {"a": 1.0, "b": 1.0}, nodes.StopCriteria.ALL_DATASETS_EXHAUSTED
        yield from nodes.MultiNodeWeightedSampler(parts, weights, stop)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_a_mixture_inside_a_torch_loader(workers):
    expected = list(data.DataLoader(Stream(), None))
    with ps.auto() as stats:
        assert list(data.DataLoader(Stream(), None, **workers)) == expected
    found = [counts(stats)[f"loader/{name}"] for name in ("mix", "source(range)", "source(list)")]
    assert found == [8, 3, 5]


def test_an_unknown_version_is_one_stage(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    with ps.auto() as stats:
        node = nodes.Mapper(nodes.IterableWrapper(range(8)), double)
        del node.num_workers
        with pytest.warns(ps.PipestatsWarning, match="version of torchdata.nodes"):
            assert len(list(nodes.Loader(nodes.Prefetcher(nodes.Batcher(node, 4), 2)))) == 2
    assert counts(stats) == {"nodes": 2}
