"""A probe is one wrapper's configuration. It turns an element into a Measurement."""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from pipestats import measure
from pipestats.aggregators import InMemoryAggregator
from pipestats.measure import NonFinite
from pipestats.notices import MAX_NAME_LENGTH, check_name, pass_signal, warn
from pipestats.process import is_bootstrapping
from pipestats.stats import Kind, Measurement
from pipestats.stats.histogram import MAX_VALUE
from pipestats.stats.sections import Touched
from pipestats.stats.text import clip, printable, quoted
from pipestats.store import SIZE_OFF, LaneWriter, StageContext, StageHandle
from pipestats.wrap.budget import spender
from pipestats.wrap.options import Lost, checked, portable
from pipestats.wrap.sampled_sizes import SampledSizes

# The hot path's table for stages with size=None. Like QUICK_SIZES, it holds no table types.
_SIZES_OFF: dict[type, Callable[[Any], int]] = {}
# It gives SIZE_OFF for any element, and runs no Python code.
_size_off: Callable[[Any], int] = functools.partial(next, itertools.repeat(SIZE_OFF))
_MOST_TYPES = 256
_said_for: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


class UnusableError(Exception):
    """A user's function returned something that can't be recorded."""


class Probe:
    def __init__(self, tag: str, kind: Kind, options: Mapping[str, Any]) -> None:
        self.tag, self.kind = check_name("tag", tag), Kind(kind)
        self.options = options = checked(options)
        self.size, self.rows = options["size"], options["rows"]
        self.key, self.by = options["key"], options["by"]
        self.scans = options["on_nonfinite"] != "off"
        self.raises = options["on_nonfinite"] == "raise"
        # A user's own `record` listens beside the store, and its `super().record` writes there.
        given = options["aggregator"]
        plain = [a for a in given if getattr(type(a), "record", None) is InMemoryAggregator.record]
        self.listeners: list[Any] = [a for a in given if not any(a is one for one in plain)]
        direct = self._handles(plain)  # We write the elements into these first handles.
        self.direct = len(direct)
        self.handles = self._handles(plain + self.listeners) if self.listeners else direct
        self.hot_lanes: dict[StageContext, LaneWriter] = (
            self.handles[0].hot_lanes if len(self.handles) == 1 else {}
        )
        # The hot path records by itself where a size from this table is all that it needs.
        self.sizes: dict[type, Callable[[Any], int]] = {}
        method = self.size if isinstance(self.size, str) else None
        self.sampled = SampledSizes(spender(self.tag, "size")) if method == "sampled" else None
        self.fields = bool(options["fields"] and self.handles)
        self.looks = self.scans or self.fields  # The hot path then calls `record.look` too.
        asks = self.raises or self.key or options["expect"]
        # Whether a sample's look may wait until its batch is read. None leaves it to a first batch.
        may_wait = self.looks and not (self.listeners or asks)
        self.may_look_later: bool | None = None if may_wait else False
        if not (self.listeners or (self.looks and asks)):
            if self.size is None and self.rows:  # Not even a table is asked for its rows.
                self.sizes = defaultdict(lambda: _size_off)
            elif self.size is None:
                self.sizes = _SIZES_OFF
            elif self.sampled:
                self.sizes = self.sampled.table
            elif method == "payload":
                self.sizes = measure.QUICK_SIZES
        self.only_sizes = not (self.looks or self.listeners or self.rows or self.by or self.key)
        self.collector: Any = None  # It is made anew in each process.
        self.thinning: Any = None  # It is the collector's, if that passes over usual elements.
        self.timer_of: Callable[[LaneWriter], Any] | None = None
        if options["lines"] and kind not in (Kind.LOADER, Kind.PREFETCH):  # These only wait.
            from pipestats.wrap.lines.timer import Timer

            self.timer_of = Timer.of
        # Measuring an adapter's stages only computes, so its cost can be read from the CPU clock.
        self.never_waits = bool(self.sampled or (self.size is None and options["lines"]))
        self.used = False
        self.found_any = False  # whether a scan has been anything but clean, in this process
        self.is_known_clean: Callable[[], bool] | None = None  # An adapter's spares a scan.
        self.items: Probe | None = None  # Reads by index record through this second probe.
        self._said: set[object] = set()
        for handle in self.handles:
            handle.scans |= self.scans
            # A worker that is still starting has no name yet, and its parent listed the tag.
            if not is_bootstrapping():
                self.guarded("its store", handle.declare, self.scans)

    def _handles(self, aggregators: list[Any]) -> list[StageHandle]:
        stored = [one for one in aggregators if isinstance(one, InMemoryAggregator)]
        return list(dict.fromkeys(a._store.handle(a._prefix, self.tag, self.kind) for a in stored))

    def __reduce__(self) -> tuple[Any, ...]:
        return Probe, (self.tag, self.kind, portable(self.options))

    def __deepcopy__(self, memo: object) -> Probe:
        return self

    def warn_once(self, key: object, message: str) -> None:
        if self.handles:
            self.handles[0].store.warn_once(key, message)
            return
        try:  # Warnings are remembered by aggregator, since each `with span()` makes a probe.
            said = _said_for.setdefault(self.listeners[0], set())
        except TypeError:
            said = self._said
        if key not in said:
            said.add(key)
            warn(message)

    def guarded(self, what: str, function: Callable[..., object], *arguments: Any) -> bool:
        """Call it, and say whether that went well."""
        try:
            function(*arguments)
        except Exception as error:
            self.complain(what, error, getattr(function, "__self__", function))
            return False
        return True

    def complain(self, what: str, error: Exception, culprit: object = None) -> None:
        pass_signal(error)
        # Only the type: an exception's text may quote the element.
        problem = f"raised {type(error).__name__}"
        if isinstance(error, UnusableError):
            problem = f"returned {error}"
        elif isinstance(culprit, Lost):
            problem = "could not be pickled for this worker process"
        self.warn_once(
            (self.handles[0].tag if self.handles else self.tag, what),
            f"pipestats: in stage {quoted(self.tag)}, {what} {problem}. Elements still pass"
            + ("; each case counts in the stage's `failures`." if self.handles else "."),
        )

    def needs_scan(self) -> bool:
        return self.scans and not (self.is_known_clean and self.is_known_clean())

    def touch(self, attribute: str) -> None:
        """Note an attribute that is read before any element. It explains a stage that sees none."""
        if ("touched", attribute) not in self._said:
            self._said.add(("touched", attribute))
            for handle in self.handles:
                self.guarded("its store", handle.add, Touched((attribute,)))

    def measure(self, element: Any, rows: int | None) -> Measurement:
        """Size, rows and group. `rows` is the default, where the wrapper knows better than 1."""
        m = Measurement(self.tag, scanned=self.scans)
        size = self.size
        try:
            if self.sampled:
                m.size_bytes = self.sampled.size(element)
                m.unsized = m.skipped = m.size_bytes is None
            elif size is not None:
                named = type(size) is str or not callable(size)
                m.size_bytes = _count(measure.sizeof(element, size) if named else size(element))
        except measure.UnmeasurableError as error:
            m.unsized = True
            self.warn_once(
                ("unsized", error.cause),
                f"pipestats: an element of {quoted(self.tag)} counts as unsized: {error}. To "
                "size it, use pipestats.register_type() or size=; size=None turns sizes off.",
            )
        except Exception as error:
            m.unsized, m.failures = True, 1
            self.complain("size=", error, size)
        table_rows = measure.table_rows(element)
        # A class may have no hash, if its metaclass says so.
        metaclass: Any = type(type(element))
        plain = table_rows is None and metaclass.__hash__ is type.__hash__
        if size is None and plain and len(_SIZES_OFF) < _MOST_TYPES:
            _SIZES_OFF[type(element)] = _size_off
        default = table_rows if table_rows is not None else 1 if rows is None else rows
        m.rows, m.group, failures = self.rows_and_group(element, default)
        m.failures += failures
        return m

    def rows_and_group(self, element: Any, rows: int) -> tuple[int, str | None, int]:
        """What `rows=` and `by=` say, and how many of them failed."""
        group, failures = None, 0
        if self.rows:
            try:
                rows = self.rows(element)
                if type(rows) is not int or not 0 <= rows <= MAX_VALUE:
                    rows = _count(rows)
            except Exception as error:
                rows, failures = 0, 1
                self.complain("rows=", error, self.rows)
        if self.by:
            try:
                value = self.by(element)
                group = _known_group(value) if type(value) in (str, int) else _group(value)
            except Exception as error:
                group, failures = "other", failures + 1
                self.complain("by=", error, self.by)
        return rows, group, failures

    def name(self, element: Any, m: Measurement) -> int | str | None:
        """The element's key, for a finding."""
        try:
            return None if self.key is None else label(self.key(element))
        except Exception as error:
            m.failures += 1
            self.complain("key=", error, self.key)
            return None

    def count(self, found: NonFinite, m: Measurement) -> None:
        m.nan, m.inf, m.nulls = found.nan, found.inf, found.nulls
        if found.unscanned:
            m.unscanned = True
            self.warn_once(
                # A stage that was meant to raise has its own warning, since a NaN may have passed.
                ("unscanned", found.unscanned, self.raises and self.tag),
                f"pipestats: an element of {quoted(self.tag)} was not scanned whole for NaN, "
                f"because of {printable(found.unscanned)}. It counts in `unscanned`.",
            )


