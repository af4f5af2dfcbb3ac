import os
import socket
import threading

import pytest
from prometheus_client.exposition import default_handler

import pipestats as ps
from tests.conftest import eventually
from tests.prometheus.helpers import NAMES, Series, daemon, free_ports, produce, promtool, scrape

HOST = socket.gethostname()


def pushgateway(port):
    # Debian's build would otherwise keep its groups in a system directory.
    return daemon("prometheus-pushgateway", port, "--persistence.file=")


@pytest.fixture(scope="module")
def port():
    (port,) = free_ports(1)
    with pushgateway(port):
        yield port


def pushed(port, job, metric="elements_total", **labels):
    """The values of the job's series that have these labels."""
    wanted = {"job": job, **labels}.items()
    return [v for (name, have), v in scrape(port).items() if name == metric and wanted <= have]


def test_periodic_and_final_pushes_hold_totals(agg, port):
    with ps.push(f"127.0.0.1:{port}", "totals", every_seconds=0.01, aggregator=agg) as pusher:
        for total in (5, 10):
            produce(agg, 5)
            eventually(lambda total=total: pushed(port, "totals", instance=HOST) == [total])
        assert pushed(port, "totals", "running") == [1]
        produce(agg, 5)
    assert pusher.close() is True
    assert pushed(port, "totals", "element_size_bytes_sum") == [45]
    assert pushed(port, "totals", "running") == [0]


def test_any_text_names_a_group(agg, port):
    produce(agg, 2, NAMES[4])
    job, labels = "a b/c+d", {"pipeline": NAMES[3] + NAMES[0], "instance": "x/y"}
    assert ps.push(f"http://127.0.0.1:{port}/", job, aggregator=agg, labels=labels).close()
    assert pushed(port, job, tag=NAMES[4], **labels) == [2]


def test_ranks_and_pipelines_do_not_overwrite_each_other(port, monkeypatch):
    for count, (rank, pipeline) in enumerate([("0", "a"), ("1", "a"), ("1", "b")], 1):
        monkeypatch.setenv("RANK", rank)
        produce(agg := ps.InMemoryAggregator(), count)
        ps.push(f"127.0.0.1:{port}", "ranks", aggregator=agg, labels={"pipeline": pipeline}).close()
    assert sorted(pushed(port, "ranks")) == [1, 2, 3]
    assert pushed(port, "ranks", rank="1", pipeline="a") == [2]


def test_a_second_call_takes_the_group_over(agg, port):
    old = ps.InMemoryAggregator()
    first = ps.push(f"127.0.0.1:{port}", "cell", every_seconds=0.01, aggregator=old)
    produce(agg, 4)
    ps.push(f"127.0.0.1:{port}", "cell", aggregator=agg).close()
    first.close()
    assert pushed(port, "cell") == [4]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_crashing_job_pushes_at_exit_with_its_workers_counts(script, port):
    source = """
        import multiprocessing, sys, threading
        import pipestats as ps

        pusher = ps.push(f"127.0.0.1:{sys.argv[1]}", "exit", every_seconds=1000)

        def work():
            assert pusher.close() is False  # it is the parent's
            list(ps.watch(range(20), "read"))

        multiprocessing.get_context("fork").Process(target=work).start()
        list(ps.watch(range(3), "read"))
        raise KeyError("the job's own")
    """
    done = script(source, str(port), check=False)
    assert done.returncode == 1 and "pipestats can't" not in done.stderr
    assert (pushed(port, "exit"), pushed(port, "exit", "running")) == ([23], [0])


def test_a_gateway_that_is_down_costs_one_warning_and_no_totals(agg):
    (port,), tries = free_ports(1), []

    def handler(**request):
        tries.append(threading.current_thread())
        return default_handler(**request)

    gateway = f"127.0.0.1:{port}"
    with (
        pytest.warns(ps.PipestatsWarning, match=f"can't push to http://{gateway}") as said,
        ps.push(gateway, "late", every_seconds=0.01, aggregator=agg, handler=handler) as pusher,
    ):
        produce(agg, 6)
        eventually(lambda: len(tries) > 3)
        with pushgateway(port):
            assert pusher.close() is True
            assert pushed(port, "late") == [6]
    assert len(said) == 1
    assert threading.current_thread() not in tries


