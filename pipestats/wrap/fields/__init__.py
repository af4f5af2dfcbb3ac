"""`fields=True` and `expect=`: gathers each field's statistics, and the signs of a fault in it."""

from pipestats.wrap.fields.collector import Collector, flush_all
from pipestats.wrap.fields.expect import Expect

__all__ = ["Collector", "Expect", "flush_all"]
