"""The slowest elements: their names on each path, and one outlier against a straggler."""

import threading

import pytest

import pipestats as ps


def paced(clock, count, usual, slow):
    for number in range(count):
        clock.sleep(slow.get(number, usual))
        yield number


def named(stage):
    return [(one.index, one.key, round(one.seconds, 6)) for one in stage.slowest]


@pytest.mark.parametrize("usual", [1e-6, 1e-3])
@pytest.mark.parametrize("count", [100, 9000])
def test_the_slowest_come_first_with_their_place_in_the_pass(watch, stats, clock, usual, count):
    list(watch(paced(clock, 50, usual, {})))
    list(watch(paced(clock, count, usual, {37: 0.02, count - 9: 0.05})))
    assert named(stats())[:2] == [(count - 9, None, 0.05), (37, None, 0.02)]
    assert [one.worker for one in stats().slowest] == ["main"] * 5


def test_a_place_that_errors_have_shifted_is_not_given(agg, stats, clock):
    @ps.stage("s", aggregator=agg)
    def parse(number):
        clock.sleep(0.001 if number == 90 else 1e-6)
        return 1 / (number - 50)

    for number in range(100):
        try:
            parse(number)
        except ZeroDivisionError:
            continue
    assert named(stats())[0] in [(90, None, 0.001), (None, None, 0.001)]


def test_a_sample_has_its_index_and_file_also_in_the_functions_inside(agg, watch, stats, clock):
    decode = ps.stage(lambda n: clock.sleep(0.5 if n == 7 else 1e-6), "decode", aggregator=agg)

    class Photos:
        def __init__(self):
            self.files = [f"{n}.png" for n in range(600)]

        def __len__(self):
            return 600

        def __getitem__(self, index):
            return decode(index)

    photos = watch(Photos())
    for index in range(600):
        photos[(index * 7 + 300) % 600]
    assert named(stats())[0] == named(stats("decode"))[0] == (7, "7.png", 0.5)


def test_a_key_comes_from_the_key_function(agg, watch, stats, clock):
    list(watch(paced(clock, 100, 1e-6, {80: 0.1}), key=lambda n: f"clip {n}"))
    assert named(stats())[0] == (80, "clip 80", 0.1)
    before = agg.snapshot()
    assert ps.Snapshot.from_json(before.to_json())["s"].slowest == stats().slowest
    assert before.on_host("a", 3)["s"].slowest[0].worker == "rank 3/main"
    list(watch(paced(clock, 100, 1e-6, {20: 0.01})))
    assert named((agg.snapshot() - before)["s"]) == [(20, None, 0.01)]


@pytest.mark.parametrize("is_outlier", [True, False])
def test_one_outlier_is_an_element_and_no_straggler(agg, clock, is_outlier):
    decode = ps.stage(clock.sleep, "decode", aggregator=agg)
    slow = [0.001] * 20 + [2.0] + [0.001] * 19 if is_outlier else [0.05] * 40
    shards = {"a": [0.001] * 40, "b": slow}

    def batches():
        yield 0
        for name, shard in shards.items():
            worker = threading.Thread(target=lambda s=shard: [*map(decode, s)], name=name)
            worker.start()
            worker.join()
            yield from range(5)

    list(ps.watch(batches(), "train", aggregator=agg))
    report = ps.report(agg)
    assert (report.bottleneck, report.straggler) == ("decode", None if is_outlier else "b")
    assert ("2.00 s for element 20 (b)" in " ".join(report.advice)) == is_outlier


def test_a_key_is_asked_for_only_where_an_element_is_among_the_slowest_so_far(watch, clock):
    keyed, slow = [], dict.fromkeys(range(10, 15), 0.01) | {50: 0.005, 700: 0.02}
    list(watch(paced(clock, 900, 0.0009, slow), key=keyed.append))
    assert keyed == [10, 11, 12, 13, 14, 700]


def test_an_outlier_in_the_loops_body_is_named(agg, watch, clock):
    save = ps.stage(lambda n: clock.sleep(0.8 if n == 40 else 0.002), "save", aggregator=agg)
    for number in watch(paced(clock, 100, 0.0005, {})):
        save(number)
    assert '"save" took 800 ms for element 40' in " ".join(ps.report(agg).advice)