def test_a_gateway_that_trickles_cannot_hold_the_job(agg):
    release = threading.Event()

    def trickle(listener):
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nX: ")
            while not release.wait(0.01):
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, args=(listener,), daemon=True).start()
        gateway = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.warns(ps.PipestatsWarning, match="can't push") as said:
            pusher = ps.push(gateway, "slow", timeout_seconds=0.3, aggregator=agg)
            produce(agg, 3)
            assert pusher.close() is False
        release.set()
    assert len(said) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gateway": 9091}, TypeError, "gateway must be a non-empty string"),
        ({"gateway": "ftp://127.0.0.1"}, ValueError, 'gateway must be "host:port"'),
        ({"gateway": "127.0.0.1:port"}, ValueError, 'gateway must be "host:port"'),
        ({"gateway": "http://me:secret@127.0.0.1"}, ValueError, "^(?!.*secret).*pass handler="),
        ({"job": ""}, ValueError, "job must be a non-empty string"),
        ({"every_seconds": 0}, ValueError, "every_seconds must be a finite number above 0"),
        ({"timeout_seconds": None}, TypeError, "timeout_seconds must be a finite number"),
        ({"labels": {"job": "a"}}, ValueError, "the job argument sets it"),
        ({"handler": "basic"}, TypeError, "handler must be a callable"),
    ],
)
def test_bad_push_arguments(agg, arguments, error, message):
    gateway = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(error, match=message):
        ps.push(**{"gateway": gateway, "job": "job", "aggregator": agg, **arguments})


def test_a_textfile_is_replaced_whole(agg, tmp_path):
    path = tmp_path / "job.prom"
    with ps.write_textfile(path, every_seconds=0.001, aggregator=agg):
        eventually(path.exists)
        with path.open() as held:
            produce(agg, 5)
            eventually(lambda: Series(path.read_text())("elements_total", tag="read") == 5)
            early = Series(held.read())
        assert (early("running"), early("elements_total", tag="read")) == (1, None)
        produce(agg, 5)
    found = Series(path.read_text())
    assert (found("running"), found("elements_total", tag="read")) == (0, 10)
    assert list(tmp_path.iterdir()) == [path]
    assert promtool("check", "metrics", text=path.read_text()) == ""


def test_node_exporter_serves_the_textfiles_of_two_ranks(tmp_path, monkeypatch):
    for rank in (0, 1):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        agg = ps.InMemoryAggregator()
        for name in NAMES:
            produce(agg, 5 + rank, name)
        ps.write_textfile(tmp_path / "job.prom", aggregator=agg).close()
    (port,) = free_ports(1)
    only = "--collector.disable-defaults", "--collector.textfile"
    with daemon(
        "prometheus-node-exporter", port, *only, f"--collector.textfile.directory={tmp_path}"
    ):
        found = scrape(port)
    assert found("node_textfile_scrape_error") == 0
    for name in NAMES:
        assert [found("elements_total", tag=name, rank=rank) for rank in "01"] == [5, 6]
        assert found("element_size_bytes_sum", tag=name, rank="1") == 18


def test_node_exporter_may_read_a_textfile_as_the_umask_allows(agg, tmp_path):
    (tmp_path / "plain").write_text("")
    ps.write_textfile(tmp_path / "job.prom", aggregator=agg).close()
    assert (tmp_path / "job.prom").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_each_rank_has_its_own_textfile_and_series(agg, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert ps.write_textfile(tmp_path / "job.prom", aggregator=agg).close()
    assert Series((tmp_path / "job.3.prom").read_text())("running", rank="3") == 0


def test_a_textfile_that_cannot_be_written_costs_one_warning(agg, tmp_path):
    (tmp_path / "job.prom").mkdir()
    with pytest.warns(ps.PipestatsWarning, match=r"can't write .*job\.prom") as said:
        assert ps.write_textfile(tmp_path / "job.prom", aggregator=agg).close() is False
    assert len(said) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["job.prom"]


def test_bad_textfile_paths(tmp_path):
    with pytest.raises(TypeError, match="path must be a string or a Path"):
        ps.write_textfile(3)
    with pytest.raises(ValueError, match=r"path must end in \.prom"):
        ps.write_textfile(tmp_path / "job.txt")
    with pytest.raises(ValueError, match="path must be in a directory that exists"):
        ps.write_textfile(tmp_path / "missing" / "job.prom")
