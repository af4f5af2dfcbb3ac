"""Ray: what stages record in tasks, actors and Ray Data reaches the driver's aggregator.

Workers write through to a store on their own node's disk, as DataLoader workers do, so nothing
has to be sent before a task returns or a worker is killed. The driver reads each node's store when
it is itself read. A reading holds totals and replaces the one before, so nothing counts twice.
"""

from pipestats.integrations.ray.driver import collect

__all__ = ["collect"]
