"""Jobs with everything on: fields, lines, scans, monitors, sinks and workers that come and go.

Each asserts that every sink has the exact counts. benchmarks/soak.py runs them at full size.
"""

import contextlib
import multiprocessing
import queue
import tempfile
import threading
import urllib.request
from pathlib import Path

import numpy as np
from numpy.random import default_rng
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExporter, PeriodicExportingMetricReader

import pipestats as ps
from pipestats.integrations.opentelemetry import register
from pipestats.integrations.torch import instrument

ON = {"fields": True, "lines": True, "on_nonfinite": "count"}
EACH, NAN_EVERY = 250, 50  # messages for each consumer thread; how often one holds a NaN
BY_THE_CLOCK = {"slowdown", "backlog", "threads"}  # A busy machine may really cause these problems.
fork = multiprocessing.get_context("fork")


class Latest(MetricExporter):
    def export(self, metrics_data, **_):
        self.metrics = metrics_data.resource_metrics[0].scope_metrics[0].metrics

    shutdown = force_flush = lambda self, *_, **__: True


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


@contextlib.contextmanager
def sinks(agg, seconds, expected):
    """Four sinks, each read every `seconds`. All must end with the `expected` elements by tag."""
    sums, latest, done = dict.fromkeys(expected, 0), Latest(), threading.Event()
    provider = MeterProvider([PeriodicExportingMetricReader(latest, seconds * 1000)])
    register(provider, agg)

    def add(figures):
        for tag in sums:
            sums[tag] += figures.get(f"{tag}/elements", 0)

    def keep_scraping():
        while not done.wait(seconds):
            scrape(server.port)

    with tempfile.TemporaryDirectory() as folder, ps.serve(0, aggregator=agg) as server:
        path, scraper = Path(folder, "job.prom"), threading.Thread(target=keep_scraping)
        scraper.start()
        try:
            with ps.export(add, seconds, agg):  # noqa: SIM117
                with ps.write_textfile(path, every_seconds=seconds, aggregator=agg):
                    yield
        finally:
            done.set(), scraper.join(), provider.shutdown()
        texts = scrape(server.port), path.read_text()
    (elements,) = (one for one in latest.metrics if one.name == "pipestats_elements_total")
    observed = {point.attributes["tag"]: point.value for point in elements.data.data_points}
    for tag, count in expected.items():
        assert agg.snapshot()[tag].elements == sums[tag] == observed[tag] == count, tag
        series = f'pipestats_elements_total{{tag="{tag}"}} '
        assert [float(text.partition(series)[2].split()[0]) for text in texts] == [count] * 2, tag
    assert not any(stage.failures for stage in agg.snapshot().values())


def monitors(seconds, found):
    """All of them. What they would warn of goes into `found`."""
    when = {"every_n_steps": 10**9, "every_n_seconds": seconds}
    return [
        ps.NaNMonitor(action=found.append, **when),
        ps.DataMonitor(action=found.append, **when),
        ps.ThroughputMonitor(max_slowdown=2, action=lambda error: None, **when),
        ps.LogMonitor(**when),
        ps.TerminateOnNaN(),
        ps.Watchdog(60, found.append),
    ]


def kinds(agg):
    return {problem.kind for problem in ps.report(agg).problems} - BY_THE_CLOCK


def service(count, seconds=1.0):
    """Pairs of workers with two consumer threads each hand `count` messages to a monitored loop."""
    assert count and not count % (4 * EACH), f"the count must be a multiple of {4 * EACH}"
    agg, results, found = ps.InMemoryAggregator(), fork.Queue(), []

    @ps.stage("handle", aggregator=agg, by=lambda message: message["shard"], **ON)
    def handle(number):
        values = default_rng(number).random(64)
        values[0] = values[0] if (number + 1) % NAN_EVERY else np.nan
        return {"values": values, "shard": number % 7, "name": f"message {number}"}

    def consume(inbox):
        for number in ps.watch(iter(inbox.get, None), "recv", aggregator=agg, backlog=inbox.qsize):
            results.put(handle(number))

    def work(first):
        inbox = queue.Queue()
        for number in (*range(first, first + 2 * EACH), None, None):
            inbox.put(number)
        threads = [threading.Thread(target=consume, args=(inbox,)) for _ in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]

    def messages():
        for first in range(0, count, 4 * EACH):
            pair = [fork.Process(target=work, args=(first + n,)) for n in (0, 2 * EACH)]
            [worker.start() for worker in pair]
            yield from (results.get(timeout=60) for _ in range(4 * EACH))
            [worker.join() for worker in pair]

    rules = {"values": ps.Expect(min=0, max=1, shape=(64,))}
    options = {"aggregator": agg, "backlog": results.qsize, "total": count, "expect": rules, **ON}
    expected = dict.fromkeys(("recv", "handle", "collect"), count)
    with sinks(agg, seconds, expected), ps.Run(monitors(seconds, found), agg) as run:
        for _ in run.steps(ps.watch(messages(), "collect", **options)):
            run.log(loss=0.5)
    for stage in map(agg.snapshot().__getitem__, ("handle", "collect")):
        assert stage.nan == stage.fields["values"].nan == count // NAN_EVERY
        assert stage.fields["values"].count == 64 * count
    assert found and not any(isinstance(one, ps.Stall) for one in found)
    assert kinds(agg) == {"nonfinite"}, kinds(agg)
    return agg


def training(epochs, seconds=1.0, samples=256):
    """A healthy DataLoader, with new workers in each epoch."""
    import torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return samples

        def __getitem__(self, index):
            return {"image": torch.rand(3, 32, 32), "label": index % 10}

    torch.manual_seed(0), torch.set_num_threads(1)
    expected, found = {"loader": epochs * samples // 16, "loader/fetch": epochs * samples}, []
    agg = ps.InMemoryAggregator()
    loader = torch.utils.data.DataLoader(Samples(), 16, shuffle=True, num_workers=2)
    loader = instrument(loader, "loader", aggregator=agg, **ON)
    with sinks(agg, seconds, expected), ps.Run(monitors(seconds, found), agg) as run:
        for _ in run.epochs(epochs):
            for batch in run.steps(loader):
                run.log(loss=batch["image"].mean())
    assert not found and not kinds(agg), (found, kinds(agg))
    return agg
