"""Statistics as Prometheus metrics: served, pushed, written to a file, or in your own registry."""

from pipestats.export.prometheus.aggregator import PrometheusAggregator
from pipestats.export.prometheus.endpoint import serve
from pipestats.export.prometheus.publish import push, write_textfile

__all__ = ["PrometheusAggregator", "push", "serve", "write_textfile"]
