"""Problems in the data: each fault is named with its field and element, and habits are not."""

import functools
import itertools
import math
import multiprocessing

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import pipestats as ps
from examples import flights
from pipestats.stats.signs import Signs
from tests.cli.conftest import PIPESTATS, execute, write


@pytest.fixture
def problems(agg, watch):
    def read(elements, **options):
        list(watch(elements, fields=True, size=None, **options))
        report = ps.report(agg)
        assert (
            ps.report(ps.Snapshot.from_json(report.snapshot.to_json())).problems == report.problems
        )
        return [(one.kind, one.field, one.index) for one in report.problems]

    return read


@pytest.fixture(scope="module")
def table():
    return pa.Table.from_batches(flights.read_flights()).combine_chunks()


def changed(batch, name, change):
    return batch.set_column(batch.schema.get_field_index(name), name, change(batch[name]))


TABLE_FAULTS = {
    ("nulls", "arr_delay"): lambda b: changed(b, "arr_delay", lambda c: pa.nulls(len(c), c.type)),
    ("range", "air_time"): lambda b: changed(b, "air_time", lambda c: pc.multiply(c, 60)),
    ("schema", "flight"): lambda b: changed(b, "flight", lambda c: c.cast("string")),
    ("schema", "dest"): lambda b: b.drop_columns("dest"),
}


@pytest.mark.parametrize("last", [17, 99], ids=["once", "from then on"])
@pytest.mark.parametrize("fault", TABLE_FAULTS, ids="-".join)
def test_a_spoilt_column(problems, table, fault, last):
    columns = ["dep_delay", "arr_delay", "air_time", "flight", "dest"]
    batches = enumerate(table.select(columns).to_batches(10_000))
    spoilt = (TABLE_FAULTS[fault](b) if 17 <= n <= last else b for n, b in batches)
    assert problems(spoilt) == [(*fault, 17)]


@pytest.mark.parametrize("form", [lambda b: b, pa.RecordBatch.to_pandas], ids=["arrow", "pandas"])
def test_flights_in_file_order_are_healthy(problems, table, form):
    assert problems(map(form, table.to_batches(2000))) == []


def images(change, at):
    rng = np.random.default_rng(0)
    for n in range(60):
        sample = {
            "x": rng.random((3, 8, 8), "f4") * rng.uniform(0.2, 1),
            "y": n % 4,
            "w": 1 + n % 3 / 7,
        }
        yield change(sample) if n == at else sample


@pytest.mark.parametrize(
    ("kind", "field", "change"),
    [
        ("range", "x", lambda s: {**s, "x": s["x"] * 255}),
        ("shape", "x", lambda s: {**s, "x": s["x"][:1]}),
        ("schema", "x", lambda s: {**s, "x": s["x"].astype(float)}),
        ("schema", "y", lambda s: {**s, "y": "cat"}),
        ("schema", "y", lambda s: {"x": s["x"], "w": s["w"]}),
        ("range", "w", lambda s: {**s, "w": -9999.0}),
    ],
)
@pytest.mark.parametrize("at", [1, 37])
def test_one_bad_sample(problems, kind, field, change, at):
    assert problems(images(change, at)) == [(kind, field, at)]


def test_a_bad_first_sample_is_blamed_and_not_the_rest(problems):
    assert problems(images(lambda s: {**s, "x": s["x"] * 255}, 0)) == [("range", "x", 0)]


def minutes(rng, count):
    return rng.uniform(20, 700, count)


def tokens(length):
    return dict.fromkeys(("input_ids", "attention_mask"), np.ones((8, length), int))


