"""How a batch job ended, and `root=`."""

import contextlib
import threading

import pytest

import pipestats as ps
from tests.prometheus.helpers import Series, blocked, daemon, free_ports, get, scrape

SUCCESS = "last_success_timestamp_seconds"


def outcome(series):
    return {name for name, value in series.by("outcome", "outcome").items() if value}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (None, "succeeded"),
        (SystemExit(0), "succeeded"),
        (SystemExit(3), "failed"),
        (KeyError(), "failed"),
        (KeyboardInterrupt(), "failed"),
    ],
)
def test_the_outcome_of_a_block(agg, tmp_path, error, expected):
    path = tmp_path / "job.prom"
    with contextlib.suppress(BaseException), ps.write_textfile(path, aggregator=agg):
        if error:
            raise error
    series = Series(path.read_text())
    assert (outcome(series), series("running")) == ({expected}, 0)
    assert (series(SUCCESS) is None) == (expected == "failed")


def test_a_crash_keeps_the_last_success_of_an_earlier_run(script, tmp_path):
    def run(ending):
        script(f"import pipestats as ps; ps.write_textfile('job.prom'); {ending}", check=False)
        return Series((tmp_path / "job.prom").read_text())

    good, bad = run("pass"), run("1 / 0")
    assert (outcome(good), outcome(bad)) == ({"succeeded"}, {"failed"})
    assert bad(SUCCESS) == good(SUCCESS) < bad("sent_timestamp_seconds")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("sys.exit(1)", "unknown"),
        ("atexit.register(sending.close); raise SystemExit('no input')", "unknown"),
        ("with contextlib.suppress(SystemExit): sys.exit(1)", "succeeded"),
    ],
)
def test_an_exit_whose_status_is_hidden_is_no_success(script, tmp_path, ending, expected):
    start = (
        "import atexit, contextlib, sys, pipestats; sending = pipestats.write_textfile('a.prom')"
    )
    done = script(f"{start}\n{ending}", check=False)
    series = Series((tmp_path / "a.prom").read_text())
    assert (outcome(series), series("running")) == ({expected}, 0)
    assert (series(SUCCESS) is None) == bool(done.returncode) == (expected == "unknown")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("signal.raise_signal(signal.SIGTERM)", "unknown"), ("shut_down()", "succeeded")],
)
def test_a_close_in_a_signal_handler_is_no_success(script, tmp_path, ending, expected):
    script(f"""
        import signal
        import pipestats as ps

        def shut_down(*_):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sending.close()

        sending = ps.write_textfile("job.prom")
        signal.signal(signal.SIGTERM, shut_down)
        {ending}
    """)
    series = Series((tmp_path / "job.prom").read_text())
    assert (outcome(series), series(SUCCESS) is None) == ({expected}, expected == "unknown")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("signal.raise_signal(signal.SIGTERM)", "unknown"), ("loop.call_soon(stop)", "succeeded")],
)
def test_nor_is_one_in_an_event_loops_signal_handler(script, tmp_path, ending, expected):
    script(f"""
        import asyncio, signal
        import pipestats as ps

        def stop():
            sending.close()
            loop.stop()

        sending, loop = ps.write_textfile("job.prom"), asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGTERM, stop)
        {ending}
        loop.run_forever()
    """)
    assert outcome(Series((tmp_path / "job.prom").read_text())) == {expected}


@pytest.mark.parametrize(("divisor", "expected"), [(1, "succeeded"), (0, "failed")])
def test_an_exception_from_before_the_job_is_not_its_own(agg, tmp_path, divisor, expected):
    try:
        raise ImportError
    except ImportError:
        sending = ps.write_textfile(tmp_path / "job.prom", aggregator=agg)
        with contextlib.suppress(ZeroDivisionError), contextlib.closing(sending):
            divmod(1, divisor)
    assert outcome(Series((tmp_path / "job.prom").read_text())) == {expected}


def test_a_later_exception_at_the_same_address_is_the_jobs_own(script, tmp_path):
    script("""
        import pipestats as ps

        try:
            raise KeyError
        except KeyError as error:
            sending, address = ps.write_textfile("job.prom"), id(error)
        errors = [KeyError() for _ in range(10_000)]
        try:
            raise min(errors, key=lambda error: abs(id(error) - address))
        except KeyError:
            sending.close()
    """)
    assert outcome(Series((tmp_path / "job.prom").read_text())) == {"failed"}


def test_a_worker_that_crashes_has_failed(script, tmp_path):
    script("""
        import inspect, multiprocessing
        import pipestats as ps

        def job():
            sending = ps.write_textfile("job.prom")
            # Newer Pythons run a worker's exit hooks only once its exception is gone.
            if "_exit_function" in inspect.getsource(multiprocessing.Process._bootstrap):
                1 / 0
            with sending:
                1 / 0

        multiprocessing.get_context("fork").Process(target=job).start()
    """, check=False)  # fmt: skip
    assert outcome(Series((tmp_path / "job.prom").read_text())) == {"failed"}


def test_the_gateway_keeps_it_too(agg):
    (port,) = free_ports(1)
    with daemon("prometheus-pushgateway", port, "--persistence.file="):
        assert ps.push(f"127.0.0.1:{port}", "nightly", aggregator=agg).close()
        before = Series(get(port)).by(SUCCESS, "job")
        with pytest.raises(KeyError), ps.push(f"127.0.0.1:{port}", "nightly", aggregator=agg):
            raise KeyError
        after = Series(get(port))
    assert outcome(after) == {"failed"} and after.by(SUCCESS, "job") == before != {}


def test_the_verdict_is_about_the_given_root(agg, clock, tmp_path):
    with ps.serve(0, aggregator=agg, root="read") as server:
        assert scrape(server.port)("verdict", verdict="unknown") == 1
        source = ps.watch(clock.paced(0.01, range(30)), "read", aggregator=agg)
        thread = threading.Thread(target=list, args=(source,))
        thread.start(), thread.join()
        assert scrape(server.port)("bottleneck", tag="read") == 1
    ps.write_textfile(tmp_path / "a.prom", aggregator=agg, root="read").close()
    assert Series((tmp_path / "a.prom").read_text())("verdict", verdict="input-bound") == 1


def test_no_stage_is_the_bottleneck_during_a_stall(agg, clock):
    list(ps.watch(clock.paced(0.01, range(30)), "read", aggregator=agg))
    with ps.serve(0, aggregator=agg) as server, blocked(agg, "save"):
        clock.sleep(90)
        metrics = scrape(server.port)
    assert metrics("verdict", verdict="stalled") == 1
    assert set(metrics.by("bottleneck", "tag").values()) == {0}
