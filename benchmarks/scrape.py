"""What a scrape costs over HTTP: for 50 stages, and after many workers have come and gone."""

import multiprocessing
import random
import urllib.request
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from harness import best, show

import pipestats as ps
from pipestats.exporters import state

STAGES, WORKERS_AT_ONCE = 50, 2
ELEMENTS = 10_000  # shared out among the workers, so that only their number differs


def run_stages(aggregator: ps.InMemoryAggregator, tags: range, elements: int) -> None:
    sizes = random.Random(0)
    stream: Iterable[bytes] = (bytes(sizes.randrange(10_000)) for _ in range(elements))
    for number in tags:
        stream = ps.watch(stream, f"stage {number}", aggregator=aggregator, on_nonfinite="count")
    for _ in stream:
        pass


def after_workers(count: int) -> ps.InMemoryAggregator:
    """Half of the stages run in workers, two at a time, as a DataLoader's do epoch by epoch."""
    aggregator, context = ps.InMemoryAggregator(), multiprocessing.get_context("fork")
    run_stages(aggregator, range(STAGES // 2, STAGES), 5000)
    for _ in range(count // WORKERS_AT_ONCE):
        # The barrier makes them overlap each time, so that both runs have the same peak.
        together = context.Barrier(WORKERS_AT_ONCE)

        def work(together=together) -> None:
            run_stages(aggregator, range(STAGES // 2), ELEMENTS // count)
            together.wait()

        workers = [context.Process(target=work) for _ in range(WORKERS_AT_ONCE)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    assert aggregator.snapshot()["stage 0"].elements == ELEMENTS
    return aggregator


def scraper(port: int) -> Callable[[], bytes]:
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/metrics", headers={"Accept-Encoding": "gzip"}
    )

    def scrape() -> bytes:
        with urllib.request.urlopen(request) as response:
            return response.read()

    return scrape


def while_busy(aggregator: ps.InMemoryAggregator, port: int) -> float:
    """A reader skips what hasn't changed, so a live pipeline's scrape needs new elements."""
    times = []
    for _ in range(15):
        run_stages(aggregator, range(STAGES), 300)
        times.append(best({"": scraper(port)}, rounds=1)[""])
    return min(times)


def rows() -> list[tuple[str, float, float]]:
    aggregators = {"busy": after_workers(10), "few": after_workers(10), "many": after_workers(1000)}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(ps.serve(0, aggregator=aggregator))
            for name, aggregator in aggregators.items()
        }
        idle = best({name: scraper(servers[name].port) for name in ("few", "many")}, rounds=40)
        young = while_busy(aggregators["busy"], servers["busy"].port)
    # After half a minute, each scrape also subtracts an earlier snapshot. Here that starts at once.
    state.SHORT_SECONDS, state._SPACING_SECONDS = 1e-3, 0
    with ps.serve(0, aggregator=aggregators["busy"]) as server:
        scraper(server.port)()
        old = while_busy(aggregators["busy"], server.port)
    return [
        ("a scrape of 50 stages that all have new elements, in ms", young * 1e3, 50),
        ("the same in a long run, in ms", old * 1e3, 50),
        ("a scrape of 50 stages after 1,000 workers, in ms", idle["many"] * 1e3, 50),
        ("a scrape after 1,000 workers, against one after 10", idle["many"] / idle["few"], 1.0),
    ]


if __name__ == "__main__":
    show(rows())
