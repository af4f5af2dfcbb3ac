"""An exception is one problem, at the stage and the element where it began."""

import asyncio
import contextlib
import gc
import multiprocessing
import pathlib
import traceback
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import pipestats as ps


def fail_at_seven(x):
    if x == 7:
        raise OSError("the secret text")
    return x


def attempt(function, *arguments):
    with contextlib.suppress(Exception):
        function(*arguments)


@pytest.fixture
def stage(agg):
    return lambda function, tag, **options: ps.stage(function, tag, aggregator=agg, **options)


@pytest.fixture
def problems(agg):
    return lambda: ps.report(aggregator=agg).problems


@pytest.fixture
def counts(problems):
    return lambda: {(one.kind, one.tag): one.count for one in problems()}


def test_an_error_is_recorded_where_it_began(agg, watch, stage, problems):
    outer = stage(stage(fail_at_seven, "inner"), "outer")
    with pytest.raises(OSError, match="secret"), ps.span("all", agg):
        list(watch(map(outer, range(10))))
    (one,) = problems()
    assert (one.kind, one.tag, one.index, one.worker, one.count) == ("error", "inner", 7, "main", 1)
    assert "OSError" in one.message
    assert "secret" not in agg.snapshot().to_json()


def test_an_error_raised_from_another_is_the_same_problem(stage, counts):
    inner = stage(fail_at_seven, "inner")

    def explain(x):
        try:
            return inner(x)
        except OSError as error:
            raise ValueError(x) from error

    attempt(stage(stage(explain, "explain"), "outer"), 7)
    assert counts() == {("error", "inner"): 1}


def test_a_new_error_after_a_handled_one_is_its_own(stage, counts):
    inner = stage(fail_at_seven, "inner")

    def fall_back(x):
        attempt(inner, x)
        raise OSError

    outer = stage(fall_back, "outer")
    for _ in range(50):
        attempt(outer, 7)
    assert counts() == {("error", "inner"): 50, ("error", "outer"): 50}


@pytest.mark.parametrize("inner", ["stage", "span"])
def test_errors_from_other_threads_count_once(agg, stage, counts, inner):
    def in_span(x):
        with ps.span("inner", agg):
            fail_at_seven(x)

    function = in_span if inner == "span" else stage(fail_at_seven, "inner")
    with ThreadPoolExecutor(1) as pool:
        outer = stage(lambda x: pool.submit(function, x).result(), "outer")
        for _ in range(50):
            attempt(outer, 7)
    attempt(list, ps.prefetch(map(function, range(10)), "ahead", aggregator=agg))
    assert counts() == {("error", "inner"): 51}


def test_errors_in_tasks_count_once(stage, counts):
    async def read(x):
        await asyncio.sleep(0)
        return fail_at_seven(x)

    async def in_task(x):
        return await asyncio.create_task(inner(x))

    async def main():
        await asyncio.gather(*map(outer, [7, 1] * 20), return_exceptions=True)

    inner, outer = stage(read, "inner"), stage(in_task, "outer")
    asyncio.run(main())
    assert counts() == {("error", "inner"): 20}


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("is_staged", [True, False])
def test_an_error_from_a_pool_counts_once(watch, stage, counts, is_staged):
    function = stage(fail_at_seven, "inner") if is_staged else fail_at_seven
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        attempt(list, watch(pool.map(function, range(10)), "outer"))
    assert counts() == {("error", "inner" if is_staged else "outer"): 1}


def test_the_exception_is_unchanged_and_is_not_kept(agg, stage):
    class OwnError(Exception):
        pass

    def fail():
        raise OwnError("text", 3)

    gc.disable()
    try:
        try:
            with ps.Run([], agg), ps.span("all", agg):
                stage(stage(fail, "inner"), "outer")()
        except OwnError as error:
            state = error.args, vars(error), error.__cause__, error.__context__
            reference = weakref.ref(error)
        assert state == (("text", 3), {}, None, None)
        assert reference() is None
    finally:
        gc.enable()


def test_clearing_a_traceback_still_frees_its_variables(stage):
    array = np.zeros(3)
    reference = weakref.ref(array)
    held = [array]
    del array

    def fail(arrays):
        array = arrays.pop()
        raise MemoryError(array.size)

    with pytest.raises(MemoryError) as caught:
        stage(fail, "s")(held)
    traceback.clear_frames(caught.tb)
    assert reference() is None


def test_one_exception_object_counts_each_time_that_it_is_raised(stage, counts):
    error = ValueError()

    def fail():
        raise error

    outer = stage(stage(fail, "inner"), "outer")
    for _ in range(30):
        attempt(outer)
    assert counts() == {("error", "inner"): 30}


def test_a_stage_that_always_raises_keeps_a_count_and_a_few_examples(agg, stage, problems):
    fail, sizes = stage(lambda: 1 / 0, "s"), []
    for _ in range(2):
        for _ in range(200):
            attempt(fail)
        sizes.append(len(agg.snapshot().to_json()))
    (one,) = problems()
    assert (one.index, one.count) == (0, 400)
    assert one.message.count("element") == 4
    assert "element 399" in one.message
    assert sizes[1] < sizes[0] + 100


