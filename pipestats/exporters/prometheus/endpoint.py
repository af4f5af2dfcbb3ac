"""`serve`: an HTTP endpoint for Prometheus to scrape."""

from __future__ import annotations

from pipestats.aggregators import Aggregators
from pipestats.exporters.prometheus.aggregator import exporter_of
from pipestats.exporters.prometheus.exporter import Labels
from pipestats.exporters.server import Server, listen
from pipestats.notices import check_integer, check_name


def serve(
    port: int = 9464,
    addr: str = "127.0.0.1",
    *,
    aggregator: Aggregators = None,
    labels: Labels | None = None,
    root: str | None = None,
) -> Server:
    """Serve the statistics at http://addr:port/metrics from a thread, until `close()` or exit.

    Port 0 takes any free one; otherwise each rank adds its local rank to `port`. `labels` go on
    every series, and the verdict is about `root`. A second call for the same port takes over
    from the first.
    """
    port = check_integer("port", port, 0)
    check_name("addr", addr)
    return listen(port, addr, exporter_of(aggregator, labels, root).text)