LATE_FAULTS = {
    "single values in other units": (
        lambda rng: [*minutes(rng, 200).tolist(), *(60 * minutes(rng, 200)).tolist()],
        ("range", "", 200),
    ),
    "a placeholder for most values": (
        lambda rng: [*minutes(rng, 200).tolist(), *[-99999.0, -99999.0, 300.0] * 100],
        ("range", "", 200),
    ),
    "the year 0": (
        lambda rng: [*rng.integers(1980, 2020, (30, 20)), np.array([0] + [1999] * 19)],
        ("range", "", 30),
    ),
    "a new shape and a last short batch": (
        lambda rng: [np.ones((8, 4, 3))] * 20 + [np.ones((8, 4))] * 5 + [np.ones((2, 4))],
        ("shape", "", 20),
    ),
    "one more axis among varying lengths": (
        lambda rng: [np.ones((1, n) if n == 30 else n) for n in range(5, 50)],
        ("shape", "", 25),
    ),
    "a key that only the first few have": (
        lambda rng: [{"a": 1, "b": 2}] * 10 + [{"a": 1}] * 25,
        ("schema", "b", 10),
    ),
    "a tuple that lacks an item": (
        lambda rng: [(1, 2)] * 30 + [(1,)] + [(1, 2)] * 30,
        ("schema", "[1]", 30),
    ),
    "tokens that don't fit their mask": (
        lambda rng: [tokens(64)] * 40 + [tokens(64) | {"input_ids": np.ones((8, 63), int)}],
        ("shape", "input_ids", 40),
    ),
    "a key that the last few lack": (
        lambda rng: [{"a": 1, "b": 2}] * 30 + [{"a": 1}] * 5,
        ("schema", "b", 30),
    ),
}


@pytest.mark.parametrize("name", LATE_FAULTS)
def test_a_fault_that_begins_late(problems, name):
    make, expected = LATE_FAULTS[name]
    assert problems(make(np.random.default_rng(0))) == [expected]


def test_real_rows_in_other_units(problems, table):
    times = enumerate(table["air_time"][:4000].to_pylist())
    rows = ({"air_time": time and time * (60 if n >= 2000 else 1)} for n, time in times)
    assert problems(rows) == [("range", "air_time", 2000)]


@pytest.mark.parametrize("month", [2, 7, 12])
def test_a_day_of_cancelled_flights_is_healthy(problems, table, month):
    part = table.filter(pc.field("month") == month).select(["dep_time"])
    assert problems(part[:12_000].to_batches(128)) == []


HABITS = {
    "noisy growth": lambda rng: (np.arange(1, 5000) * rng.uniform(0.99, 1.01, 4999)).tolist(),
    "decay to a floor": lambda rng: [max(0.98**n, 1e-6) for n in range(3000)],
    "counts with a long tail": lambda rng: [1] * 150 + [2, 3] * 20 + [4, 90, 1],
    "long tail": lambda rng: rng.pareto(1, 5000).tolist(),
    "long tail in batches": lambda rng: rng.lognormal(0, 3, (100, 32)),
    "steady gaps": lambda rng: [{"x": None if v < 0.4 else v} for v in rng.random(5000).tolist()],
    "a sort key's gaps come last": lambda rng: (
        [{"x": n, "y": n % 7} for n in range(600)] + [{"x": None, "y": None}] * 300
    ),
    "gaps that only the first rows fill": lambda rng: [1.5, None] * 20 + [None] * 3000,
    "gaps that follow a sorted table": lambda rng: [
        None if v < (0.2 if n < 2000 else 0.6) else 1.5 for n, v in enumerate(rng.random(6000))
    ],
    "optional key": lambda rng: [{"a": 1} | ({"b": 2} if v < 0.1 else {}) for v in rng.random(500)],
    "varying lengths": lambda rng: [np.ones(n) for n in rng.integers(5, 50, 200)],
    "last short batch": lambda rng: [np.ones((32, 4))] * 40 + [np.ones((5, 4))],
    "epochs that end short": lambda rng: ([np.ones((32, 4))] * 40 + [np.ones((5, 4))]) * 3,
    "last short tuple": lambda rng: [((1.5,) * n, ({"y": 1},) * n) for n in [4] * 40 + [3]],
    "last short list": lambda rng: [[np.ones(3)] * n for n in [16] * 40 + [3]],
    "padding to the longest, which is mostly the limit": lambda rng: map(
        tokens, [64] * 30 + [57] + [64] * 30
    ),
    "a record that is None": lambda rng: [
        {"m": None if n == 30 else {"a": {"b": 1}, "c d": 2}} for n in range(60)
    ],
    "sorted ids": lambda rng: [*range(1, 500), *range(10**9, 10**9 + 500)],
    "ints and floats": lambda rng: [1, 2] * 100 + [2.5],
    "a gap in pandas": lambda rng: (
        [pd.DataFrame({"n": [1, 2]})] * 40 + [pd.DataFrame({"n": [1, None]})]
    ),
    "a dark image": lambda rng: images(lambda s: {**s, "x": s["x"] / 300}, 9),
    "empty lists": lambda rng: [{"ids": [1, 2]}] * 100 + [{"ids": []}],
}


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_of_the_data_is_no_problem(problems, name):
    assert problems(HABITS[name](np.random.default_rng(0))) == []