def test_windows_mergers_and_saved_snapshots_keep_problems(agg, stage):
    fail = stage(fail_at_seven, "s")
    attempt(fail, 7)
    early = agg.snapshot()
    for x in (1, 7, 7):
        attempt(fail, x)
    late = agg.snapshot()
    (recent,), (both,) = ps.report(late - early).problems, ps.report(late + early).problems
    assert (recent.index, recent.count, both.index, both.count) == (2, 2, 0, 4)
    assert ps.report(agg.snapshot() - late).problems == ()
    assert ps.report(ps.Snapshot.from_json(late.to_json())).problems == ps.report(late).problems


def test_a_crash_comes_first_and_gives_no_verdict_from_a_few_elements(agg, watch, stage, clock):
    tolerated, fatal = stage(lambda: 1 / 0, "tolerated"), stage(fail_at_seven, "fatal")
    with pytest.raises(OSError, match="secret"), ps.Run([], agg):
        attempt(tolerated)
        list(watch(map(fatal, clock.paced(0.1, range(10)))))
    report = ps.report(aggregator=agg)
    assert [one.tag for one in report.problems] == ["fatal", "tolerated"]
    assert str(report).startswith('ERROR: "fatal" raised OSError at element 7 (main), which crash')
    assert (report.verdict, report.bottleneck) == ("unknown", None)


def test_a_crash_is_not_blamed_on_an_error_that_was_tolerated(agg, stage, problems):
    with pytest.raises(ps.NonFiniteError), ps.Run([], agg):
        attempt(stage(fail_at_seven, "tolerated"), 7)
        stage(float, "scan", on_nonfinite="raise")("nan")
    crash, tolerated, nan = problems()
    assert crash.message.startswith("The run crashed with NonFiniteError at test_errors.py:")
    assert "crash" not in tolerated.message
    assert nan.kind == "nonfinite"


def test_a_crash_inside_a_span_is_one_problem(agg, problems):
    with pytest.raises(OSError, match="secret"), ps.Run([], agg), ps.span("step", agg):
        fail_at_seven(7)
    assert [(one.tag, "crashed" in one.message) for one in problems()] == [("step", True)]


def test_of_several_ranks_the_first_to_crash_is_named(clock):
    ranks = []
    for rank, error in enumerate([KeyError, ConnectionError]):
        agg = ps.InMemoryAggregator()
        with contextlib.suppress(error), ps.Run([], agg):
            raise error
        ranks.append(agg.snapshot().on_host("node", rank))
        clock.sleep(1)
    assert "KeyError" in ps.report(ranks[1] + ranks[0]).problems[0].message


class Listed:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return np.nan if index == 3 else fail_at_seven(index)


NAMES = [f"cats/{n}.jpg" for n in range(10)]
REVERSED = list(range(10))[::-1]


@pytest.mark.parametrize(
    ("attributes", "key"),
    [
        ({"samples": [(name, 0) for name in NAMES], "class_to_idx": {"cats": 0}}, "cats/7.jpg"),
        ({"data": list(map(pathlib.PurePosixPath, NAMES)), "ids": list(range(10))}, "cats/7.jpg"),
        ({"data": np.array(NAMES), "labels": np.arange(10) % 3}, "cats/7.jpg"),
        ({"audio_files": [f"my song {n}.opus" for n in range(10)]}, "my song 7.opus"),
        ({"texts": [f"open {n}.pdf" for n in range(10)]}, None),
        ({"texts": ["a.txt", *["my secret.txt"] * 9]}, None),
        ({"profiles": ["I like cats.Meow"] * 10}, None),
        ({"pathology": ["Benign.Confirmed"] * 10}, None),
        ({"files": NAMES[:9]}, None),
        ({"files": NAMES, "indices": REVERSED}, None),
        ({"files": NAMES, "shuffled": np.array(REVERSED)}, None),
        ({"files": NAMES, "order": dict(enumerate(REVERSED))}, None),
    ],
)
def test_a_key_is_the_listed_file_and_never_a_text_or_another_file(
    watch, problems, attributes, key
):
    dataset = watch(Listed(**attributes), on_nonfinite="count")
    for index in range(10):
        attempt(dataset.__getitem__, index)
    error, nan = problems()
    assert (error.index, error.key) == (7, key)
    assert (nan.index, nan.key) == (3, key and key.replace("7", "3"))


def test_a_functions_argument_is_a_key_if_it_is_a_path(tmp_path, stage, problems):
    (real := tmp_path / "my cat.jpg").touch()
    for number, argument in enumerate(["a/b.png", str(real), "see my cat.jpg", "example.com"]):
        attempt(stage(lambda _: 1 / 0, str(number)), argument)
    assert [one.key for one in problems()] == ["a/b.png", str(real), None, None]


def test_a_stream_that_fails_between_samples_does_not_name_the_one_before(watch, problems):
    def decoded():
        for number in map(fail_at_seven, range(10)):
            sample = {"__key__": f"sample{number}"}
            yield sample

    attempt(list, watch(decoded()))
    assert [(one.index, one.key) for one in problems()] == [(7, None)]
