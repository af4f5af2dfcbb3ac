import threading

import pytest

import pipestats as ps


def test_the_wrappers_return_their_argument(monkeypatch, agg):
    monkeypatch.setenv("PIPESTATS_DISABLE", "1")
    source, method = [1], staticmethod(abs)
    assert ps.watch(source, "s", aggregator=agg) is source
    assert ps.latency_stats("s", agg)(source) is ps.bytes_produced_stats("s", agg)(source) is source
    assert ps.stage(abs, "s", aggregator=agg) is ps.stage("s", aggregator=agg)(abs) is abs
    assert ps.stage(method, "s", aggregator=agg) is method
    assert not agg.snapshot()


def test_prefetch_keeps_its_thread(monkeypatch, agg):
    monkeypatch.setenv("PIPESTATS_DISABLE", "1")
    source = (threading.current_thread() for _ in range(1))
    (thread,) = ps.prefetch(source, "s", aggregator=agg)
    assert thread is not threading.current_thread()
    assert not agg.snapshot()


@pytest.mark.parametrize("value", ["", "0", "false"])
def test_values_that_leave_it_on(value, monkeypatch, agg):
    monkeypatch.setenv("PIPESTATS_DISABLE", value)
    list(ps.watch([1], "s", aggregator=agg))
    assert agg.snapshot()["s"].elements == 1


def test_no_file_is_made(script):
    done = script(
        """
        import os, tempfile
        import pipestats as ps

        double = ps.stage("double")(lambda x: 2 * x)
        print(list(ps.prefetch(map(double, ps.watch([1, 2], "read")), "ahead")))
        print(os.listdir(tempfile.gettempdir()))
        """,
        env={"PIPESTATS_DISABLE": "1"},
    )
    assert done.stdout.splitlines() == ["[2, 4]", "[]"]