@pytest.mark.parametrize("batched", [True, False])
def test_a_short_element_within_a_pass_is_normal_only_for_a_batch(agg, watch, batched):
    samples = iter(watch(itertools.repeat(1.0), "samples"))

    def element(length):
        return np.fromiter(samples, float, length) if batched else np.full(length, next(samples))

    list(watch(map(element, [16] * 70 + [4] + [16] * 9), "read", fields=True))
    found = [(one.kind, one.index) for one in ps.report(agg).problems]
    assert found == ([] if batched else [("shape", 70)])


def test_a_fault_is_given_once_at_its_first_stage(agg, watch):
    read = watch(
        images(lambda s: {**s, "x": s["x"] * 255}, 37), "read", fields=True, key=lambda s: s["y"]
    )
    list(watch(map(dict, read), "train", fields=True))
    assert [(p.tag, p.index, p.key) for p in ps.report(agg).problems] == [("read", 37, 1)]


@pytest.mark.parametrize(
    ("mode", "shuffled", "found"), [("train", 0, 1), ("train", 1, 0), ("eval", 0, 0)]
)
def test_labels_in_long_runs_matter_only_in_training(agg, watch, mode, shuffled, found):
    labels = np.repeat(range(5), 100)
    labels = np.random.default_rng(0).permutation(labels) if shuffled else labels
    data = watch([{"label": b, "id": np.arange(10)} for b in labels.reshape(-1, 10)], fields=True)
    with ps.Run([], agg) as run:
        list(run.steps(data, mode))
    assert [(p.kind, p.field) for p in ps.report(agg).problems] == [("order", "label")] * found


def test_padding_truncation_and_ignored_labels(agg, problems, clock):
    def batch(n):
        mask = np.arange(100) < np.array([[100], [10], [10], [10], [10], [10], [5], [5]])
        labels = np.where(mask & (np.arange(8)[:, None] != (3 if n == 6 else -1)), 7, -100)
        return {"input_ids": mask * 7, "attention_mask": mask * 1, "labels": labels}

    found = problems(clock.paced(0.1, map(batch, range(10))))
    assert found == [("padding", "labels", 6), ("padding", "attention_mask", None)]
    text = " ".join(str(ps.report(agg)).split())
    for part in ("80% of", "its row 3", "1.60k tokens/s", "12% of its samples fill all 100"):
        assert part in text


def test_tokens_are_counted_inside_another_stage(agg, watch, clock):
    batches = clock.paced(0.1, [{"attention_mask": np.ones((8, 10), int)}] * 20)
    list(watch(watch(batches, "collate", fields=True), "train"))
    assert '"collate" gives 800 tokens/s, and 0% padding.' in ps.report(agg).advice


@pytest.mark.parametrize(
    ("rule", "index"),
    [
        (ps.Expect(min=0), 2),
        (ps.Expect(max=5), 1),
        (ps.Expect(dtype=np.float64), 3),
        (ps.Expect(shape=(2,)), 4),
        (ps.Expect(max_null_share=0.01), 2),
        (lambda x: x != 9, 1),
        (ps.Expect(min=-1, max=9, dtype=float, shape=(None,), max_null_share=0.1), None),
    ],
)
def test_an_expectation(problems, rule, index):
    rows = [1.0, 2], [1.0, 9], [-1, math.nan], np.ones(2, "f4"), [1.0, 2, 3]
    found = problems([{"x": np.asarray(row)} for row in rows], expect={"x": rule})
    assert found == ([] if index is None else [("expectation", "x", index)])


