"""What an element weighs, and whether its numbers are finite.

`registry` finds the `Rule` for a type, from `libraries/`. A rule measures a value or hands back
its parts, and `size` and `scan` walk those. Nothing here changes an element, and the only
warning is for a library whose private names have changed.
"""

from pipestats.measure.registry import QUICK_SIZES, register_type, table_rows
from pipestats.measure.results import NonFinite, PendingScan, UnmeasurableError
from pipestats.measure.scan import count_nonfinite, scan_later
from pipestats.measure.size import sizeof

__all__ = [
    "QUICK_SIZES",
    "NonFinite",
    "PendingScan",
    "UnmeasurableError",
    "count_nonfinite",
    "register_type",
    "scan_later",
    "sizeof",
    "table_rows",
]
