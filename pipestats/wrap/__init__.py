"""The wrappers: they time and measure elements, and change nothing."""

from pipestats.wrap.fields import Expect
from pipestats.wrap.prefetch import prefetch
from pipestats.wrap.span import span
from pipestats.wrap.stage import stage
from pipestats.wrap.watch import bytes_produced_stats, latency_stats, watch
from pipestats.wrap.wrapper import unwrap

__all__ = [
    "Expect",
    "bytes_produced_stats",
    "latency_stats",
    "prefetch",
    "span",
    "stage",
    "unwrap",
    "watch",
]
