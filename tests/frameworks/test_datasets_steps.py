"""The steps of a Hugging Face stream are stages, and the stream stays as it is."""

import itertools
import pickle
import time

import datasets
import pyarrow.compute
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import pipestats as ps
from pipestats import notices
from tests.frameworks.programs import ROOT, run_python

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def numbers(count=40, start=0):
    rows = {"x": list(range(start, start + count))}
    return datasets.Dataset.from_dict(rows).to_iterable_dataset(2)


def count_up():
    yield from ({"x": x} for x in range(40))


def is_even(example):
    return example["x"] % 2 == 0


def are_even(batch):
    return [x % 2 == 0 for x in batch["x"]]


def double(example):
    return {"x": example["x"] * 2}


def twice(batch):
    return {"x": batch["x"] * 2}


async def fetch(example):
    return example


def small(table):
    return pyarrow.compute.less(table["x"], 10)


def mixed():
    sources = [numbers(100).map(double), numbers(100, 1000).map(double)]
    return datasets.interleave_datasets(sources, probabilities=[0.8, 0.2], seed=0)


def rows(stats, prefix="stream/"):
    """The rows of each step but `format`, which comes and goes with the library's version."""
    found = {tag.removeprefix(prefix): stage.rows for tag, stage in stats.snapshot().items()}
    return {name: count for name, count in found.items() if not name.startswith("format")}


CASES = {
    "map and filter": (
        lambda: numbers().filter(is_even).map(double).map(double),
        {"source": 40, "filter(is_even)": 20, "map(double)": 20, "map(double)#2": 20},
    ),
    "batched": (
        lambda: numbers().map(twice, batched=True, batch_size=8).filter(are_even, batched=True),
        {"source": 40, "map(twice)": 80, "batched(twice)": 80}
        | {"filter(are_even)": 80, "batched(are_even)": 40},
    ),
    "async": (lambda: numbers().map(fetch), {"source": 40, "map(fetch)": 40}),
    "shuffle": (
        lambda: numbers().map(double).shuffle(0, buffer_size=8).batch(4),
        {"source": 40, "map(double)": 40, "shuffle": 40, "batch": 10},
    ),
    "generator": (
        lambda: datasets.IterableDataset.from_generator(count_up).skip(5).take(100).repeat(2),
        {"source(count_up)": 80, "skip": 70, "take": 70, "repeat": 70},
    ),
    "columns": (
        lambda: numbers().add_column("y", [0] * 40).rename_column("x", "z").remove_columns("y"),
        {"source": 40, "add_column": 40, "rename_columns": 40, "remove_columns": 40},
    ),
    "arrow": (
        lambda: numbers().with_format("arrow").filter(small, batched=True).with_format(None),
        {"source": 40, "filter(small)": 40, "batched(small)": 10},
    ),
    "concatenation": (
        lambda: datasets.concatenate_datasets([numbers(), numbers()]).shuffle(0, buffer_size=8),
        {"source": 80, "concatenate": 80, "shuffle": 80},
    ),
}


def history(stream):
    """Each example with the state after it, what follows a resumption, and the pickle."""
    stream.set_epoch(1)
    steps = [(example, stream.state_dict()) for example in stream]
    stream.load_state_dict(steps[3][1])
    return steps, list(stream), pickle.dumps(stream._ex_iterable)


@pytest.mark.parametrize("case", CASES)
def test_each_step_is_a_stage_and_nothing_changes(case):
    make, expected = CASES[case]
    with ps.auto() as stats:
        count = len(list(make()))
    assert rows(stats) == {"stream": count, **expected}
    assert not ps.report(stats).problems
    plain = history(make())
    with ps.auto():
        measured = history(make())
    assert measured[:2] == plain[:2]
    assert b"pipestats" not in measured[2]


def test_a_fingerprint_stays_the_same():
    stream = numbers().map(twice, batched=True).filter(is_even)
    list(stream)
    plain = datasets.fingerprint.Hasher.hash(stream._ex_iterable)
    with ps.auto():
        list(stream)
        assert datasets.fingerprint.Hasher.hash(stream._ex_iterable) == plain


def test_a_mixture_counts_what_came_out_and_not_what_was_read_ahead():
    with ps.auto() as stats:
        values = [example["x"] for example in itertools.islice(mixed(), 50)]
    snapshot, first = stats.snapshot(), sum(x < 1000 for x in values)
    groups = {name: one.rows for name, one in snapshot["stream/interleave"].groups.items()}
    assert groups == {"dataset 1": first, "dataset 2": 50 - first}
    assert "stream2" not in snapshot  # The library has looked at both streams for their types.
    feeds = {row.tag: row.feeds for row in ps.report(stats).stages}
    assert feeds["stream/map(double)"] == feeds["stream/map(double)#2"] == "stream/interleave"


