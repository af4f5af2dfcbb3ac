"""The released import path of `pipestats.export.prometheus`."""

from pipestats.export.prometheus import PrometheusAggregator, push, serve, write_textfile

__all__ = ["PrometheusAggregator", "push", "serve", "write_textfile"]
