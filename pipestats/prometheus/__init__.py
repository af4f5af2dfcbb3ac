"""The released import path of `pipestats.exporters.prometheus`."""

from pipestats.exporters.prometheus import PrometheusAggregator, push, serve, write_textfile

__all__ = ["PrometheusAggregator", "push", "serve", "write_textfile"]