def test_streams_that_share_steps_keep_their_own_tags():
    shared = numbers().map(double)
    train, valid = shared.repeat(2), shared.take(5)
    with ps.auto() as stats:
        for number, _ in enumerate(train):
            if number == 10:
                assert len(next(valid.iter(5))["x"]) == 5
    found = rows(stats, "")
    assert (found["stream/map(double)"], found["stream2/take"]) == (80, 5)


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_workers_and_epochs_share_the_tags(start):
    stream = mixed().filter(is_even).shuffle(0, buffer_size=8)
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    loader = DataLoader(stream, 4, persistent_workers=bool(start), **workers)

    def epochs(loader):
        return [x for n in range(2) for b in stream.set_epoch(n) or loader for x in b["x"].tolist()]

    plain = epochs(DataLoader(stream, 4, num_workers=loader.num_workers))
    with ps.auto() as stats:
        assert epochs(loader) == plain
    found = rows(stats, "loader/")
    assert found["interleave"] == found["filter(is_even)"] == found["shuffle"] == len(plain)
    assert found.keys() == {
        *("loader", "fetch", "collate", "source", "source#2", "map(double)", "map(double)#2"),
        *("interleave", "filter(is_even)", "shuffle"),
    }


def test_a_stateful_loader_resumes_as_without():
    def resumed():
        loader = StatefulDataLoader(mixed().map(twice, batched=True, batch_size=5), 4)
        list(itertools.islice(loader, 3))
        state = loader.state_dict()
        loader.load_state_dict(state)
        return state["dataset_state"], [batch["x"].tolist() for batch in loader]

    plain = resumed()
    with ps.auto():
        assert resumed() == plain


def test_a_batched_functions_line_is_named():
    def slow(batch):
        time.sleep(0.005)
        return batch

    with ps.auto() as stats:
        list(numbers(1500).map(slow, batched=True, batch_size=50))
    line = next(line for line in ps.report(stats).lines if line.tag == "stream/map(slow)")
    assert (line.function, line.source) == ("slow", "time.sleep(0.005)")


def test_an_error_on_a_pools_thread_is_its_steps():
    stream = numbers().map(lambda example: {"y": 1 / (example["x"] - 7)}).shuffle(0)
    with ps.auto() as stats, pytest.raises(ZeroDivisionError):
        list(stream)
    assert [(p.kind, p.tag) for p in ps.report(stats).problems] == [("error", "stream/map(lambda)")]


def test_a_filter_that_lets_nothing_through_is_a_problem():
    with ps.auto() as stats:
        assert not list(numbers(200).filter(lambda example: False).map(double))
    (problem,) = ps.report(stats).problems
    assert (problem.kind, problem.tag, problem.count) == ("dropped", "stream/filter(lambda)", 200)


def test_a_stream_is_described_again_after_a_reset():
    stream = datasets.Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()
    with ps.auto() as stats:
        list(stream)
        ps.reset()
        list(stream)
    assert any(one.startswith('"stream" is IterableDataset') for one in ps.report(stats).advice)


def test_an_unknown_version_is_one_stage(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    stream = numbers().map(double)
    monkeypatch.delattr(datasets.iterable_dataset, "_BaseExamplesIterable")
    with pytest.warns(ps.PipestatsWarning, match="one stage"), ps.auto() as stats:
        assert len(list(stream)) == 40
    assert rows(stats) == {"stream": 40}


def test_run_names_the_examples_slow_step(tmp_path):
    example = ROOT / "examples" / "llm_stream.py"
    done = run_python(["-m", "pipestats", "run", "--save", "run.json", example], tmp_path)
    report = ps.diagnosis.diagnose(ps.Snapshot.from_json((tmp_path / "run.json").read_text()))
    assert (report.bottleneck, report.problems) == ("loader/filter(is_clean)", ())
    assert "BLOCKED" in report.lines[0].source
    assert " /filter(is_clean) " in done.stderr  # The table has room for the whole name.


def test_rows_and_batches_of_one_stream_are_not_compared():
    stream = numbers()
    with ps.auto(check=True) as stats:
        list(stream), list(stream.iter(batch_size=4))
    assert [stats.snapshot()[tag].elements for tag in ("stream", "stream2")] == [40, 10]
    assert not ps.report(stats).problems
