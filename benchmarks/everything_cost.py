"""What services' options and the sinks cost, and everything at once, at ten times the usual size.

Pass any of `options`, `readers` and `together` to run only those, and a number in place of ten.
"""

import asyncio
import logging
import sys
import time

import everything
import loader
import torch
from cost import BYTES, drain
from harness import best, keep_memory, show
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from scrape import STAGES, run_stages

import pipestats as ps
from pipestats.integrations.opentelemetry import register
from pipestats.integrations.torch import instrument

ROUNDS = 8


def options(scale):
    agg, data = ps.InMemoryAggregator(), BYTES * scale

    def read(tag, **given):
        return lambda: drain(ps.watch(iter(data), tag, aggregator=agg, **given))

    def awaited(tag, **given):
        async def source():
            for element in BYTES:
                yield element

        async def consume():
            async for _ in ps.watch(source(), tag, aggregator=agg, **given):
                pass

        return lambda: asyncio.run(consume())

    def loop(**when):
        with ps.Run([ps.EveryN(10**9, **when)], agg) as run:
            drain(run.steps(data))

    rivals = {"plain": read("a"), "backlog=": read("b", backlog=int)}
    rivals |= {"total=": read("c", total=len(data)), "by steps": loop}
    rivals |= {"awaited": awaited("d"), "awaited, backlog=": awaited("e", backlog=int)}
    times = best({**rivals, "by the clock": lambda: loop(every_n_seconds=1)}, 2 * ROUNDS)
    print(f"An awaited element takes {times['awaited'] / len(BYTES) * 1e6:.1f} us.")
    return [
        ("awaited, backlog= / plain", times["awaited, backlog="] / times["awaited"], 1.1),
        *((f"watch, {n} / plain", times[n] / times["plain"], 1.1) for n in ("backlog=", "total=")),
        ("a step with every_n_seconds= / without", times["by the clock"] / times["by steps"], 1.2),
    ]


def reading(chains):
    """Each sink's least seconds for one reading, of chains of 50 stages that have new elements."""
    agg, reader, seen = ps.InMemoryAggregator(), InMemoryMetricReader(), [ps.Snapshot()]
    register(provider := MeterProvider([reader]), agg)

    def window():
        earlier, seen[0] = seen[0], agg.snapshot()
        return (seen[0] - earlier).to_dict()

    with ps.serve(0, aggregator=agg) as server:
        sinks = {"a scrape": lambda: everything.scrape(server.port), "export's window": window}
        sinks["OpenTelemetry's collection"] = reader.get_metrics_data
        times = {name: [] for name in sinks}
        for name, read in [*sinks.items()] * ROUNDS:
            for first in range(0, chains * STAGES, STAGES):
                run_stages(agg, range(first, first + STAGES), 30)
            times[name].append(best({"": read}, 1)[""])
    provider.shutdown()
    return {name: min(seconds) for name, seconds in times.items()}


def readers(scale):
    usual, large = reading(1), reading(scale)
    return [
        *((f"{name} of {STAGES} stages, in ms", usual[name] * 1e3, 50) for name in usual),
        *(
            (f"{n} of {STAGES * scale}, per stage / that", large[n] / usual[n] / scale, 1.2)
            for n in usual
        ),
    ]


def together(scale):
    """The JPEG DataLoader of loader.py. Four sinks and all monitors read it each second."""
    keep_memory()
    loader.IMAGES *= scale
    torch.set_num_threads(1)
    agg, bare = ps.InMemoryAggregator(), ps.InMemoryAggregator()
    plain = loader.loader(None, None)
    watched = {
        agg: instrument(loader.loader(None, None), "train", aggregator=agg, **everything.ON),
        bare: instrument(loader.loader(None, None), "train", aggregator=bare),
    }

    def monitored(agg, epochs):
        # The first two need scans or fields.
        monitors = everything.monitors(1, [])[2 if agg is bare else 0 :]
        expected = {"train/fetch": epochs * loader.IMAGES}
        with everything.sinks(agg, 1, expected), ps.Run(monitors, agg) as run:
            start = time.perf_counter()
            for images, _ in run.steps(watched[agg]):
                run.log(loss=images.mean())
            return time.perf_counter() - start

    # The first round starts the workers.
    _, *rounds = (
        (loader.epoch(plain), monitored(bare, n), monitored(agg, n)) for n in range(1, ROUNDS + 2)
    )
    without, sinks, all_on = map(sum, zip(*rounds, strict=True))
    return [
        ("JPEG loader with sinks and monitors / without pipestats", sinks / without, 1.02),
        ("the same with fields, lines and scans too", all_on / without, 1.08),
    ]


if __name__ == "__main__":
    logging.getLogger("pipestats").addHandler(logging.NullHandler())
    parts, scales = (options, readers, together), [int(a) for a in sys.argv[1:] if a.isdigit()]
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        show(part(*scales or [10]))