def test_a_rule_on_the_whole_stream_waits_for_evidence(agg, watch):
    rows = [{"x": None}] * 150 + [{"x": 1, "late": 1}] * 150
    rules = {"x": ps.Expect(max_null_share=0.4), "late": bool, "typo": bool}
    stream = iter(watch(rows, expect=rules))
    list(itertools.islice(stream, 120))
    early = ps.report(agg)
    assert early.problems == ()
    assert sum("rest of the stream may change" in note for note in early.advice) == 3
    list(stream)
    assert [one.field for one in ps.report(agg).problems if one.kind == "expectation"] == [
        "x",
        "typo",
    ]


@pytest.mark.parametrize(
    ("lacking", "read", "is_problem"),
    [
        (range(25, 2000, 50), 100, False),
        (range(25, 2000, 50), None, False),
        ([25], 100, False),
        ([25], 1600, True),
        ([25], None, True),
    ],
)
def test_a_missing_key_waits_until_it_is_known_to_be_rare(agg, watch, lacking, read, is_problem):
    rows = [{"x": 1} if n in lacking else {"x": 1, "year": 2} for n in range(2000)]
    list(itertools.islice(watch(rows, fields=True), read))
    report = ps.report(agg)
    found = [(one.kind, one.field, one.index) for one in report.problems]
    assert found == [("schema", "year", 25)] * is_problem
    assert any("rest of the stream" in note for note in report.advice) == (read == 100)


@pytest.mark.parametrize(
    ("value", "lacking"), [(["a", "b", "c"], [9]), (1.5, range(34, 40))], ids=["list", "burst"]
)
def test_an_optional_key_is_no_problem_at_an_early_look(agg, watch, value, lacking):
    rows = ({"x": 1} if n % 40 in lacking else {"x": 1, "y": value} for n in range(160))
    for n, _ in enumerate(watch(rows, fields=True), 1):
        assert n % 40 or not ps.report(agg).problems


@pytest.mark.parametrize(("read", "is_problem"), [(12, False), (150, True), (None, True)])
def test_an_odd_length_waits_until_it_is_known_to_be_rare(agg, watch, read, is_problem):
    samples = [{"boxes": np.ones((2 if n == 9 else 1, 4))} for n in range(200)]
    list(itertools.islice(watch(samples, fields=True), read))
    found = [(one.kind, one.field, one.index) for one in ps.report(agg).problems]
    assert found == [("shape", "boxes", 9)] * is_problem


def test_a_missing_key_is_a_problem_once_the_loop_has_crashed(agg, watch):
    rows = [{"x": 1, "year": 2}] * 50 + [{"x": 1}] * 2
    with pytest.raises(KeyError), ps.Run([], agg) as run:
        for row in run.steps(watch(rows, fields=True)):
            assert row["year"]
    assert ("schema", "year", 50) in [(p.kind, p.field, p.index) for p in ps.report(agg).problems]


def test_an_endless_stream_breaks_a_rule_on_the_whole(agg, watch):
    rules = {"x": ps.Expect(max_null_share=0.1), "typo": bool}
    list(itertools.islice(watch(itertools.repeat({"x": None}), expect=rules), 3000))
    assert [one.field for one in ps.report(agg).problems] == ["x", "typo"]


@pytest.mark.parametrize("fields", [True, "signs"])
def test_large_arrays_are_read_before_a_later_stage_changes_them(agg, watch, fields):
    def frames():
        rng, frame = np.random.default_rng(0), np.empty((3, 80, 80), "f4")
        for n in range(200):
            frame[:] = rng.random(frame.shape) * (255 if n == 120 else 1)
            frame[1, 2, 3] = math.nan if n == 150 else 0
            yield {"x": frame, "boxes": []}

    first = watch(frames(), "first", fields=fields, on_nonfinite="count")
    list(watch(first, "last", fields=True))
    found = [(one.kind, one.tag, one.index) for one in ps.report(agg).problems]
    assert found == [("nonfinite", "first", 150), ("range", "first", 120)]
    assert agg.snapshot()["first"].nan == 1


