"""The measuring budget: optional work takes a fixed share of each process's time."""

from __future__ import annotations

from pipestats.clock import now

SHARE = 0.005  # Of a process's time. It is split evenly among the spenders that it limits.
_TURN_SECONDS = 10e-6  # A timed turn takes the slow way through a call, which costs this much more.
_LONGEST_RUN = 256  # Cheap work is timed again after this many elements, in case it has changed.
_MOST_SKIPS = 10_000  # Even the costliest work gets a turn this often.
_FIRST_TURNS, _KEPT_TURNS = 2, 8  # The first turns are slow, and decide nothing.
_MOST_SPENDERS = 2000

_spenders: dict[tuple[str, str], Spender] = {}
_limited: set[object] = set()


class Spender:
    """One kind of work on one stage's elements, such as sizing them.

    While `skips` is above 0, the caller counts it down and leaves the work out. While `free` is, it
    counts that down and does the work untimed. Otherwise it times the work and calls `charge`.
    """

    __slots__ = ("_elements", "_recent", "_run", "_since", "free", "skips")

    def __init__(self) -> None:
        self.skips = self.free = self._run = 0
        self._elements, self._since = 1, now()
        self._recent: list[float] = []  # what the latest turns took

    def charge(self, seconds: float, cheap: bool = False) -> None:
        """Decide on the next elements. Work that is `cheap` is never left out."""
        moment, first = now(), len(self._recent) < _FIRST_TURNS
        period = max(moment - self._since - seconds, 0.0) / self._elements
        # One slow turn may be an import, a garbage collection or a wait for a core.
        usual = min(seconds, 2 * max(self._recent, default=0.0))
        seconds, self._recent = usual, [*self._recent[1 - _KEPT_TURNS :], seconds]
        allowed = period * SHARE / (len(_limited) + (self not in _limited))
        if first:
            self.free = self.skips = 0
        elif cheap or seconds <= allowed:
            # The runs grow slowly, since a stream may mix a few cheap elements with costly ones.
            self.free, self._run = self._run, min(2 * self._run + 1, _LONGEST_RUN)
        else:
            _limited.add(self)
            self._run = 0
            self.skips = int(min((seconds + _TURN_SECONDS) / (allowed or 1e-12), _MOST_SKIPS))
        self._elements, self._since = 1 + self.free + self.skips, moment

    @property
    def is_settled(self) -> bool:
        """Whether many turns in a row have found the work cheap."""
        return self._run == _LONGEST_RUN


def spender(tag: str, work: str) -> Spender:
    """Wrappers that are made anew for each pass share their predecessor's."""
    if len(_spenders) > _MOST_SPENDERS:
        _spenders.clear()
        _limited.clear()
    return _spenders.get((tag, work)) or _spenders.setdefault((tag, work), Spender())


def wait_after(tag: str, seconds: float) -> float:
    """How long a stage must wait after timing lines for this long, to keep to its share."""
    _limited.add(tag)
    return seconds * len(_limited) / SHARE
