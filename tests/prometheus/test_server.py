import contextlib
import errno
import gzip
import os
import socket
import threading
import urllib.error
import urllib.request

import pytest

import pipestats as ps
from pipestats.exporters import server as module
from tests.prometheus.helpers import Series, free_ports, get, produce, scrape


def test_it_binds_loopback_only(server):
    assert server._listener.socket.getsockname() == ("127.0.0.1", server.port)


def test_close_frees_the_port_and_may_be_repeated(server):
    get(server.port)
    server.close()
    server.close()
    socket.create_server(("127.0.0.1", server.port)).close()


def test_other_paths_are_not_found(server):
    with pytest.raises(urllib.error.HTTPError, match="404") as caught:
        get(server.port, "/favicon.ico")
    caught.value.close()


def test_it_compresses_when_asked(agg, server):
    produce(agg, 3)
    url = f"http://127.0.0.1:{server.port}/metrics"
    request = urllib.request.Request(url, headers={"Accept-Encoding": "deflate, gzip"})
    with urllib.request.urlopen(request) as response:
        assert Series(gzip.decompress(response.read()).decode())("rows_total", tag="read") == 3


def test_a_second_call_takes_the_port_over(agg, server):
    produce(agg, 3)
    with ps.serve(server.port, aggregator=agg, labels={"cell": "2"}) as second:
        server.close()
        assert scrape(second.port)("elements_total", tag="read", cell="2") == 3


def test_a_busy_port_says_what_to_do(agg):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(OSError, match=f"port {port}.*port=0 takes any free one") as caught:
            ps.serve(port, aggregator=agg)
    assert caught.value.errno == errno.EADDRINUSE


def test_local_ranks_take_the_following_ports(agg, monkeypatch):
    (port,) = free_ports(1)
    monkeypatch.setenv("LOCAL_RANK", "3")
    with ps.serve(port - 3, aggregator=agg) as server, ps.serve(0, aggregator=agg) as any_port:
        assert server.port == port
        assert scrape(port)("running") == 1
        assert any_port.port != 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"port": "80"}, TypeError, "port must be an integer"),
        ({"port": -1}, ValueError, "port must be an integer of at least 0"),
        ({"port": 70_000}, ValueError, "port.* 0 to 65535"),
        ({"addr": ""}, ValueError, "addr must be a non-empty string"),
        ({"addr": "a..b"}, ValueError, "addr must be an address"),
        ({"aggregator": 3}, TypeError, "aggregator must be"),
        ({"labels": ["a"]}, TypeError, "labels must be a dict"),
        ({"labels": {"a-b": "c"}}, ValueError, "labels must have names of"),
        ({"labels": {"__a": "c"}}, ValueError, "labels must have names of"),
        ({"labels": {"tag": "c"}}, ValueError, 'labels can\'t have the name "tag"'),
        ({"labels": {"le": "c"}}, ValueError, 'labels can\'t have the name "le"'),
        ({"labels": {"a": None}}, TypeError, r'labels\["a"\] must be a non-empty string'),
        ({"labels": {"a": "\ud800"}}, ValueError, "lone surrogate"),
    ],
)
def test_bad_arguments(agg, arguments, error, message):
    with pytest.raises(error, match=message):
        ps.serve(**{"port": 0, "aggregator": agg, **arguments})


def test_hung_scrapers_hold_up_nothing(agg, server, capfd):
    with contextlib.ExitStack() as stack:
        for request in (b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n"):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            client.sendall(request)
        produce(agg, 5000)
        assert scrape(server.port)("elements_total", tag="read") == 5000
        server.close()
        ps.serve(server.port, aggregator=agg).close()
    assert capfd.readouterr().err == ""


def test_a_silent_scraper_is_dropped(server, monkeypatch):
    monkeypatch.setattr(module._Handler, "timeout", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as client:
        assert client.recv(1) == b""


def test_a_scrape_that_is_under_way_holds_no_lock_of_the_pipeline():
    entered, release = threading.Event(), threading.Event()

    class Slow(ps.InMemoryAggregator):
        def snapshot(self):
            entered.set()
            release.wait(60)
            return super().snapshot()

    agg, found = Slow(), []
    with ps.serve(0, aggregator=agg) as server:
        thread = threading.Thread(target=lambda: found.append(scrape(server.port)))
        thread.start()
        assert entered.wait(60)
        produce(agg, 5000)
    release.set()
    thread.join()
    assert found[0]("elements_total", tag="read") == 5000


def test_an_aggregator_that_fails_is_a_500_and_one_warning():
    class Broken(ps.Accumulator):
        def snapshot(self):
            raise RuntimeError("no")

    with ps.serve(0, aggregator=Broken()) as server, pytest.warns(ps.PipestatsWarning) as warnings:
        for _ in range(2):
            with pytest.raises(urllib.error.HTTPError, match="500") as caught:
                get(server.port)
            caught.value.close()
    assert len(warnings) == 1


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs fork and /proc")
def test_a_forked_child_neither_keeps_the_port_nor_closes_the_parents(script):
    script("""
        import multiprocessing, os, socket, urllib.request
        import pipestats as ps

        server = ps.serve(0)
        listening = os.readlink(f"/proc/self/fd/{server._listener.fileno()}")
        ours, theirs = multiprocessing.Pipe()

        def child():
            paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
            theirs.send([os.readlink(path) for path in paths if os.path.lexists(path)])
            server.close()
            theirs.send("closed")
            theirs.recv()

        multiprocessing.get_context("fork").Process(target=child, daemon=True).start()
        assert listening not in ours.recv()
        assert ours.recv() == "closed"
        assert urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics").status == 200
        server.close()
        socket.create_server(("127.0.0.1", server.port))
    """)


def test_spawned_workers_that_import_the_main_module_leave_its_exports_alone(script, tmp_path):
    (port,) = free_ports(1)
    source = """
        import multiprocessing, sys, threading, urllib.request
        import pipestats as ps

        server = ps.serve(int(sys.argv[1]))
        ps.write_textfile("job.prom")

        @ps.stage("work")
        def work():
            assert threading.active_count() == 1

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
            print(urllib.request.urlopen(f"http://127.0.0.1:{server.port}/").read().decode())
    """
    assert Series(script(source, str(port)).stdout)("elements_total", tag="work") == 1
    assert Series((tmp_path / "job.prom").read_text())("elements_total", tag="work") == 1


def test_the_off_switch(script, tmp_path):
    source = """
        import sys, threading, urllib.request
        import pipestats as ps

        agg = ps.PrometheusAggregator()
        with ps.push(f"127.0.0.1:{sys.argv[1]}", "job"), ps.write_textfile("job.prom"):
            assert threading.active_count() == 1
            assert list(ps.watch([1], "read", aggregator=agg)) == [1]
        with ps.serve(0, aggregator=agg) as server:
            print(urllib.request.urlopen(f"http://127.0.0.1:{server.port}/").read().decode())
    """
    done = script(source, str(*free_ports(1)), env={"PIPESTATS_DISABLE": "1"})
    assert done.stderr == ""
    assert Series(done.stdout).by("elements_total", "tag") == {}
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["program.py", "tmp"]