def test_rules_on_tables_in_a_spawned_worker(agg, watch, table):
    rules = {
        "distance": ps.Expect(min=20),
        "carrier": lambda c: pc.not_equal(c, "OO"),
        "dsit": bool,
    }
    batches = table.select(["distance", "carrier"]).to_batches(100_000)
    worker = multiprocessing.get_context("spawn").Process(
        target=list, args=(watch(batches, expect=rules),)
    )
    worker.start(), worker.join()
    distance, carrier, misspelt = ps.report(agg).problems
    assert (distance.index, carrier.field, misspelt.field) == (2, "carrier", "dsit")
    assert "goes down to 17" in distance.message and '"distance"' in misspelt.message


def test_a_predicate_that_raises_is_counted(watch, stats):
    with pytest.warns(ps.PipestatsWarning, match="ZeroDivisionError") as caught:
        assert list(watch([0, 1, 0], expect={"": lambda x: 1 / x})) == [0, 1, 0]
    assert (stats().failures, stats().fields[""].count, len(caught)) == (2, 3, 1)


@pytest.mark.parametrize("read", [None, 100, 3])
def test_a_predicate_that_always_raises_is_reported(agg, watch, read):
    with pytest.warns(ps.PipestatsWarning, match="the predicate for"):
        rules = {"x": lambda x: x.typo, "y": lambda y: 1 / y}
        rows = [{"x": 1, "y": n} for n in range(5 if read is None else 200)]
        list(itertools.islice(watch(rows, expect=rules), read))
    report = ps.report(agg)
    assert [one.field for one in report.problems] == ([] if read == 3 else ["x"])
    assert 'x in "s" was never checked' in " ".join(str(report).split())


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_predicate_gets_the_librarys_own_column(watch, library, nested):
    library = pytest.importorskip(library)
    columns = {"text": ["a", "b"], "two words": [1.0, None], "lists": [[1], [2, 3]]}
    frame, got = library.DataFrame(columns), {}
    paths = {"text": "text", "['two words']": "two words", "lists": "lists"}
    if nested:
        paths = {f"rows.{path}".replace(".[", "["): name for path, name in paths.items()}
        paths["alone"] = "text"
    rules = {path: lambda c, path=path: got.setdefault(path, []).append(c) for path in paths}
    list(watch([{"rows": frame, "alone": frame["text"]} if nested else frame], expect=rules))
    for path, name in paths.items():
        (column,) = got[path]
        assert type(column) is library.Series and column.equals(frame[name])


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_a_predicate_may_answer_for_each_value_in_plain_python(problems, kind):
    rules = {"x": lambda x: kind([None if n == 9 else n > 0 for n in x])}
    assert problems([{"x": [1, 9]}, {"x": [1, 0]}], expect=rules) == [("expectation", "x", 1)]


