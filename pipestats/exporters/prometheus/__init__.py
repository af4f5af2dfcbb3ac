"""Statistics as Prometheus metrics: served, pushed, written to a file, or in your own registry."""

from pipestats.exporters.prometheus.aggregator import PrometheusAggregator
from pipestats.exporters.prometheus.endpoint import serve
from pipestats.exporters.prometheus.gateway import push
from pipestats.exporters.prometheus.textfile import write_textfile

__all__ = ["PrometheusAggregator", "push", "serve", "write_textfile"]
