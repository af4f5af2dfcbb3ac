"""Scans on an accelerator, for which CPU tensors stand in: only their own thread touches them."""

import gc
import math
import os
import threading
import weakref

import pytest

import pipestats as ps

torch = pytest.importorskip("torch")
rules = pytest.importorskip("pipestats.measure.libraries.torch")


@pytest.fixture
def touches(monkeypatch):
    """The threads that ask about, wait for or free a scan, on a device that is never ready."""
    threads = []

    def touch():
        threads.append(threading.get_ident())

    def marker(x):
        def wait():
            touch()

        weakref.finalize(wait, touch)
        return touch, wait, lambda: None

    monkeypatch.setattr(rules, "_on_host", lambda x: False)
    monkeypatch.setattr(rules, "_marker", marker)
    gc.disable()  # The collector frees a scan on any thread, so none may be left to it.
    yield threads
    gc.enable()


@pytest.fixture
def scan_nan(agg):
    return ps.stage(lambda: [torch.tensor([math.nan])], "s", aggregator=agg, on_nonfinite="count")


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
    return thread.ident


def test_a_reader_on_another_thread_leaves_a_scan_alone(agg, stats, touches, scan_nan):
    scan_nan()
    in_thread(agg.snapshot)
    assert not touches
    assert stats().nan == 1
    assert touches == [threading.get_ident()] * 2


def test_no_scan_is_touched_while_a_graph_is_captured(agg, watch, stats, touches, scan_nan):
    scan_nan()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        list(watch(range(3), "layers"))
        agg.snapshot()
    assert not touches and stats().nan == 1


def test_a_thread_reads_its_own_scans_as_it_ends(stats, touches, scan_nan):
    scan_nan()
    thread = in_thread(lambda: [scan_nan() for _ in range(40)])
    assert set(touches) == {thread}
    assert stats().nan == 41


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_frees_none_of_its_parents_scans(script):
    done = script("""
        import os, sys, threading
        import pipestats as ps
        from pipestats import measure

        class Result:
            def __init__(self):
                self.pid = os.getpid()

            def __call__(self):
                return measure.NonFinite(nan=1)

            def __del__(self, getpid=os.getpid, abort=os.abort):
                if getpid() != self.pid:
                    abort()

        measure.scan_later = lambda x: measure.PendingScan(bool, Result())
        scan = ps.stage(float, "s", on_nonfinite="count")
        began, forked = threading.Event(), threading.Event()
        thread = threading.Thread(target=lambda: (scan(), began.set(), forked.wait()))
        thread.start()
        began.wait()
        scan()
        if not os.fork():
            scan()
            ps.snapshot()
            sys.exit()
        status = os.wait()[1]
        forked.set()
        thread.join()
        print(status, ps.snapshot()["s"].nan)
    """)
    assert done.stdout.split() == ["0", "3"]
