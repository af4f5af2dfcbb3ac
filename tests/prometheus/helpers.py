import contextlib
import itertools
import socket
import subprocess
import threading
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import pipestats as ps
from tests.conftest import eventually, tool

ROOT = Path(__file__).parents[2]
NAMES = ['say "hi"', "two\nlines", "back\\slash\\n", "héllo😀", '"} 1\nforged{a="', "a\tb,c=d"]


class Series(dict):
    """Parsed metrics. Parsing checks what promtool lets pass: duplicates and broken histograms."""

    def __init__(self, text):
        buckets = {}
        for family in text_string_to_metric_families(text):
            for name, labels, value, *_ in family.samples:
                key = name.removeprefix("pipestats_"), frozenset(labels.items())
                assert key not in self, f"{key} comes twice"
                self[key] = value
                if "le" in labels:
                    rest = key[0], key[1] - {("le", labels["le"])}
                    buckets.setdefault(rest, []).append((float(labels["le"]), value))
        for (name, labels), found in buckets.items():
            assert all(a[0] < b[0] and a[1] <= b[1] for a, b in itertools.pairwise(found))
            assert found[-1] == (float("inf"), self[name.replace("_bucket", "_count"), labels])

    def __call__(self, metric, **labels):
        """The value of the series with exactly these labels, or None."""
        return self.get((metric, frozenset(labels.items())))

    def by(self, metric, label):
        return {dict(labels)[label]: v for (name, labels), v in self.items() if name == metric}


def get(port, path="/metrics"):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return response.read().decode()


def scrape(port):
    return Series(get(port))


def _unclaimed_ports():
    """Ports below those that the system gives out, so none is taken before a test binds it.

    A UDP socket of the same number keeps the processes that run other tests off each one.
    """
    with contextlib.ExitStack() as claims:
        for port in range(20_000, 32_768):
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                claim = attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                claim.bind(("127.0.0.1", port))
                socket.create_server(("127.0.0.1", port)).close()
                claims.push(attempt.pop_all())
                yield port


_ports = _unclaimed_ports()


def free_ports(count):
    return list(itertools.islice(_ports, count))


def promtool(*arguments, text=None):
    done = subprocess.run(
        [tool("promtool"), *arguments], input=text, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextlib.contextmanager
def daemon(name, port, *arguments):
    """Runs Prometheus, the Pushgateway or node_exporter on loopback."""
    command = [tool(name), f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    process = subprocess.Popen([*command, *arguments])

    def ready():
        assert process.poll() is None, f"{name} has ended"
        with contextlib.suppress(OSError):
            return get(port, "/-/ready")

    try:
        eventually(ready, 60)
        yield
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def blocked(aggregator, tag):
    """A call into the stage `tag` is in flight on another thread."""
    entered, release = threading.Event(), threading.Event()
    stage = ps.stage(lambda: entered.set() or release.wait(), tag, aggregator=aggregator)
    thread = threading.Thread(target=stage, daemon=True)
    thread.start()
    try:
        assert entered.wait(60)
        yield
    finally:
        release.set()
        thread.join()


def produce(aggregator, count, tag="read"):
    """In a worker, too."""
    for _ in ps.watch([b"abc"] * count, tag, aggregator=aggregator):
        pass


def take_three(aggregator):
    """From the queue "ahead", of depth 4, in which the consumer finds 0, 2 and 1 elements."""
    ended = threading.Event()

    def source():
        yield from range(3)
        ended.set()

    ahead = ps.prefetch(source(), "ahead", depth=4, aggregator=aggregator)
    next(ahead)
    assert ended.wait(60)
    assert list(ahead) == [1, 2]


def stay(aggregator, connection):
    """A worker that counts as live until it is told to end."""
    ps.watch([], "read", aggregator=aggregator)
    connection.send("here")
    connection.recv()
