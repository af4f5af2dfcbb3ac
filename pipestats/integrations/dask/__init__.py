"""Dask: what stages record in a cluster's workers reaches the client's aggregator."""

from pipestats.integrations.dask.driver import collect

__all__ = ["collect"]