def _count(value: Any) -> int:
    whole = isinstance(value, float) and value.is_integer()
    try:
        number = int(value) if whole else operator.index(value)
    except TypeError:
        raise UnusableError(f"a {type(value).__name__}, not an integer") from None
    if not 0 <= number <= MAX_VALUE:
        raise UnusableError("a number outside 0 to 2**50")
    return number


def _group(value: object) -> str:
    if value is None or (isinstance(value, float) and value != value):
        raise UnusableError("None or NaN, not a name")
    if not isinstance(value, str) and hasattr(value, "__len__"):
        raise UnusableError(f"a {type(value).__name__}, not a name")
    try:
        return check_name("group", value if isinstance(value, str) else str(value))
    except ValueError:
        raise UnusableError("a name that is empty, too long or not valid Unicode") from None


_known_group = functools.lru_cache(1000)(_group)


def label(value: Any) -> int | str | None:
    """A key or an index as a value that JSON holds and that is of bounded length."""
    if value is None:
        return None
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return int(value)
    text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    return text if len(text) <= MAX_NAME_LENGTH else clip(text, MAX_NAME_LENGTH)


def plain_index(index: Any) -> int | str | None:
    """A dataset's index, unless it is a list of them or something else that could be large."""
    try:
        if isinstance(index, str) or getattr(index, "ndim", 0) == 0:
            return label(index if isinstance(index, str) else index.__index__())
    except (AttributeError, TypeError):
        pass
    return None