@pytest.mark.parametrize("options", [{"fields": 1}, {"expect": ["x"]}, {"expect": {"x": 3}}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        ps.watch([], "x", **options)


@pytest.mark.usefixtures("quick_torch")
def test_check_finds_the_transform_and_the_label_behind_a_crash(tmp_path):
    pytest.importorskip("torch")
    source = """
    import torch
    from torch.utils.data import DataLoader

    def decode(n):
        return torch.full((3 if n != 9 else 1, 4, 4), 200.0), n

    def scale(sample):
        return sample[0].expand(3, 4, 4) / (255 if sample[1] != 21 else 1)

    class Data:
        def __init__(self):
            self.transforms = [decode, scale, torch.neg]
        def __len__(self):
            return 64
        def __getitem__(self, n):
            x = n
            for transform in self.transforms:
                x = transform(x)
            return x, 4 if n == 42 else n % 4

    for x, y in DataLoader(Data(), 8, num_workers=2, multiprocessing_context="fork"):
        torch.nn.functional.cross_entropy(torch.ones(8, 4), y)
    """
    write(tmp_path / "job.py", source)
    saved = tmp_path / "run.json"
    execute(*PIPESTATS, "run", "--check", "--save", str(saved), str(tmp_path / "job.py"))
    found = ps.report(ps.Snapshot.from_json(saved.read_text())).problems
    assert [(one.kind, one.tag, one.field, one.index) for one in found] == [
        ("error", None, "[1]", 42),
        ("range", "loader/scale", "[0]", 21),
    ]


@pytest.mark.parametrize("factor", [255.0, math.nan])
@pytest.mark.parametrize("where", ["read", "second"])
def test_check_says_that_the_first_transform_may_be_innocent(factor, where):
    torch = pytest.importorskip("torch")

    class Data:
        def __init__(self):
            self.transforms = [torch.neg, lambda x: x * self.factor("second")]

        def factor(self, here):
            return factor if (here, self.n) == (where, 77) else 1

        def __len__(self):
            return 200

        def __getitem__(self, n):
            self.n = n
            x = self.transforms[0](torch.ones(3, 4, 4) * self.factor("read"))
            return self.transforms[1](x)

    with ps.auto(check=True) as stats:
        list(torch.utils.data.DataLoader(Data(), 8))
    (problem,) = ps.report(stats).problems
    assert (problem.tag, problem.index) == (
        "loader/neg" if where == "read" else "loader/lambda",
        77,
    )
    assert ("may have been read that way" in problem.message) == (where == "read")


def test_instrument_finds_a_fault_that_collate_brings_in(agg):
    torch = pytest.importorskip("torch")
    from pipestats.integrations.torch import instrument

    factors = iter([255 if n == 20 else 1 for n in range(50)])
    loader = torch.utils.data.DataLoader(
        torch.ones(400, 3, 4, 4), 8, collate_fn=lambda xs: torch.stack(xs) * next(factors)
    )
    list(instrument(loader, "train", aggregator=agg, fields=True))
    found = [(one.kind, one.tag, one.index) for one in ps.report(agg).problems]
    assert found == [("range", "train/collate", 20)]


def _in_place(sample, value):
    sample["x"][0, 1, 2] = value
    return sample


SPOILERS = {
    "nonfinite": lambda s: _in_place(s, math.nan),
    "range": lambda s: _in_place(s, 9999),
    "shape": lambda s: {**s, "x": s["x"][:1]},
    "schema": lambda s: {**s, "y": "cat"},
}


@pytest.mark.parametrize(
    "bad", [[700], range(300, 1000, 25), range(700, 1000)], ids=["once", "often", "from then on"]
)
@pytest.mark.parametrize("kind", SPOILERS)
def test_a_late_fault_is_traced_to_its_transform(agg, kind, bad):
    torch = pytest.importorskip("torch")
    from pipestats.integrations.torch import instrument

    def decode(n):
        return {"x": rng.random((3, 8, 8), "f4"), "y": n % 4, "n": n}

    def spoil(sample):
        return SPOILERS[kind](sample) if sample["n"] in bad else sample

    def double(sample):
        sample["x"] *= 2
        return sample

    class Data:
        def __init__(self):
            self.transforms = [decode, spoil, double]

        def __len__(self):
            return 1000

        def __getitem__(self, n):
            return functools.reduce(lambda x, transform: transform(x), self.transforms, n)

    rng, loader = np.random.default_rng(0), torch.utils.data.DataLoader(Data(), 50, collate_fn=len)
    list(instrument(loader, "train", aggregator=agg, fields=True, on_nonfinite="count"))
    found = [(one.kind, one.tag, one.index) for one in ps.report(agg).problems]
    assert found == [(kind, "train/spoil", bad[0])]
    snapshot = agg.snapshot()
    assert snapshot["train/spoil"].nan == len(bad) * (kind == "nonfinite")
    assert snapshot["train/decode"].section(Signs).elements < 500
