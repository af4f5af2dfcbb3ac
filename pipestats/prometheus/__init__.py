"""Statistics as Prometheus metrics: served, pushed, written to a file, or in your own registry."""

from pipestats.prometheus.aggregator import PrometheusAggregator
from pipestats.prometheus.publish import push, write_textfile
from pipestats.prometheus.server import serve

__all__ = ["PrometheusAggregator", "push", "serve", "write_textfile"]
