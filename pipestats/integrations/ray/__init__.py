"""Ray: what stages record in tasks, actors and Ray Data reaches the driver's aggregator."""

from pipestats.integrations.ray.driver import collect

__all__ = ["collect"]
